//! A workload's buffers, and the calls on them.
//!
//! This and `gpu` are the only parts of the benchmark that are compiled once for each of the twelve
//! element types. The rest sees them through [`Buffers`]. The timed loop is inside
//! [`Buffers::call`], so that its calls are direct, as a user's are.

use anyhow::{Context, bail};
use tenon::gpu::Stream;
use tenon::{DType, Group, Op, Result, bf16, f16};

use super::benchmark::Benchmark::{self, *};
use super::data::Number;
use super::gpu::GpuBuffers;

/// An input and an output of some element type. Values are converted to that type from `f64`.
pub(super) trait Buffers {
    /// Sets each element that a call reads to `value(index)`, and copies both buffers to the GPU if
    /// there is one.
    fn fill(&mut self, value: &dyn Fn(usize) -> f64) -> Result<()>;

    /// Zeroes the host's output.
    fn clear_output(&mut self);

    /// Makes the call `times` times. On a GPU they are only enqueued.
    fn call(&mut self, world: &mut Group, benchmark: Benchmark, op: Op, times: u32) -> Result<()>;

    /// Waits for the calls that were enqueued.
    fn finish(&self, world: &Group) -> Result<()>;

    /// Copies the output back from the GPU, if there is one.
    fn download(&mut self) -> Result<()>;

    /// How many elements of the host's output differ from `expected(index)`, where that is `Some`.
    fn count_wrong(&self, expected: &dyn Fn(usize) -> Option<f64>) -> u64;
}

/// Zeroed buffers of these numbers of elements. With a `stream`, calls use copies on its GPU.
pub(super) fn new(
    dtype: DType,
    inputs: usize,
    outputs: usize,
    stream: Option<&Stream>,
) -> anyhow::Result<Box<dyn Buffers>> {
    let new = match dtype {
        DType::F32 => Typed::<f32>::boxed,
        DType::F64 => Typed::<f64>::boxed,
        DType::F16 => Typed::<f16>::boxed,
        DType::Bf16 => Typed::<bf16>::boxed,
        DType::I8 => Typed::<i8>::boxed,
        DType::I16 => Typed::<i16>::boxed,
        DType::I32 => Typed::<i32>::boxed,
        DType::I64 => Typed::<i64>::boxed,
        DType::U8 => Typed::<u8>::boxed,
        DType::U16 => Typed::<u16>::boxed,
        DType::U32 => Typed::<u32>::boxed,
        DType::U64 => Typed::<u64>::boxed,
        other => bail!("there is no benchmark for {other}"),
    };
    new(inputs, outputs, stream)?.with_context(|| {
        let bytes = inputs.max(outputs) * dtype.size();
        format!("no memory for {bytes} bytes; pass smaller --sizes")
    })
}

struct Typed<T> {
    /// Empty for the calls that work in place.
    input: Vec<T>,
    output: Vec<T>,
    gpu: Option<GpuBuffers<T>>,
}

impl<T: Number> Typed<T> {
    /// Returns `None` if the host has too little memory.
    fn boxed(
        inputs: usize,
        outputs: usize,
        stream: Option<&Stream>,
    ) -> Result<Option<Box<dyn Buffers>>> {
        let gpu = match stream {
            Some(stream) => Some(GpuBuffers::new(stream, inputs, outputs)?),
            None => None,
        };
        let (mut input, mut output) = (Vec::new(), Vec::new());
        if input.try_reserve_exact(inputs).is_err() || output.try_reserve_exact(outputs).is_err() {
            return Ok(None);
        }
        input.resize(inputs, T::zeroed());
        output.resize(outputs, T::zeroed());
        Ok(Some(Box::new(Self { input, output, gpu })))
    }

    #[inline]
    fn call_once(
        &mut self,
        world: &mut Group,
        benchmark: Benchmark,
        op: Op,
        (rank, last): (usize, usize),
    ) -> Result<()> {
        if let Some(gpu) = &mut self.gpu {
            return gpu.call(world, benchmark, op);
        }
        let (input, output) = (&self.input[..], &mut self.output[..]);
        match benchmark {
            AllReduce => world.all_reduce(output, op),
            Reduce => world.reduce(output, op, 0),
            Broadcast => world.broadcast(output, 0),
            Barrier => world.barrier(),
            AllGather => world.all_gather(input, output),
            ReduceScatter => world.reduce_scatter(input, output, op),
            Gather => world.gather(input, output, 0),
            Scatter => world.scatter(input, output, 0),
            AllToAll => world.all_to_all(input, output),
            Latency if rank == 0 => {
                world.send(output, last, 0).and_then(|()| world.recv(output, last, 0).map(drop))
            }
            Latency if rank == last => {
                world.recv(output, 0, 0).and_then(|_| world.send(output, 0, 0))
            }
            Bandwidth if rank == 0 => world.send(output, last, 0),
            Bandwidth if rank == last => world.recv(output, 0, 0).map(drop),
            Latency | Bandwidth => Ok(()),
        }
    }
}

impl<T: Number> Buffers for Typed<T> {
    fn fill(&mut self, value: &dyn Fn(usize) -> f64) -> Result<()> {
        let source = if self.input.is_empty() { &mut self.output } else { &mut self.input };
        for (index, element) in source.iter_mut().enumerate() {
            *element = T::from_f64(value(index));
        }
        match &mut self.gpu {
            Some(gpu) => gpu.upload(&self.input, &self.output),
            None => Ok(()),
        }
    }

    fn clear_output(&mut self) {
        self.output.fill(T::zeroed());
    }

    fn call(&mut self, world: &mut Group, benchmark: Benchmark, op: Op, times: u32) -> Result<()> {
        let (rank, last) = (world.rank(), world.size() - 1);
        for _ in 0..times {
            self.call_once(world, benchmark, op, (rank, last))?;
        }
        Ok(())
    }

    fn finish(&self, world: &Group) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.finish(world))
    }

    fn download(&mut self) -> Result<()> {
        if let Some(gpu) = &self.gpu {
            self.output = gpu.download()?;
        }
        Ok(())
    }

    fn count_wrong(&self, expected: &dyn Fn(usize) -> Option<f64>) -> u64 {
        let mut wrong = 0;
        for (index, &element) in self.output.iter().enumerate() {
            if let Some(value) = expected(index) {
                wrong += u64::from(element != T::from_f64(value));
            }
        }
        wrong
    }
}
