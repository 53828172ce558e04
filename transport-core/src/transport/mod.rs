//! What a back end implements.
//!
//! A back end moves ordered bytes without blocking. It knows nothing of tags, ranks, deadlines or
//! collectives. The engine calls it from any thread, one call at a time.

mod buffer;
mod conduit;
mod device;
mod memory;
mod pair;
mod put;

pub use buffer::{Allocate, Buffer, Share};
pub use conduit::{Accelerator, Conduit, DeviceSide, Feed, Initiate, Mapped};
pub use device::{Device, DeviceInfo, PairId, Sleep};
pub use memory::Memory;
pub use pair::{Lend, Pair};
pub use put::{Put, Register};
