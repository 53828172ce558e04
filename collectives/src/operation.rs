//! A call as a value, so that one description serves the blocking, scoped and owned forms.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
use tenon_cpu_kernels::DType;
use tenon_engine::Call;
use tenon_plans::Collective;
use tenon_transport_core::Result;

use crate::buffers::{Input, Output};
use crate::descriptor;
use crate::device::Streams;
use crate::executor::{Resize, Span, resize_vec};
use crate::reduction::{ReduceOp, Reduction};
use crate::scalar::Scalar;

/// One call on buffers `B` of elements `T`, for [`Group::run`](crate::Group::run),
/// [`Group::start`](crate::Group::start) or [`Scope::start`](crate::Scope::start).
///
/// A buffer is anything that can be seen as a slice, or a GPU's memory [`On`](crate::On) a stream,
/// borrowed or owned. A collective works in place on its buffer unless it is given a separate
/// [`input`](Self::input). One with a block for each rank takes blocks of one size unless it is
/// given [`counts`](Self::counts). Blocks lie end to end, in the order of the ranks.
///
/// ```
/// # use tenon::{Group, Operation};
/// # fn example(group: &mut Group) -> tenon::Result<()> {
/// // Three ranks gather 2, 0 and 5 numbers.
/// let counts = [2, 0, 5];
/// let (mine, mut all) = (vec![1.0f32; counts[group.rank()]], [0.0; 7]);
/// group.run(Operation::all_gather(&mut all).input(&mine).counts(&counts))?;
/// # Ok(()) }
/// ```
///
/// # Errors
/// Building an operation never fails. Its arguments are checked when a group runs it: a wrong
/// length, a rank outside the group, counts that do not add up, or an `Op` that the type lacks is
/// an `InvalidArgument` error, which [fails the group](crate::Group#errors).
#[must_use = "an operation does nothing until a group runs it"]
pub struct Operation<T, B> {
    pub(crate) spec: Spec,
    pub(crate) buffers: B,
    pub(crate) view: fn(&mut B) -> View,
    element: PhantomData<fn(T) -> T>,
}

/// The two buffers of a call that is not in place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split<I, O> {
    /// What was read.
    pub input: I,
    /// What was written.
    pub output: O,
}

/// Whom to receive from. A rank converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// This rank of the group.
    Rank(usize),
    /// Whichever rank's message arrived first.
    Any,
}

impl Source {
    /// The rank that it names, or `None` for any.
    #[inline]
    pub(crate) fn rank(self) -> Option<usize> {
        match self {
            Self::Rank(rank) => Some(rank),
            Self::Any => None,
        }
    }
}

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// Everything about an operation but its buffers.
pub(crate) struct Spec {
    pub(crate) action: Action,
    pub(crate) element_size: usize,
    pub(crate) dtype: u8,
    /// Whether the buffers are bytes that stand for other elements, and so may hold a part of one.
    pub(crate) is_retyped: bool,
    /// Set for a receive into a vector. The output is then no slice, but the vector's own address.
    pub(crate) resize: Option<Resize>,
    pub(crate) reduce_op: Option<ReduceOp>,
    pub(crate) tag: Option<u32>,
    pub(crate) counts: Option<Vec<usize>>,
    pub(crate) input_counts: Option<Vec<usize>>,
    /// The descriptor that ranks compare instead of the operation's own, if it is a step of another
    /// call.
    pub(crate) described_as: Option<Call>,
    /// `None` if all its buffers are the host's.
    pub(crate) streams: Option<Box<Streams>>,
}

/// Which call an operation makes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Collective { collective: Collective, root: usize },
    Message { to: Option<usize>, from: Option<Source> },
}

/// An operation's buffers as bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct View {
    pub(crate) input: Option<Span>,
    pub(crate) output: Span,
}

impl<T: Pod, B> Operation<T, B> {
    #[inline]
    fn new(action: Action, buffers: B, view: fn(&mut B) -> View) -> Self {
        let (element_size, dtype) = (size_of::<T>(), descriptor::dtype_of::<T>());
        let spec = Spec {
            action,
            element_size,
            dtype,
            is_retyped: false,
            resize: None,
            reduce_op: None,
            tag: None,
            counts: None,
            input_counts: None,
            described_as: None,
            streams: None,
        };
        Self { spec, buffers, view, element: PhantomData }
    }

    /// Gives each rank's block its own number of elements, zero included. All ranks pass the same
    /// counts, except to an all-to-all, where they say how much this rank receives from each.
    pub fn counts(mut self, counts: &[usize]) -> Self {
        self.spec.counts = Some(counts.to_vec());
        self
    }

    /// Says how much an all-to-all sends to each rank, where that differs from what it receives.
    pub fn input_counts(mut self, counts: &[usize]) -> Self {
        self.spec.input_counts = Some(counts.to_vec());
        self
    }

    /// Sets the tag of a send or receive, which is otherwise 0. A receive takes only messages with
    /// its own tag, and those from one rank in the order that they were sent.
    pub fn tag(mut self, tag: u32) -> Self {
        self.spec.tag = Some(tag);
        self
    }
}

impl<B> Operation<u8, B> {
    /// Treats the bytes in the buffers as elements of `dtype`, for a type that is known only at run
    /// time. The call then matches one that another rank makes on a slice of that type.
    ///
    /// Counts, and [`Received::count`](crate::Received::count), are in these elements. Each buffer
    /// must hold a whole number of them, and in the host's memory may have any alignment. A
    /// [custom reduction](Reduction::custom) is still given bytes.
    ///
    /// ```
    /// # use tenon::{DType, Group, Op, Operation};
    /// # fn example(group: &mut Group, tensor: &mut [u8], dtype: DType) -> tenon::Result<()> {
    /// group.run(Operation::all_reduce(tensor, Op::Average).dtype(dtype))?;
    /// # Ok(()) }
    /// ```
    pub fn dtype(mut self, dtype: DType) -> Self {
        (self.spec.element_size, self.spec.dtype) = (dtype.size(), dtype as u8);
        self.spec.is_retyped = true;
        if let Some(ReduceOp::BuiltIn(reduced, _)) = &mut self.spec.reduce_op {
            *reduced = dtype;
        }
        self
    }
}

impl<T: Pod, B: AsMut<Vec<T>>> Operation<T, B> {
    /// Receives a message of any length into `vector`, which is resized to hold exactly that. It is
    /// left as it was until a message has matched.
    ///
    /// ```
    /// # use tenon::{Group, Operation, Source};
    /// # fn example(group: &mut Group) -> tenon::Result<()> {
    /// let mut request = group.start(Operation::recv_vec(Vec::new(), Source::Any));
    /// let tokens: Vec<u32> = request.wait()?;
    /// # Ok(()) }
    /// ```
    pub fn recv_vec(vector: B, from: impl Into<Source>) -> Self {
        let view = |vector: &mut B| {
            let address = std::ptr::from_mut::<Vec<T>>(vector.as_mut());
            View { input: None, output: Span::new(address.cast(), 0) }
        };
        let action = Action::Message { to: None, from: Some(from.into()) };
        let mut receive = Self::new(action, vector, view);
        receive.spec.resize = Some(resize_vec::<T>);
        receive
    }
}

/// The methods of an [`Operation`] that are for Tenon's other crates.
pub trait OperationExt: Sized {
    /// Has the ranks compare `call`, and name it in errors, in place of this operation's own
    /// descriptor. This is for a collective that is only one step of another call, such as a
    /// dispatch.
    #[must_use]
    fn described_as(self, call: Call) -> Self;

    /// Treats the buffers as elements of type `scalar`, for the bindings of other languages, which
    /// pass bytes. The buffers must hold a whole number of elements.
    ///
    /// # Errors
    /// If the operation reduces, and its [`Op`](tenon_cpu_kernels::Op) is not defined on `scalar`.
    fn of(self, scalar: Scalar) -> Result<Self>;
}

impl<T, B> OperationExt for Operation<T, B> {
    fn described_as(mut self, call: Call) -> Self {
        self.spec.described_as = Some(call);
        self
    }

    #[inline]
    fn of(mut self, scalar: Scalar) -> Result<Self> {
        (self.spec.element_size, self.spec.dtype) = (scalar.size(), scalar.code());
        if let Some(ReduceOp::BuiltIn(_, op)) = self.spec.reduce_op {
            self.spec.reduce_op = Some(scalar.reduce_op(op)?);
        }
        Ok(self)
    }
}

impl Operation<u8, ()> {
    /// Completes on no rank until all have started it.
    #[inline]
    pub fn barrier() -> Self {
        Self::new(Action::Collective { collective: Collective::Barrier, root: 0 }, (), |()| {
            View::default()
        })
    }
}

impl<T: Pod, B: Input<T>> Operation<T, B> {
    /// Sends `buffer` to the rank `to`. A small message may complete before it is received.
    #[inline]
    pub fn send(buffer: B, to: usize) -> Self {
        let view = |buffer: &mut B| View { input: Some(B::span(buffer)), ..View::default() };
        let mut send = Self::new(Action::Message { to: Some(to), from: None }, buffer, view);
        if let Some(stream) = B::stream(&send.buffers) {
            send.spec.streams.get_or_insert_default().input = Some(stream);
        }
        send
    }
}

impl<T: Pod, I: Input<T>, O: Output<T>> Operation<T, Split<I, O>> {
    /// Sends and receives at once, so that a ring of ranks cannot deadlock.
    #[inline]
    pub fn send_recv(input: I, to: usize, output: O, from: impl Into<Source>) -> Self {
        let mut both = Operation::recv(output, from).input(input);
        if let Action::Message { to: destination, .. } = &mut both.spec.action {
            *destination = Some(to);
        }
        both
    }
}

impl<T: Pod, B: Output<T>> Operation<T, B> {
    #[inline]
    fn writing(action: Action, buffer: B) -> Self {
        let view = |buffer: &mut B| View { input: None, output: B::span(buffer) };
        let mut operation = Self::new(action, buffer, view);
        if let Some(stream) = B::stream(&operation.buffers) {
            operation.spec.streams.get_or_insert_default().output = Some(stream);
        }
        operation
    }

    #[inline]
    fn collective(collective: Collective, buffer: B, root: usize) -> Self {
        Self::writing(Action::Collective { collective, root }, buffer)
    }

    #[inline]
    fn reducing(mut self, op: impl Into<Reduction<T>>) -> Self {
        self.spec.reduce_op = Some(op.into().reduce_op);
        self
    }

    /// Receives a message of at most as many elements as `buffer` holds.
    #[inline]
    pub fn recv(buffer: B, from: impl Into<Source>) -> Self {
        Self::writing(Action::Message { to: None, from: Some(from.into()) }, buffer)
    }

    /// Leaves the reduction of all ranks' data in every rank's `buffer`, with the same bits.
    #[inline]
    pub fn all_reduce(buffer: B, op: impl Into<Reduction<T>>) -> Self {
        Self::collective(Collective::AllReduce, buffer, 0).reducing(op)
    }

    /// Leaves the reduction of all ranks' data in the root's `buffer`. The others' is not written,
    /// and may be empty if they pass an input.
    #[inline]
    pub fn reduce(buffer: B, op: impl Into<Reduction<T>>, root: usize) -> Self {
        Self::collective(Collective::Reduce, buffer, root).reducing(op)
    }

    /// Leaves the root's data in every rank's `buffer`.
    #[inline]
    pub fn broadcast(buffer: B, root: usize) -> Self {
        Self::collective(Collective::Broadcast, buffer, root)
    }

    /// Fills `buffer` with every rank's block. In place, this rank's block is already in its
    /// place; an input holds just that block.
    #[inline]
    pub fn all_gather(buffer: B) -> Self {
        Self::collective(Collective::AllGather, buffer, 0)
    }

    /// Reduces all ranks' data, and gives each rank its own block of the result. In place,
    /// `buffer` holds all blocks and only this rank's is written; with an input, it holds just that.
    #[inline]
    pub fn reduce_scatter(buffer: B, op: impl Into<Reduction<T>>) -> Self {
        Self::collective(Collective::ReduceScatter, buffer, 0).reducing(op)
    }

    /// Fills the root's `buffer` with every rank's block. In place, the root's block is already in
    /// its place, and the others' `buffer` is just their block. With an input, theirs is ignored.
    #[inline]
    pub fn gather(buffer: B, root: usize) -> Self {
        Self::collective(Collective::Gather, buffer, root)
    }

    /// Fills each rank's `buffer` with its own block of the root's data. In place, the root's
    /// `buffer` holds all blocks and is not written. Only the root's input is read.
    #[inline]
    pub fn scatter(buffer: B, root: usize) -> Self {
        Self::collective(Collective::Scatter, buffer, root)
    }

    /// Sends block `j` of rank `i` to block `i` of rank `j`. Uneven counts need an input.
    #[inline]
    pub fn all_to_all(buffer: B) -> Self {
        Self::collective(Collective::AllToAll, buffer, 0)
    }

    /// Reads this rank's data from `input`, and only writes the operation's buffer.
    #[inline]
    pub fn input<I: Input<T>>(mut self, input: I) -> Operation<T, Split<I, B>> {
        let view = |both: &mut Split<I, B>| View {
            input: Some(I::span(&both.input)),
            output: B::span(&mut both.output),
        };
        // This view's output is a slice, whatever the last one's was.
        self.spec.resize = None;
        if let Some(stream) = I::stream(&input) {
            self.spec.streams.get_or_insert_default().input = Some(stream);
        }
        Operation {
            spec: self.spec,
            buffers: Split { input, output: self.buffers },
            view,
            element: PhantomData,
        }
    }
}

impl<T, B> fmt::Debug for Operation<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.spec.action).finish()
    }
}
