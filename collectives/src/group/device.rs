//! Calls on a GPU's memory: checks and plans them, and hands them to the GPU's executor.

use tenon_engine::{Call, Work};
use tenon_plans::{Algorithm, AlgorithmExt, PlanSpec};
use tenon_transport_core::{Error, Result};

use super::prepare::{Analysis, name_of};
use crate::descriptor::ON_DEVICE;
use crate::device::{
    DeviceCall, DeviceCollective, DevicePath, DeviceStream, DeviceWork, Executor, Extent, Streams,
};
use crate::error::invalid;
use crate::executor::Span;
use crate::operation::{Action, Spec, View};
use crate::reduction::ReduceOp;
use crate::{Group, Operation};

impl Group {
    /// Queues `operation` on the stream of its GPU buffers, as one kernel, and returns at once. Work
    /// that is queued there afterwards sees its result. Once the same call has been made before,
    /// it can be captured in a CUDA graph.
    ///
    /// ```no_run
    /// # use tenon::{Op, Operation};
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let stream = tenon::gpu::Gpu::open(0)?.stream()?;
    /// let mut hidden = stream.upload(&[0.5f32; 1024])?;
    /// world.enqueue(Operation::all_reduce(stream.on(&mut hidden), Op::Sum))?;
    /// let sums = stream.download(&hidden)?;
    /// world.check()?; // only now is it known that the sums are good
    /// # Ok(()) }
    /// ```
    ///
    /// The group's first collective on a GPU, and its first message with a peer, wait until the
    /// others have made theirs. A collective also waits for the GPU collectives that were
    /// [started](Self::start) before it.
    ///
    /// A collective meets one that is made in any form. A message meets only an enqueued one: those
    /// from one rank to another match in order, and must have the same tag and length.
    ///
    /// # Errors
    /// `InvalidArgument` for buffers in the host's memory or on two streams, or a receive from any
    /// rank. Otherwise as for [any call on a group](Group#errors), except that an error during a
    /// capture leaves the group usable. What goes wrong after this has returned is the error of a
    /// later call, or of [`check`](Self::check).
    #[inline]
    pub fn enqueue<T, B>(&mut self, mut operation: Operation<T, B>) -> Result<()> {
        let view = (operation.view)(&mut operation.buffers);
        self.enqueue_view(&operation.spec, view)
    }

    fn enqueue_view(&mut self, spec: &Spec, view: View) -> Result<()> {
        let queued = self.device_call(spec, view).and_then(|call| {
            let span = self.communicator.trace(call.call, None);
            // SAFETY: the call has been checked, and a `Resident` outlives the work queued on it.
            let queued = self.executor().and_then(|executor| unsafe { executor.enqueue(call) });
            span.end(queued.is_ok());
            queued
        });
        queued.map_err(|error| self.communicator.reported(self.refuse_on_device(spec, error)))
    }

    /// Checks that the group has not failed. It does not wait, so to learn whether the results of
    /// [enqueued](Self::enqueue) calls are good, first synchronise their stream.
    ///
    /// # Errors
    /// The first cause of the [group's failure](Group#errors).
    pub fn check(&self) -> Result<()> {
        self.device.get().into_iter().for_each(|device| device.executor.collect_faults());
        self.communicator.check()
    }

    /// How GPU memory travels between this rank and `peer` in this group, if a call has settled it.
    pub fn device_path(&self, peer: usize) -> Option<DevicePath> {
        self.device.get()?.executor.path(peer)
    }

    /// The work for a call on a GPU's memory that is run or started.
    #[inline(never)]
    pub(super) fn prepare_on_device(&mut self, spec: &Spec, view: View) -> Result<Work> {
        let work = self.device_call(spec, view).and_then(|device_call| {
            let (call, executor) = (device_call.call, self.executor()?);
            // SAFETY: the call has been checked, and the callers of `prepare` keep its buffers.
            let task = unsafe { executor.task(device_call) }?;
            // To the engine it is no collective, since the kernels compare the calls themselves.
            Ok(Work { call, collective: false, task })
        });
        work.map_err(|error| self.refuse_on_device(spec, error))
    }

    /// Fails the group, since the other ranks would wait for this one. A call that was being
    /// captured would not have run, so its error concerns only the caller.
    #[cold]
    fn refuse_on_device(&self, spec: &Spec, error: Error) -> Error {
        let mut streams = spec.streams.iter().flat_map(|it| it.input.iter().chain(&it.output));
        if streams.any(|stream| stream.is_capturing().unwrap_or(false)) {
            return error.during(name_of(spec.action));
        }
        let first_cause = self.communicator.failure();
        first_cause.unwrap_or_else(|| self.communicator.reject(name_of(spec.action), error))
    }

    fn device_call<'a>(&mut self, spec: &'a Spec, view: View) -> Result<DeviceCall<'a>> {
        let (stream, input_stream) = match spec.streams.as_deref() {
            Some(Streams { output: Some(output), input }) => (&**output, input.as_deref()),
            Some(Streams { input: Some(input), .. }) => (&**input, None),
            _ => {
                return Err(invalid(
                    "only a call on a GPU's memory can be enqueued; pass `stream.on(buffer)`, or \
                     use `run` or `start`",
                ));
            }
        };
        let (call, work) = match spec.action {
            Action::Collective { collective, root } => {
                self.device_collective(self.analyse(collective, root, spec, view)?, spec, view)?
            }
            Action::Message { to, from } => {
                let (call, from) = self.analyse_message(to, from, spec, view)?;
                let extent = |span: Span| Extent { address: span.address(), bytes: span.len() };
                let send = to.zip(view.input.map(extent));
                let receive = from.map(|from| (from, extent(view.output)));
                (call, DeviceWork::Message { tag: spec.tag.unwrap_or(0), send, receive })
            }
        };
        let call = Call { algorithm: call.algorithm | ON_DEVICE, ..call };
        self.check_buffers(spec, view)?;
        Ok(DeviceCall { call, stream, input_stream, timeout: self.timeout, work })
    }

    fn device_collective(
        &mut self,
        Analysis { call, workload, root, mut layout, .. }: Analysis,
        spec: &Spec,
        view: View,
    ) -> Result<(Call, DeviceWork)> {
        let reduction = match spec.reduce_op {
            None => None,
            Some(ReduceOp::BuiltIn(dtype, op)) => Some((dtype, op)),
            Some(ReduceOp::Custom(_)) => {
                return Err(invalid(
                    "`op` is a user's function, which a GPU cannot run; use an `Op`, or the host's \
                     memory",
                ));
            }
        };
        // A GPU cannot reach shared scratch, and waits without a CPU.
        let cluster = self
            .gpu_cluster
            .get_or_insert_with(|| self.cluster.clone().sharing_memory(false).crowded(false));
        let (algorithm, reason) = Algorithm::choose_on_gpu(&workload, cluster, self.preferred);
        self.last = Some(algorithm);
        let (collective, partials, in_place) =
            (workload.collective, workload.partials, view.input.is_none());
        let plan_spec = PlanSpec { collective, algorithm, root, in_place, partials };
        let plan = self.plan(plan_spec, workload.bytes, reason);
        let cut =
            layout.cut(&workload, algorithm, &plan, self.communicator.settings().segment_size());
        let (len, input, output) = layout.into_blocks();
        let input = if in_place { output.clone() } else { input };
        let collective = DeviceCollective { plan_spec, plan, cut, len, input, output, reduction };
        Ok((call, DeviceWork::Collective(collective)))
    }

    /// Checks where a call's buffers lie, and binds the group to their GPU.
    fn check_buffers(&self, spec: &Spec, view: View) -> Result<()> {
        let streams = spec.streams.as_deref();
        let output = if view.input.is_some() { "output" } else { "buffer" };
        let arguments = [
            ("input", view.input.unwrap_or_default(), streams.and_then(|it| it.input.as_deref())),
            (output, view.output, streams.and_then(|it| it.output.as_deref())),
        ];
        let alignment = match spec.reduce_op {
            Some(ReduceOp::BuiltIn(dtype, _)) => dtype.size(),
            _ => 1,
        };
        for (name, span, stream) in arguments {
            match stream {
                Some(stream) => {
                    stream.check(name, span.address(), span.len(), alignment)?;
                    self.bind(name, stream)?;
                }
                None if span.len() == 0 => {}
                None => {
                    return Err(invalid(format!(
                        "`{name}` is in the host's memory, but the other buffer is in a GPU's; \
                         copy one of them"
                    )));
                }
            }
        }
        Ok(())
    }

    fn executor(&self) -> Result<&dyn Executor> {
        let device = self.device.get().ok_or_else(|| invalid("no buffer has a stream"))?;
        Ok(&*device.executor)
    }

    fn bind(&self, name: &str, stream: &dyn DeviceStream) -> Result<()> {
        let ordinal = stream.ordinal();
        match self.device.fill(&self.communicator, stream)?.ordinal {
            bound if bound == ordinal => Ok(()),
            bound => Err(invalid(format!(
                "`{name}` is on GPU {ordinal}, but this rank uses GPU {bound} in this group; use a \
                 duplicate of the group for another GPU"
            ))),
        }
    }
}
