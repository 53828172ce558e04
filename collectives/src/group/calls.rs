//! The common calls, spelt as methods. [`Operation`] has them all, in every variant.

use bytemuck::Pod;
use tenon_transport_core::Result;

use crate::{Group, Operation, Received, Reduction, Request, Source};

impl Group {
    /// Replaces `buffer`, on every rank, with the reduction of all ranks' buffers.
    ///
    /// ```
    /// # use tenon::Op;
    /// # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
    /// let mut gradients = vec![0.5f32; 1024];
    /// world.all_reduce(&mut gradients, Op::Average)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// `InvalidArgument` if `op` is not defined on `T`. Otherwise as for [any call on a
    /// group](Group#errors).
    #[inline]
    pub fn all_reduce<T: Pod>(
        &mut self,
        buffer: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.run(Operation::all_reduce(buffer, op)).map(drop)
    }

    /// Starts an allreduce of a buffer that the request then owns.
    pub fn start_all_reduce<T: Pod, B>(
        &mut self,
        buffer: B,
        op: impl Into<Reduction<T>>,
    ) -> Request<B>
    where
        B: AsMut<[T]> + Send + 'static,
    {
        self.start(Operation::all_reduce(buffer, op))
    }

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers.
    ///
    /// # Errors
    /// `InvalidArgument` if `root` is not in the group, or `op` is not defined on `T`. Otherwise as
    /// for [any call on a group](Group#errors).
    pub fn reduce<T: Pod>(
        &mut self,
        buffer: &mut [T],
        op: impl Into<Reduction<T>>,
        root: usize,
    ) -> Result<()> {
        self.run(Operation::reduce(buffer, op, root)).map(drop)
    }

    /// Replaces `buffer`, on every rank, with the root's.
    ///
    /// # Errors
    /// `InvalidArgument` if `root` is not in the group. Otherwise as for [any call on a
    /// group](Group#errors).
    pub fn broadcast<T: Pod>(&mut self, buffer: &mut [T], root: usize) -> Result<()> {
        self.run(Operation::broadcast(buffer, root)).map(drop)
    }

    /// Returns once every rank has called it.
    ///
    /// # Errors
    /// As for [any call on a group](Group#errors).
    pub fn barrier(&mut self) -> Result<()> {
        self.run(Operation::barrier()).map(drop)
    }

    /// Fills `output` with every rank's `input`, in the order of the ranks.
    ///
    /// # Errors
    /// `InvalidArgument` if `output` is not [`size`](Self::size) times as long as `input`.
    /// Otherwise as for [any call on a group](Group#errors).
    pub fn all_gather<T: Pod>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Operation::all_gather(output).input(input)).map(drop)
    }

    /// Fills `output` with this rank's block of the reduction of all ranks' `input`.
    ///
    /// # Errors
    /// `InvalidArgument` if `input` is not [`size`](Self::size) times as long as `output`, or `op`
    /// is not defined on `T`. Otherwise as for [any call on a group](Group#errors).
    pub fn reduce_scatter<T: Pod>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: impl Into<Reduction<T>>,
    ) -> Result<()> {
        self.run(Operation::reduce_scatter(output, op).input(input)).map(drop)
    }

    /// Fills the root's `output` with every rank's `input`. Other ranks' `output` is ignored.
    ///
    /// # Errors
    /// `InvalidArgument` if `root` is not in the group, or the root's `output` is not
    /// [`size`](Self::size) times as long as `input`. Otherwise as for [any call on a
    /// group](Group#errors).
    pub fn gather<T: Pod>(&mut self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(Operation::gather(output, root).input(input)).map(drop)
    }

    /// Fills `output` with this rank's block of the root's `input`. Other ranks' `input` is
    /// ignored.
    ///
    /// # Errors
    /// `InvalidArgument` if `root` is not in the group, or the root's `input` is not
    /// [`size`](Self::size) times as long as `output`. Otherwise as for [any call on a
    /// group](Group#errors).
    pub fn scatter<T: Pod>(&mut self, input: &[T], output: &mut [T], root: usize) -> Result<()> {
        self.run(Operation::scatter(output, root).input(input)).map(drop)
    }

    /// Fills `output` with this rank's block of every rank's `input`.
    ///
    /// # Errors
    /// `InvalidArgument` if the buffers differ in length, or do not divide evenly among the ranks.
    /// Otherwise as for [any call on a group](Group#errors).
    pub fn all_to_all<T: Pod>(&mut self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(Operation::all_to_all(output).input(input)).map(drop)
    }

    /// Sends `buffer` to the rank `to`. Only a small message returns before it is received, and
    /// no program should depend on that.
    ///
    /// # Errors
    /// `InvalidArgument` if `to` is not in the group. Otherwise as for [any call on a
    /// group](Group#errors).
    pub fn send<T: Pod>(&mut self, buffer: &[T], to: usize, tag: u32) -> Result<()> {
        self.run(Operation::send(buffer, to).tag(tag)).map(drop)
    }

    /// Receives the next message with `tag` from a rank, or from [`Source::Any`]. It may be shorter
    /// than `buffer`. If none comes in time, the receive is withdrawn and the group stays usable.
    ///
    /// # Errors
    /// `InvalidArgument` if `from` is not in the group, and `Mismatch` if the message is longer
    /// than `buffer` or of another type. Otherwise as for [any call on a group](Group#errors).
    pub fn recv<T: Pod>(
        &mut self,
        buffer: &mut [T],
        from: impl Into<Source>,
        tag: u32,
    ) -> Result<Received> {
        self.run(Operation::recv(buffer, from).tag(tag)).and_then(Received::required)
    }

    /// Sends `input` and receives into `output` at once.
    ///
    /// # Errors
    /// As for [`send`](Self::send) and [`recv`](Self::recv).
    pub fn send_recv<T: Pod>(
        &mut self,
        input: &[T],
        to: usize,
        output: &mut [T],
        from: impl Into<Source>,
        tag: u32,
    ) -> Result<Received> {
        self.run(Operation::send_recv(input, to, output, from).tag(tag))
            .and_then(Received::required)
    }
}
