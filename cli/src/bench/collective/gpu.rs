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

    pub(super) fn call(&mut self, world: &mut Group, benchmark: Benchmark, op: Op) -> Result<()> {
        let Self { stream, input, output } = self;
        let (rank, last) = (world.rank(), world.size() - 1);
        let input = || stream.on(&*input);
        let done = match benchmark {
            AllReduce => world.run(Operation::all_reduce(stream.on(output), op)),
            Reduce => world.run(Operation::reduce(stream.on(output), op, 0)),
            Broadcast => world.run(Operation::broadcast(stream.on(output), 0)),
            Barrier => world.run(Operation::barrier()),
            AllGather => world.run(Operation::all_gather(stream.on(output)).input(input())),
            ReduceScatter => {
                world.run(Operation::reduce_scatter(stream.on(output), op).input(input()))
            }
            Gather => world.run(Operation::gather(stream.on(output), 0).input(input())),
            Scatter => world.run(Operation::scatter(stream.on(output), 0).input(input())),
            AllToAll => world.run(Operation::all_to_all(stream.on(output)).input(input())),
            Latency if rank == 0 => {
                world.run(Operation::send(stream.on(&*output), last))?;
                world.run(Operation::recv(stream.on(output), last))
            }
            Latency if rank == last => {
                world.run(Operation::recv(stream.on(&mut *output), 0))?;
                world.run(Operation::send(stream.on(&*output), 0))
            }
            Bandwidth if rank == 0 => world.run(Operation::send(stream.on(&*output), last)),
            Bandwidth if rank == last => world.run(Operation::recv(stream.on(output), 0)),
            Latency | Bandwidth => Ok(None),
        };
        done.map(drop)
    }
}
