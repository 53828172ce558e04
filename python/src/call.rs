//! Turns a collective, send or receive on Python's buffers into an [`Operation`], and submits it.
//!
//! Rust's slices must not alias, so an input that overlaps the output becomes a call in place where
//! it is the right block, and is copied otherwise. On a GPU nothing is copied, and that is an error.

use std::ops::Range;

use pyo3::prelude::*;
use tenon::gpu::Stream;
use tenon::{DType, Input, Op, Operation, Output, Result, Source};
use tenon_collectives::ext::{GroupExt, OperationExt, RequestExt, Scalar};

use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::gpu::Site;
use crate::request::Request;

/// Which call it is, with its operation, root or peer.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    AllReduce(Op),
    Reduce(Op, usize),
    Broadcast(usize),
    Barrier,
    AllGather,
    ReduceScatter(Op),
    Gather(usize),
    Scatter(usize),
    AllToAll,
    Send(usize),
    Recv(Source),
    SendRecv(usize, Source),
}

/// Whether every member makes the call of that `name`.
#[inline]
pub(crate) fn is_collective(name: &str) -> bool {
    !matches!(name, "send" | "recv" | "send_recv" | "recv_bytes" | "probe")
}

pub(crate) type Counts = Arg<Option<Vec<usize>>>;

pub(crate) struct Call {
    kind: Kind,
    /// `None` for a call in place.
    pub(crate) input: Option<Buffer>,
    pub(crate) buffer: Buffer,
    counts: Option<Vec<usize>>,
    input_counts: Option<Vec<usize>>,
    tag: Option<u32>,
}

pub(crate) enum Submitted {
    /// It is complete, or on a GPU has been enqueued. A receive has its source and its count.
    Complete(Option<(usize, usize)>),
    Started(Request),
}

impl Call {
    #[inline]
    pub(crate) fn new(kind: Kind, buffer: Buffer) -> Self {
        Self { kind, input: None, buffer, counts: None, input_counts: None, tag: None }
    }

    pub(crate) fn barrier() -> Self {
        Self::new(Kind::Barrier, Buffer::empty(Scalar::Real(DType::U8)))
    }

    /// A call that only reads `buffer`, unless it `writes` on this rank.
    pub(crate) fn rooted(
        site: &mut Site,
        kind: Kind,
        buffer: &Bound<'_, PyAny>,
        writes: bool,
    ) -> Result<Self> {
        if writes {
            return Ok(Self::new(kind, site.output("buffer", buffer)?));
        }
        let input = site.input("buffer", buffer)?;
        Ok(match kind {
            // The root of a broadcast fills an output with its input, so it has to work in place.
            // That does not write to it, but on the host it takes a mutable slice.
            Kind::Broadcast(_) if input.is_writable() || input.device().is_some() => {
                Self::new(kind, input)
            }
            Kind::Broadcast(_) => Self::new(kind, input.copy()?),
            _ => {
                let call = Self::new(kind, Buffer::empty(input.scalar()));
                Self { input: Some(input), ..call }
            }
        })
    }

    /// A call with two buffers, on the rank `rank` of `size`.
    pub(crate) fn between(
        site: &mut Site,
        kind: Kind,
        (input, output): (&Bound<'_, PyAny>, &Bound<'_, PyAny>),
        (counts, input_counts): (Counts, Counts),
        (rank, size): (usize, usize),
    ) -> Result<Self> {
        let (input, output) = match kind {
            Kind::Gather(root) if root != rank => {
                let input = site.input("input", input)?;
                let output = Buffer::empty(input.scalar());
                (input, output)
            }
            Kind::Scatter(root) if root != rank => {
                let output = site.output("output", output)?;
                (Buffer::empty(output.scalar()), output)
            }
            _ => (site.input("input", input)?, site.output("output", output)?),
        };
        output.expect(input.scalar()).map_err(|error| error.during("the types differ"))?;
        let (counts, input_counts) = (counts.named("counts")?, input_counts.named("input_counts")?);
        let mut call = Self { counts, input_counts, ..Self::new(kind, output) };
        if !input.overlaps(&call.buffer) {
            call.input = Some(input);
            return Ok(call);
        }
        let is_block = |part: &Buffer, whole: &Buffer| {
            let block = call.block(whole.count(), rank, size);
            block.is_some() && part.place_in(whole) == block
        };
        let is_even = call.counts.is_none() && call.input_counts.is_none();
        match kind {
            Kind::AllGather | Kind::Gather(_) if is_block(&input, &call.buffer) => {}
            Kind::ReduceScatter(_) | Kind::Scatter(_)
                if input.is_writable() && is_block(&call.buffer, &input) =>
            {
                call.buffer = input;
            }
            Kind::AllToAll
                if is_even && input.place_in(&call.buffer) == Some(0..call.buffer.count()) => {}
            _ => call.input = Some(input.copy()?),
        }
        Ok(call)
    }

    pub(crate) fn tag(self, tag: Arg<u32>) -> Result<Self> {
        Ok(Self { tag: Some(tag.named("tag")?), ..self })
    }

    /// Which of `total` elements are the block of `rank`.
    fn block(&self, total: usize, rank: usize, size: usize) -> Option<Range<usize>> {
        let Some(counts) = &self.counts else {
            return Some(total / size * rank..total / size * (rank + 1));
        };
        let start = counts.get(..rank)?.iter().try_fold(0, |sum, &n| usize::checked_add(sum, n))?;
        Some(start..start.checked_add(*counts.get(rank)?)?)
    }

    /// Starts the call if `is_async`. Otherwise it runs the call to completion or, given the `stream`
    /// of buffers on a GPU, enqueues it.
    #[inline]
    pub(crate) fn submit(
        self,
        group: &mut tenon::Group,
        name: &str,
        is_async: bool,
        stream: Option<&Stream>,
    ) -> Result<Submitted> {
        let Some(stream) = stream else {
            let form = if is_async { Form::Start } else { Form::Run };
            return self.submit_as(group, name, form, |buffer| buffer);
        };
        // An enqueued receive takes a message of exactly its length, from the rank that it names.
        let received = match self.kind {
            Kind::Recv(Source::Rank(source)) | Kind::SendRecv(_, Source::Rank(source)) => {
                Some((source, self.buffer.count()))
            }
            _ => None,
        };
        let form = if is_async { Form::Start } else { Form::Enqueue(received) };
        self.submit_as(group, name, form, |buffer| stream.on(buffer))
    }

    /// `place` makes each buffer into what an operation takes.
    #[inline]
    fn submit_as<B: Input<u8> + Output<u8> + Send + 'static>(
        self,
        group: &mut tenon::Group,
        name: &str,
        form: Form,
        place: impl Fn(Buffer) -> B,
    ) -> Result<Submitted> {
        let Self { kind, input, buffer, counts, input_counts, tag } = self;
        let scalar = buffer.scalar();
        let submission = Submission { group, name, form, scalar, counts, input_counts, tag };
        let (input, buffer) = (input.map(&place), place(buffer));
        let operation = match kind {
            Kind::AllReduce(op) => Operation::all_reduce(buffer, op),
            Kind::Reduce(op, root) => Operation::reduce(buffer, op, root),
            Kind::Broadcast(root) => Operation::broadcast(buffer, root),
            Kind::AllGather => Operation::all_gather(buffer),
            Kind::ReduceScatter(op) => Operation::reduce_scatter(buffer, op),
            Kind::Gather(root) => Operation::gather(buffer, root),
            Kind::Scatter(root) => Operation::scatter(buffer, root),
            Kind::AllToAll => Operation::all_to_all(buffer),
            Kind::Recv(source) => Operation::recv(buffer, source),
            Kind::Barrier => return submission.submit(Operation::barrier()),
            Kind::Send(to) => return submission.submit(Operation::send(buffer, to)),
            Kind::SendRecv(to, source) => {
                let input = input.unwrap_or_else(|| place(Buffer::empty(scalar)));
                return submission.submit(Operation::send_recv(input, to, buffer, source));
            }
        };
        match input {
            Some(input) => submission.submit(operation.input(input)),
            None => submission.submit(operation),
        }
    }
}

/// Which of a group's methods takes an operation.
#[derive(Clone, Copy)]
enum Form {
    Run,
    Start,
    /// A receive has its source and number of elements.
    Enqueue(Option<(usize, usize)>),
}

/// The part of submitting that is the same whatever buffers an operation has.
struct Submission<'a> {
    group: &'a mut tenon::Group,
    name: &'a str,
    form: Form,
    scalar: Scalar,
    counts: Option<Vec<usize>>,
    input_counts: Option<Vec<usize>>,
    tag: Option<u32>,
}

impl Submission<'_> {
    #[inline]
    fn submit<B: Send + 'static>(self, operation: Operation<u8, B>) -> Result<Submitted> {
        let Self { group, name, .. } = self;
        let typed = operation.of(self.scalar);
        let refuse = |error| group.communicator().refuse(name, is_collective(name), error);
        let mut operation = typed.map_err(refuse)?;
        if let Some(counts) = &self.counts {
            operation = operation.counts(counts);
        }
        if let Some(counts) = &self.input_counts {
            operation = operation.input_counts(counts);
        }
        if let Some(tag) = self.tag {
            operation = operation.tag(tag);
        }
        let mut request = match self.form {
            Form::Run => {
                let received = group.run(operation)?;
                return Ok(Submitted::Complete(received.map(|got| (got.source, got.count))));
            }
            Form::Enqueue(received) => {
                return group.enqueue(operation).map(|()| Submitted::Complete(received));
            }
            Form::Start => group.start(operation),
        };
        // A request that never reached the engine had a bad argument, which must raise at once.
        if !request.is_in_flight() {
            request.test()?;
        }
        Ok(Submitted::Started(Request::new(request, group.timeout())))
    }
}
