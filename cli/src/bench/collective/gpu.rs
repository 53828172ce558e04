//! A workload's buffers in a GPU's memory, and its calls on them.

use tenon::gpu::{GpuBuffer, Stream};
use tenon::{Group, Op, Operation, Result};

use super::benchmark::Benchmark::{self, *};
use super::data::Number;

pub(super) struct GpuBuffers<T> {
    stream: Stream,
    input: GpuBuffer<T>,
    output: GpuBuffer<T>,
}

impl<T: Number> GpuBuffers<T> {
    pub(super) fn new(stream: &Stream, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            input: stream.zeros(inputs)?,
            output: stream.zeros(outputs)?,
            stream: stream.clone(),
        })
    }

    pub(super) fn upload(&mut self, input: &[T], output: &[T]) -> Result<()> {
        self.stream.write(&mut self.input, input)?;
        self.stream.write(&mut self.output, output)
    }

    /// Copies the output to the host.
    pub(super) fn download(&self) -> Result<Vec<T>> {
        self.stream.download(&self.output)
    }

    /// Waits for the calls that have been enqueued.
    pub(super) fn finish(&self, world: &Group) -> Result<()> {
        self.stream.synchronize().and_then(|()| world.check())
    }

    /// Enqueues the call.
    pub(super) fn call(&mut self, world: &mut Group, benchmark: Benchmark, op: Op) -> Result<()> {
        let Self { stream, input, output } = self;
        let (rank, last) = (world.rank(), world.size() - 1);
        let input = || stream.on(&*input);
        match benchmark {
            AllReduce => world.enqueue(Operation::all_reduce(stream.on(output), op)),
            Reduce => world.enqueue(Operation::reduce(stream.on(output), op, 0)),
            Broadcast => world.enqueue(Operation::broadcast(stream.on(output), 0)),
            Barrier => world.barrier(),
            AllGather => world.enqueue(Operation::all_gather(stream.on(output)).input(input())),
            ReduceScatter => {
                world.enqueue(Operation::reduce_scatter(stream.on(output), op).input(input()))
            }
            Gather => world.enqueue(Operation::gather(stream.on(output), 0).input(input())),
            Scatter => world.enqueue(Operation::scatter(stream.on(output), 0).input(input())),
            AllToAll => world.enqueue(Operation::all_to_all(stream.on(output)).input(input())),
            Latency if rank == 0 => {
                world.enqueue(Operation::send(stream.on(&*output), last))?;
                world.enqueue(Operation::recv(stream.on(output), last))
            }
            Latency if rank == last => {
                world.enqueue(Operation::recv(stream.on(&mut *output), 0))?;
                world.enqueue(Operation::send(stream.on(&*output), 0))
            }
            Bandwidth if rank == 0 => world.enqueue(Operation::send(stream.on(&*output), last)),
            Bandwidth if rank == last => world.enqueue(Operation::recv(stream.on(output), 0)),
            Latency | Bandwidth => Ok(()),
        }
    }
}
