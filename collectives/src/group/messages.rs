//! Messages whose length the receiver does not know in advance.

use bytemuck::Pod;
use tenon_engine::Probed;
use tenon_transport_core::Result;

use super::shape::check_rank;
use crate::descriptor::ON_DEVICE;
use crate::error::invalid;
use crate::{Group, Operation, Received, Source};

impl Group {
    /// Like [`recv`](Self::recv), for a message of any length: `vector` is resized to hold exactly
    /// that message.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let mut tokens = Vec::<u32>::new();
    /// let sender = world.recv_vec(&mut tokens, tenon::Source::Any, 0)?.source;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// `Transport` if there is no memory for the message. Otherwise as for [`recv`](Self::recv).
    pub fn recv_vec<T: Pod>(
        &mut self,
        vector: &mut Vec<T>,
        from: impl Into<Source>,
        tag: u32,
    ) -> Result<Received> {
        self.run(Operation::recv_vec(vector, from).tag(tag)).and_then(Received::required)
    }

    /// Says which message a receive with these arguments would get now, without receiving it and
    /// without waiting. The count is in the sender's elements.
    ///
    /// The next receive from that source with that tag gets the message, unless its sender
    /// [withdraws](crate::Request::withdraw) it first.
    ///
    /// ```
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// if let Some(next) = world.probe(tenon::Source::Any, 0)? {
    ///     let mut tokens = vec![0u32; next.count];
    ///     world.recv(&mut tokens, next.source, 0)?;
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// - If there is no message and none can come: the [group's failure](Group#errors), or
    ///   `RankFailed` if `from` has left the job, which leaves the group usable.
    /// - `InvalidArgument` if `from` is not in the group, which fails it, or if the message is in a
    ///   GPU's memory, which does not.
    pub fn probe(&mut self, from: impl Into<Source>, tag: u32) -> Result<Option<Received>> {
        self.probe_rank(from.into().rank(), tag)
    }

    fn probe_rank(&self, from: Option<usize>, tag: u32) -> Result<Option<Received>> {
        from.map_or(Ok(()), |from| check_rank("from", from, self.size()))
            .map_err(|error| self.communicator.refuse("probe", false, error))?;
        let found = self.communicator.probe(from, tag.into()).and_then(|found| match found {
            Some(Probed { source, call, .. }) if call.algorithm & ON_DEVICE != 0 => {
                Err(invalid(format!(
                    "the next message of rank {} is in a GPU's memory, where a probe cannot see its \
                     length; receive it into a GPU's memory",
                    self.members()[source]
                )))
            }
            found => Ok(found.map(|Probed { source, len, call }| Received {
                source,
                count: len / call.element_size.max(1) as usize,
            })),
        });
        found
            .map_err(|error| error.during(format!("probe on rank {}", self.members()[self.rank()])))
    }
}
