//! Turns an operation on a GPU's memory into work. All that may block happens here.

use std::sync::Arc;

use tenon_engine::{Call, Work};
use tenon_plans::Plan;
use tenon_transport_core::Result;

use crate::Group;
use crate::descriptor::ON_DEVICE;
use crate::device::{Arithmetic, Compute, DevicePath, DeviceTask, Port, Run, Streams};
use crate::error::invalid;
use crate::executor::Layout;
use crate::operation::{Spec, View};
use crate::reduction::Rule;

/// A call whose shape has been checked.
pub(super) enum Job {
    Plan(Arc<Plan>, Layout),
    Message { to: Option<usize>, from: Option<Option<usize>> },
}

impl Group {
    /// How GPU memory last travelled between this rank and `peer` in this group, if it has.
    pub fn device_path(&self, peer: usize) -> Option<DevicePath> {
        self.port.as_ref()?.path(peer)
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
        let alignment = if spec.rule.is_some() { spec.element_size } else { 1 };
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
        let port = self.port.clone().ok_or_else(|| invalid("no buffer has a stream"))?;
        let (size, collective) = (spec.element_size, matches!(job, Job::Plan(..)));
        let task = match job {
            Job::Plan(plan, layout) => {
                let arithmetic =
                    spec.rule.as_ref().map(|rule| self.arithmetic(rule, &port)).transpose()?;
                let run = Run::new(&port, plan, layout)?;
                DeviceTask::collective(port, marks, size, run, arithmetic)
            }
            Job::Message { to, from } => {
                let (send, receive) = (to.zip(view.input), from.map(|from| (from, view.output)));
                DeviceTask::message(port, marks, size, spec.tag.unwrap_or(0), send, receive)
            }
        };
        let call = Call { algorithm: call.algorithm | ON_DEVICE, ..call };
        Ok(Work { call, collective, task: Box::new(task) })
    }

    /// A group keeps to the GPU of its first call, since peers map and remember its port.
    fn bind(&mut self, name: &str, stream: &Arc<dyn Compute>) -> Result<()> {
        match self.port.as_ref().map(|port| port.compute.ordinal()) {
            None => self.port = Some(Arc::new(Port::open(stream.clone(), &self.communicator)?)),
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

    fn arithmetic(&self, rule: &Rule, port: &Port) -> Result<Arithmetic> {
        let &Rule::BuiltIn(dtype, op) = rule else {
            return Err(invalid(
                "`op` is a user's function, which a GPU cannot run; use an `Op`, or the host's memory",
            ));
        };
        let widened = self.communicator.settings().accumulate_f32();
        Ok(Arithmetic { routine: port.routine(dtype)?, op, widened })
    }
}
