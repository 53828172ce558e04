//! A call on Python's buffers, and the [`Operation`] that it comes to.

use std::ops::Range;

use pyo3::prelude::*;
use tenon::{DType, Op, Operation, Received, Result, Source};
use tenon_collectives::ext::{GroupExt, OperationExt, RequestExt, Scalar};

use crate::argument::Arg;
use crate::buffer::Buffer;
use crate::request::Request;

#[derive(Clone, Copy)]
pub(crate) enum What {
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
    !matches!(name, "send" | "recv" | "send_recv")
}

pub(crate) type Counts = Arg<Option<Vec<usize>>>;

pub(crate) struct Call {
    what: What,
    /// `None` for a call in place.
    pub(crate) input: Option<Buffer>,
    pub(crate) buffer: Buffer,
    counts: Option<Vec<usize>>,
    input_counts: Option<Vec<usize>>,
    tag: Option<u32>,
}

pub(crate) enum Answer {
    Complete(Option<Received>),
    Started(Request),
}

impl Call {
    #[inline]
    pub(crate) fn new(what: What, buffer: Buffer) -> Self {
        Self { what, input: None, buffer, counts: None, input_counts: None, tag: None }
    }

    pub(crate) fn barrier() -> Self {
        Self::new(What::Barrier, Buffer::empty(Scalar::Real(DType::U8)))
    }

    /// A call that only reads `buffer`, unless it `writes` on this rank.
    pub(crate) fn rooted(what: What, buffer: &Bound<'_, PyAny>, writes: bool) -> Result<Self> {
        if writes {
            return Ok(Self::new(what, Buffer::output("buffer", buffer)?));
        }
        let input = Buffer::input("buffer", buffer)?;
        Ok(match what {
            // The root of a broadcast fills an output with its input, so it has to work in place.
            What::Broadcast(_) if input.is_writable() => Self::new(what, input),
            What::Broadcast(_) => Self::new(what, input.copy()?),
            _ => {
                let call = Self::new(what, Buffer::empty(input.scalar()));
                Self { input: Some(input), ..call }
            }
        })
    }

    /// A call with two buffers, on the rank `rank` of `size`.
    pub(crate) fn between(
        what: What,
        (input, output): (&Bound<'_, PyAny>, &Bound<'_, PyAny>),
        (counts, input_counts): (Counts, Counts),
        (rank, size): (usize, usize),
    ) -> Result<Self> {
        let (input, output) = match what {
            What::Gather(root) if root != rank => {
                let input = Buffer::input("input", input)?;
                let output = Buffer::empty(input.scalar());
                (input, output)
            }
            What::Scatter(root) if root != rank => {
                let output = Buffer::output("output", output)?;
                (Buffer::empty(output.scalar()), output)
            }
            _ => (Buffer::input("input", input)?, Buffer::output("output", output)?),
        };
        output.expect(input.scalar()).map_err(|error| error.during("the types differ"))?;
        let (counts, input_counts) = (counts.named("counts")?, input_counts.named("input_counts")?);
        let mut call = Self { counts, input_counts, ..Self::new(what, output) };
        if !input.overlaps(&call.buffer) {
            call.input = Some(input);
            return Ok(call);
        }
        let is_block = |part: &Buffer, whole: &Buffer| {
            let block = call.block(whole.count(), rank, size);
            block.is_some() && part.place_in(whole) == block
        };
        let is_even = call.counts.is_none() && call.input_counts.is_none();
        match what {
            What::AllGather | What::Gather(_) if is_block(&input, &call.buffer) => {}
            What::ReduceScatter(_) | What::Scatter(_)
                if input.is_writable() && is_block(&call.buffer, &input) =>
            {
                call.buffer = input;
            }
            What::AllToAll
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

    /// Carries it out, or only `starts` it.
    #[inline]
    pub(crate) fn submit(
        self,
        group: &mut tenon::Group,
        name: &str,
        starts: bool,
    ) -> Result<Answer> {
        let Self { what, input, buffer, counts, input_counts, tag } = self;
        let scalar = buffer.scalar();
        let rest = Rest { group, name, starts, scalar, counts, input_counts, tag };
        let operation = match what {
            What::AllReduce(op) => Operation::all_reduce(buffer, op),
            What::Reduce(op, root) => Operation::reduce(buffer, op, root),
            What::Broadcast(root) => Operation::broadcast(buffer, root),
            What::AllGather => Operation::all_gather(buffer),
            What::ReduceScatter(op) => Operation::reduce_scatter(buffer, op),
            What::Gather(root) => Operation::gather(buffer, root),
            What::Scatter(root) => Operation::scatter(buffer, root),
            What::AllToAll => Operation::all_to_all(buffer),
            What::Recv(source) => Operation::recv(buffer, source),
            What::Barrier => return rest.submit(Operation::barrier()),
            What::Send(to) => return rest.submit(Operation::send(buffer, to)),
            What::SendRecv(to, source) => {
                let input = input.unwrap_or_else(|| Buffer::empty(scalar));
                return rest.submit(Operation::send_recv(input, to, buffer, source));
            }
        };
        match input {
            Some(input) => rest.submit(operation.input(input)),
            None => rest.submit(operation),
        }
    }
}

/// The part of submitting that is the same whatever buffers an operation has.
struct Rest<'a> {
    group: &'a mut tenon::Group,
    name: &'a str,
    starts: bool,
    scalar: Scalar,
    counts: Option<Vec<usize>>,
    input_counts: Option<Vec<usize>>,
    tag: Option<u32>,
}

impl Rest<'_> {
    #[inline]
    fn submit<B: Send + 'static>(self, operation: Operation<u8, B>) -> Result<Answer> {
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
        if !self.starts {
            return group.run(operation).map(Answer::Complete);
        }
        let mut request = group.start(operation);
        // One that never reached the engine had a bad argument, which raises at once.
        if !request.is_in_flight() {
            request.test()?;
        }
        Ok(Answer::Started(Request::new(request, group.timeout())))
    }
}
