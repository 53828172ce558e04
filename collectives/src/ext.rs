//! What Tenon's other crates need of groups and operations, beyond what a user can call.
//!
//! Dispatch and combine, the GPU back end and the language bindings are built on this module. The
//! `tenon` crate does not re-export it, and it may change in any release.

pub use crate::buffers::on_stream;
pub use crate::descriptor::{CallKind, ON_DEVICE, describe};
pub use crate::device_slot::DeviceSlot;
pub use crate::executor::Span;
pub use crate::group::GroupExt;
pub use crate::operation::OperationExt;
pub use crate::request::RequestExt;
pub use crate::scalar::{Opaque, Scalar};
