//! Turns an operation on a GPU's memory into work. All that may block happens here.

use std::sync::Arc;

use tenon_engine::{Call, Work};
use tenon_plans::Plan;
use tenon_transport_core::Result;

use crate::Group;
use crate::descriptor::ON_DEVICE;
use crate::device::{Arithmetic, Compute, DevicePath, DeviceTask, Run, StagingBuffers, Streams};
use crate::error::invalid;
use crate::executor::Layout;
use crate::operation::{Spec, View};
use crate::reduction::ReduceOp;

/// A call whose shape has been checked.
pub(super) enum Job {
    Plan(Arc<Plan>, Layout),
    Message { to: Option<usize>, from: Option<Option<usize>> },
}

impl Group {
    /// How GPU memory last travelled between this rank and `peer` in this group, if it has.
    pub fn device_path(&self, peer: usize) -> Option<DevicePath> {
        self.staging.as_ref()?.path(peer)
    }

    #[inline(never)]
    pub(super) fn on_device(
        &mut self,
        call: Call,
        spec: &Spec,
        view: View,
        streams: &Streams,
        job: Job,
    ) -> Result<Work> {
        let output = if view.input.is_some() { "output" } else { "buffer" };
        let arguments = [
            ("input", view.input.unwrap_or_default(), &streams.input),
            (output, view.output, &streams.output),
        ];
        let alignment = if spec.reduce_op.is_some() { spec.element_size } else { 1 };
        let mut marks = Vec::new();
        for (name, span, stream) in arguments {
            match stream {
                Some(stream) => {
                    stream.check(name, span.address(), span.len(), alignment)?;
                    self.bind(name, stream)?;
                    marks.push(stream.mark()?);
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
        let staging = self.staging.clone().ok_or_else(|| invalid("no buffer has a stream"))?;
        let (size, collective) = (spec.element_size, matches!(job, Job::Plan(..)));
        let task = match job {
            Job::Plan(plan, layout) => {
                let arithmetic = spec
                    .reduce_op
                    .as_ref()
                    .map(|reduce_op| self.arithmetic(reduce_op, &staging))
                    .transpose()?;
                let run = Run::new(&staging, plan, layout)?;
                DeviceTask::collective(staging, marks, size, run, arithmetic)
            }
            Job::Message { to, from } => {
                let (send, receive) = (to.zip(view.input), from.map(|from| (from, view.output)));
                DeviceTask::message(staging, marks, size, spec.tag.unwrap_or(0), send, receive)
            }
        };
        let call = Call { algorithm: call.algorithm | ON_DEVICE, ..call };
        Ok(Work { call, collective, task: Box::new(task) })
    }

    /// A group keeps to the GPU of its first call, since peers map and remember its staging buffers.
    fn bind(&mut self, name: &str, stream: &Arc<dyn Compute>) -> Result<()> {
        match self.staging.as_ref().map(|staging| staging.compute.ordinal()) {
            None => {
                self.staging =
                    Some(Arc::new(StagingBuffers::open(stream.clone(), &self.communicator)?))
            }
            Some(bound) if bound == stream.ordinal() => {}
            Some(bound) => {
                return Err(invalid(format!(
                    "`{name}` is on GPU {}, but this rank uses GPU {bound} in this group; \
                     use a duplicate of the group for another GPU",
                    stream.ordinal()
                )));
            }
        }
        Ok(())
    }

    fn arithmetic(&self, reduce_op: &ReduceOp, staging: &StagingBuffers) -> Result<Arithmetic> {
        let &ReduceOp::BuiltIn(dtype, op) = reduce_op else {
            return Err(invalid(
                "`op` is a user's function, which a GPU cannot run; use an `Op`, or the host's memory",
            ));
        };
        let widened = self.communicator.settings().accumulate_f32();
        Ok(Arithmetic { routine: staging.routine(dtype)?, op, widened })
    }
}
