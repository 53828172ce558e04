//! Calls on a GPU's memory, as far as a group knows of them. It checks a call and plans it, and hands
//! it to an [`Executor`], which `tenon-gpu-kernels` implements.
//!
//! This module is the interface between Tenon's own crates, and is outside the promise of stability.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tenon_cpu_kernels::{DType, Op};
use tenon_engine::{Call, Communicator, Task};
use tenon_plans::{Plan, PlanSpec, Segmentation};
use tenon_transport_core::Result;

/// How a GPU's memory travels between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum DevicePath {
    /// The sender's GPU stores to the receiver's memory, which it has mapped by CUDA IPC.
    Ipc,
    /// The sender's card writes from one GPU's memory into the other's.
    GpuDirect,
    /// Through pinned memory on both hosts, and the pair's transport.
    Staged,
}

impl fmt::Display for DevicePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ipc => "ipc",
            Self::GpuDirect => "gpudirect",
            Self::Staged => "staged",
        })
    }
}

/// A GPU's stream, on which a caller uses its buffers.
pub trait DeviceStream: Any + fmt::Debug + Send + Sync {
    /// The GPU's number in this process.
    fn ordinal(&self) -> usize;

    /// Checks the argument `name`.
    ///
    /// # Errors
    /// Unless its `len` bytes at `address` lie on this GPU, at a multiple of `alignment`.
    fn check(&self, name: &str, address: u64, len: usize, alignment: usize) -> Result<()>;

    /// Whether work that is queued on the stream is being recorded in a graph.
    ///
    /// # Errors
    /// The driver's.
    fn is_capturing(&self) -> Result<bool>;

    /// Makes the executor of `group` on this GPU. No other rank takes part.
    ///
    /// # Errors
    /// In a forked child, and inside a user's reduction.
    fn executor(&self, group: &Communicator) -> Result<Arc<dyn Executor>>;
}

/// Runs one group's calls on one GPU. Dropping it waits for them, until the configured timeout.
pub trait Executor: Send + Sync {
    /// Queues `call` on its stream.
    ///
    /// # Errors
    /// The group's failure, or what is wrong with the call.
    ///
    /// # Safety
    /// The call must have been checked, and its buffers must stay allocated until it has run.
    unsafe fn enqueue(&self, call: DeviceCall<'_>) -> Result<()>;

    /// A task that carries out `call`, once its streams have run all that is queued on them now.
    /// Dropping the task waits until the GPU has stopped using the buffers.
    ///
    /// # Errors
    /// As for [`enqueue`](Self::enqueue).
    ///
    /// # Safety
    /// The call must have been checked, and its buffers must outlive the task.
    unsafe fn task(&self, call: DeviceCall<'_>) -> Result<Box<dyn Task>>;

    /// Whether a task of its own is still to be waited for.
    fn is_busy(&self) -> bool;

    /// Fails the group if one of its kernels has found a fault. It does not wait.
    fn collect_faults(&self);

    /// How bytes travel to and from the member `peer`, once that has been settled.
    fn path(&self, peer: usize) -> Option<DevicePath>;
}

/// A call whose arguments have been checked.
#[derive(Debug)]
pub struct DeviceCall<'a> {
    /// What the peers must agree with.
    pub call: Call,
    /// The stream of the output, or else of the only buffer.
    pub stream: &'a dyn DeviceStream,
    /// The stream of the input, if there are two buffers.
    pub input_stream: Option<&'a dyn DeviceStream>,
    /// The longest that a kernel may wait for a peer.
    pub timeout: Duration,
    /// What to do.
    pub work: DeviceWork,
}

/// The two kinds of call.
#[derive(Debug)]
pub enum DeviceWork {
    /// One that all members make.
    Collective(DeviceCollective),
    /// A send, a receive, or both.
    Message {
        /// The tag of both.
        tag: u32,
        /// The receiver, and what is sent.
        send: Option<(usize, Extent)>,
        /// The sender, or `None` for any, and the room for its message.
        receive: Option<(Option<usize>, Extent)>,
    },
}

/// Some bytes of a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// Where they start.
    pub address: u64,
    /// Their number.
    pub bytes: usize,
}

/// A collective, with its plan and its buffers. All figures are in bytes.
#[derive(Debug)]
pub struct DeviceCollective {
    /// What `plan` was made from.
    pub plan_spec: PlanSpec,
    /// This rank's steps.
    pub plan: Arc<Plan>,
    /// How the host would cut the call.
    pub cut: Segmentation,
    /// The size of the whole buffer if it is striped, and otherwise of its largest block.
    pub len: usize,
    /// What is read. In place, it is the output.
    pub input: Blocks,
    /// What is written.
    pub output: Blocks,
    /// The type that is reduced, and how.
    pub reduction: Option<(DType, Op)>,
}

/// Where the blocks of one of a collective's buffers are.
#[derive(Clone, Debug)]
pub struct Blocks {
    /// Where the first block would be, if the buffer held all blocks.
    pub address: u64,
    /// Where each block starts, and where the last ends. Empty if all blocks have one size.
    pub offsets: Vec<usize>,
}

/// The streams of an operation's buffers. One in the host's memory has none.
#[derive(Default)]
pub(crate) struct Streams {
    pub(crate) input: Option<Arc<dyn DeviceStream>>,
    pub(crate) output: Option<Arc<dyn DeviceStream>>,
}

/// Elements in an accelerator's memory.
///
/// # Safety
/// They must stay allocated, and in one place, for as long as the value lives, and then until the
/// work that has been queued on them has run.
pub unsafe trait Resident {
    /// Their type.
    type Element;

    /// Their address and their number.
    fn extent(&self) -> (u64, usize);
}

/// Such elements, which their holder may write.
///
/// # Safety
/// The holder must have them to itself.
pub unsafe trait ResidentMut: Resident {}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        // SAFETY: it keeps what it points to alive.
        unsafe impl<R: Resident + ?Sized> Resident for $pointer {
            type Element = R::Element;

            fn extent(&self) -> (u64, usize) {
                R::extent(self)
            }
        }
    )*};
}

pointers!(&R, &mut R, Arc<R>);

// SAFETY: the borrow is exclusive.
unsafe impl<R: ResidentMut + ?Sized> ResidentMut for &mut R {}
