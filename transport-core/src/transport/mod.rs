//! What a back end implements.
//!
//! A back end moves ordered bytes without blocking. It knows nothing of tags, ranks, deadlines or
//! collectives. The engine calls it from any thread, one call at a time.

mod buffer;
mod device;
mod pair;

pub use buffer::{Allocate, Buffer, Memory, Share};
pub use device::{Device, DeviceInfo, PairId, Sleep};
pub use pair::{Lend, Pair};
