//! The methods of the class `Group`. Their doc comments are Python's docstrings.

#![allow(clippy::too_many_arguments)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tenon::{Error, ErrorKind, Op, Source};
use tenon_engine::Communicator;

use super::Group;
use super::bytes::Bytes;
use crate::argument::Arg;
use crate::call::{Call, Counts, Kind};
use crate::config::with_config;
use crate::error::{describe, invalid, raise};
use crate::gpu::{self, Cap, StreamArg};
use crate::mutex::lock;
use crate::window::{Window, WindowArguments};

const BLOCKING: Arg<bool> = Arg::of(false);
const EVEN: Counts = Arg::of(None);
const OWN: Arg<Option<StreamArg>> = Arg::of(None);

#[pymethods]
impl Group {
    /// This rank's number in the group.
    #[getter]
    fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the group.
    #[getter]
    fn size(&self) -> usize {
        self.members.len()
    }

    /// Each member's rank in the world, which is how errors name ranks.
    #[getter]
    fn members(&self) -> &[usize] {
        &self.members
    }

    /// The longest that this rank's calls wait, in seconds. New groups inherit it.
    #[getter]
    fn timeout(&self) -> f64 {
        lock(&self.timeout).as_secs_f64()
    }

    #[setter]
    fn set_timeout(&self, py: Python<'_>, timeout: Arg<Duration>) -> PyResult<()> {
        let timeout = timeout.named("timeout").map_err(|error| raise(py, error))?;
        if timeout.is_zero() {
            return Err(raise(py, invalid("`timeout` must be above zero")));
        }
        *lock(&self.timeout) = timeout;
        Ok(())
    }

    /// The most multiprocessors that the kernels of this rank's later calls take, or `None`.
    #[getter]
    fn multiprocessors(&self) -> Cap {
        self.cap()
    }

    #[setter]
    fn set_multiprocessors(&self, py: Python<'_>, cap: Arg<Cap>) -> PyResult<()> {
        let cap = cap.named("multiprocessors").map_err(|error| raise(py, error))?;
        self.multiprocessors.store(cap.map_or(0, u32::from), Relaxed);
        Ok(())
    }

    /// Raises the first cause if the group has failed, as a call on a GPU can after it has returned,
    /// or in the replay of a graph. It does not wait, so synchronise the stream first.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        gpu::release_finished();
        self.with_message_handle(py, |group| group.check())
    }

    /// The name of the transport that joins this rank to `peer`, if that is in the group.
    fn transport(&self, py: Python<'_>, peer: Arg<usize>) -> PyResult<Option<String>> {
        let peer = peer.named("peer").map_err(|error| raise(py, error))?;
        let (me, peer) = (self.members[self.rank], self.members.get(peer));
        self.with_communicator(py, |communicator| {
            communicator.topology().transport(me, *peer?).map(String::from)
        })
    }

    /// The members known so far to have died, fallen silent or aborted, as the world's ranks.
    fn failed_ranks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.with_communicator(py, |communicator| communicator.failed_ranks())
    }

    /// Replaces `buffer`, on every rank, with the reduction of all ranks' buffers.
    #[pyo3(signature = (buffer, op = Arg::of(Op::Sum), *, async_op = BLOCKING, stream = OWN))]
    #[pyo3(text_signature = "($self, buffer, op='sum', *, async_op=False, stream=None)")]
    fn all_reduce(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        op: Arg<Op>,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "all_reduce", (async_op, stream), |site| {
            Ok(Call::new(Kind::AllReduce(op.named("op")?), site.output("buffer", buffer)?))
        })
    }

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers.
    #[pyo3(signature = (
        buffer, op = Arg::of(Op::Sum), root = Arg::of(0), *, async_op = BLOCKING, stream = OWN
    ))]
    #[pyo3(text_signature = "($self, buffer, op='sum', root=0, *, async_op=False, stream=None)")]
    fn reduce(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        op: Arg<Op>,
        root: Arg<usize>,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "reduce", (async_op, stream), |site| {
            let root = root.named("root")?;
            Call::rooted(site, Kind::Reduce(op.named("op")?, root), buffer, root == self.rank)
        })
    }

    /// Replaces `buffer`, on every rank, with the root's.
    #[pyo3(signature = (buffer, root = Arg::of(0), *, async_op = BLOCKING, stream = OWN))]
    #[pyo3(text_signature = "($self, buffer, root=0, *, async_op=False, stream=None)")]
    fn broadcast(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        root: Arg<usize>,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "broadcast", (async_op, stream), |site| {
            let root = root.named("root")?;
            Call::rooted(site, Kind::Broadcast(root), buffer, root != self.rank)
        })
    }

    /// Returns once every rank has called it.
    #[pyo3(signature = (*, async_op = BLOCKING))]
    #[pyo3(text_signature = "($self, *, async_op=False)")]
    fn barrier(&self, py: Python<'_>, async_op: Arg<bool>) -> PyResult<Py<PyAny>> {
        self.call(py, "barrier", (async_op, OWN), |_| Ok(Call::barrier()))
    }

    /// Fills `output` with every rank's `input`, which may be its own block of `output`.
    #[pyo3(signature = (input, output, *, counts = EVEN, async_op = BLOCKING, stream = OWN))]
    #[pyo3(text_signature = "($self, input, output, *, counts=None, async_op=False, stream=None)")]
    fn all_gather(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        counts: Counts,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "all_gather", (async_op, stream), |site| {
            Call::between(
                site,
                Kind::AllGather,
                (input, output),
                (counts, EVEN),
                self.rank_and_size(),
            )
        })
    }

    /// Fills `output` with this rank's block of the reduction of all ranks' `input`.
    #[pyo3(signature = (
        input, output, op = Arg::of(Op::Sum), *, counts = EVEN, async_op = BLOCKING, stream = OWN
    ))]
    #[pyo3(
        text_signature = "($self, input, output, op='sum', *, counts=None, async_op=False, stream=None)"
    )]
    fn reduce_scatter(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        op: Arg<Op>,
        counts: Counts,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "reduce_scatter", (async_op, stream), |site| {
            let kind = Kind::ReduceScatter(op.named("op")?);
            Call::between(site, kind, (input, output), (counts, EVEN), self.rank_and_size())
        })
    }

    /// Fills the root's `output` with every rank's `input`. The others' is ignored, and may be
    /// `None`.
    #[pyo3(signature = (
        input, output, root = Arg::of(0), *, counts = EVEN, async_op = BLOCKING, stream = OWN
    ))]
    #[pyo3(
        text_signature = "($self, input, output, root=0, *, counts=None, async_op=False, stream=None)"
    )]
    fn gather(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        root: Arg<usize>,
        counts: Counts,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "gather", (async_op, stream), |site| {
            let kind = Kind::Gather(root.named("root")?);
            Call::between(site, kind, (input, output), (counts, EVEN), self.rank_and_size())
        })
    }

    /// Fills `output` with this rank's block of the root's `input`. The others' may be `None`.
    #[pyo3(signature = (
        input, output, root = Arg::of(0), *, counts = EVEN, async_op = BLOCKING, stream = OWN
    ))]
    #[pyo3(
        text_signature = "($self, input, output, root=0, *, counts=None, async_op=False, stream=None)"
    )]
    fn scatter(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        root: Arg<usize>,
        counts: Counts,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "scatter", (async_op, stream), |site| {
            let kind = Kind::Scatter(root.named("root")?);
            Call::between(site, kind, (input, output), (counts, EVEN), self.rank_and_size())
        })
    }

    /// Fills `output` with this rank's block of every rank's `input`. `counts` says how much comes
    /// from each rank, and `input_counts` how much goes to each, if that differs.
    #[pyo3(signature = (
        input, output, *, counts = EVEN, input_counts = EVEN, async_op = BLOCKING, stream = OWN
    ))]
    #[pyo3(
        text_signature = "($self, input, output, *, counts=None, input_counts=None, async_op=False, stream=None)"
    )]
    fn all_to_all(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        output: &Bound<'_, PyAny>,
        counts: Counts,
        input_counts: Counts,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "all_to_all", (async_op, stream), |site| {
            Call::between(
                site,
                Kind::AllToAll,
                (input, output),
                (counts, input_counts),
                self.rank_and_size(),
            )
        })
    }

    /// Sends `buffer` to the rank `to`. Only a small message returns before it is received.
    #[pyo3(signature = (buffer, to, tag = Arg::of(0), *, async_op = BLOCKING, stream = OWN))]
    #[pyo3(text_signature = "($self, buffer, to, tag=0, *, async_op=False, stream=None)")]
    fn send(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        to: Arg<usize>,
        tag: Arg<u32>,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "send", (async_op, stream), |site| {
            Call::new(Kind::Send(to.named("to")?), site.input("buffer", buffer)?).tag(tag)
        })
    }

    /// Receives the next message with `tag` from `source`, or from any rank. It may be shorter than
    /// `buffer`. If none comes in time, the receive is withdrawn and the group stays usable.
    #[pyo3(signature = (
        buffer, source = Arg::of(Source::Any), tag = Arg::of(0), *, async_op = BLOCKING,
        stream = OWN
    ))]
    #[pyo3(text_signature = "($self, buffer, source=None, tag=0, *, async_op=False, stream=None)")]
    fn recv(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        source: Arg<Source>,
        tag: Arg<u32>,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "recv", (async_op, stream), |site| {
            let kind = Kind::Recv(source.named("source")?);
            Call::new(kind, site.output("buffer", buffer)?).tag(tag)
        })
    }

    /// Sends `input` and receives into `output` at once.
    #[pyo3(signature = (
        input, to, output, source = Arg::of(Source::Any), tag = Arg::of(0), *, async_op = BLOCKING,
        stream = OWN
    ))]
    #[pyo3(
        text_signature = "($self, input, to, output, source=None, tag=0, *, async_op=False, stream=None)"
    )]
    fn send_recv(
        &self,
        py: Python<'_>,
        input: &Bound<'_, PyAny>,
        to: Arg<usize>,
        output: &Bound<'_, PyAny>,
        source: Arg<Source>,
        tag: Arg<u32>,
        async_op: Arg<bool>,
        stream: Arg<Option<StreamArg>>,
    ) -> PyResult<Py<PyAny>> {
        self.call(py, "send_recv", (async_op, stream), |site| {
            let kind = Kind::SendRecv(to.named("to")?, source.named("source")?);
            Call::between(site, kind, (input, output), (EVEN, EVEN), self.rank_and_size())?.tag(tag)
        })
    }

    /// Receives the next message of bytes with `tag`, whatever its length. Returns it and its sender.
    #[pyo3(signature = (source = Arg::of(Source::Any), tag = Arg::of(0)))]
    #[pyo3(text_signature = "($self, source=None, tag=0)")]
    fn recv_bytes<'py>(
        &self,
        py: Python<'py>,
        source: Arg<Source>,
        tag: Arg<u32>,
    ) -> PyResult<(Bytes<'py>, usize)> {
        self.receive_bytes(py, source, tag)
    }

    /// What a receive would get now, or `None`. It does not wait, and raises if nothing can come.
    #[pyo3(signature = (source = Arg::of(Source::Any), tag = Arg::of(0)))]
    #[pyo3(text_signature = "($self, source=None, tag=0)")]
    fn probe(&self, py: Python<'_>, source: Arg<Source>, tag: Arg<u32>) -> PyResult<Py<PyAny>> {
        self.next_message(py, source, tag)
    }

    /// Returns the root's `data`, of at most 1 GiB. The others' is ignored, and may be `None`.
    #[pyo3(signature = (data, root = Arg::of(0)), text_signature = "($self, data, root=0)")]
    fn broadcast_bytes<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        root: Arg<usize>,
    ) -> PyResult<Bytes<'py>> {
        self.broadcast_data(data, root)
    }

    /// Returns every rank's `data`, of at most 1 GiB in all, to the root. The others get `[]`.
    #[pyo3(signature = (data, root = Arg::of(0)), text_signature = "($self, data, root=0)")]
    fn gather_bytes<'py>(
        &self,
        data: &Bound<'py, PyAny>,
        root: Arg<usize>,
    ) -> PyResult<Vec<Bytes<'py>>> {
        self.gather_data(data, Some(root))
    }

    /// Returns every rank's `data`, of at most 1 GiB in all.
    fn all_gather_bytes<'py>(&self, data: &Bound<'py, PyAny>) -> PyResult<Vec<Bytes<'py>>> {
        self.gather_data(data, None)
    }

    /// Divides the ranks by `colour`. Each new group is ordered by `key`, and then as this one is.
    #[pyo3(signature = (colour, key, /))]
    fn split(&self, py: Python<'_>, colour: Arg<usize>, key: Arg<usize>) -> PyResult<Self> {
        let colour = self.checked(py, "split", colour.named("colour"))?;
        let key = self.checked(py, "split", key.named("key"))?;
        self.with(py, |group| Self::new(group.split(colour, key)?))
    }

    /// Makes a group of `ranks`. Every member of this one must call it, and the others get `None`.
    fn subgroup(&self, py: Python<'_>, ranks: Arg<Vec<usize>>) -> PyResult<Option<Self>> {
        let ranks = self.checked(py, "subgroup", ranks.named("ranks"))?;
        self.with(py, |group| group.subgroup(&ranks)?.map(Self::new).transpose())
    }

    /// Makes a group of `ranks`. Only they call it, and nothing is sent. They can use a name once.
    fn named_subgroup(
        &self,
        py: Python<'_>,
        ranks: Arg<Vec<usize>>,
        name: Arg<String>,
    ) -> PyResult<Self> {
        let ranks = self.checked(py, "named_subgroup", ranks.named("ranks"))?;
        let name = self.checked(py, "named_subgroup", name.named("name"))?;
        self.with(py, |group| Self::new(group.named_subgroup(&ranks, &name)?))
    }

    /// Makes a group of the same ranks, whose calls never meet this one's.
    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        self.with(py, |group| Self::new(group.duplicate()?))
    }

    /// Makes a group of the members that have not failed or left. Every survivor must call it.
    fn shrink(&self, py: Python<'_>) -> PyResult<Self> {
        self.with(py, |group| Self::new(group.shrink()?))
    }

    /// How many processes wait to be admitted to the job. It does not wait, and sends nothing.
    fn waiting(&self, py: Python<'_>) -> PyResult<usize> {
        self.with_communicator(py, Communicator::waiting)?.map_err(|error| raise(py, error))
    }

    /// Admits the processes that wait to join the job, and returns the group of them and this one's
    /// members, or `None` if none comes within `wait`. Every member must call it.
    #[pyo3(signature = (wait = Arg::of(Duration::ZERO)), text_signature = "($self, wait=0)")]
    fn grow(&self, py: Python<'_>, wait: Arg<Duration>) -> PyResult<Option<Self>> {
        let wait = self.checked(py, "grow", wait.named("wait"))?;
        self.with(py, |group| group.grow(wait))?.map(|grown| Self::world(py, grown)).transpose()
    }

    /// The ranks of this group that the latest `grow` before it admitted.
    #[getter]
    fn newcomers(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.with_communicator(py, Communicator::newcomers)
    }

    /// Makes one group of this one and a group of another running job, which calls it too. The
    /// members of the one that passes `first=True` come first. Every member must call it.
    ///
    /// The settings are as for `connect`, and must name the `store` at which the two meet.
    #[pyo3(signature = (config = "", /, *, first, **settings))]
    fn merge(
        &self,
        py: Python<'_>,
        config: &str,
        first: Arg<bool>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let merged = with_config(config, settings, |config| {
            let arguments = config.and_then(|config| Ok((config, first.named("first")?)));
            let (config, is_first) = self.checked(py, "merge", arguments)?;
            self.with(py, |group| group.merge(config, is_first))
        })?;
        Self::world(py, merged)
    }

    /// Makes a window of `len` zeroed elements of `dtype` on every rank, with `signals` signals for
    /// each writer. Every member must call it, with the same arguments.
    fn window(
        &self,
        len: Arg<usize>,
        signals: Arg<usize>,
        dtype: &Bound<'_, PyAny>,
    ) -> PyResult<Window> {
        let py = dtype.py();
        let arguments = self.checked(py, "window", WindowArguments::parse(len, signals, dtype))?;
        self.with(py, |group| Window::new(group, arguments))
    }

    /// Takes this rank out of the job, even while another thread waits in a call. Every group that
    /// holds it fails, on every rank, with `reason`.
    fn abort(&self, py: Python<'_>, reason: &Bound<'_, PyAny>) -> PyResult<()> {
        let reason = reason.to_string();
        self.with_communicator(py, |communicator| communicator.abort(&reason))
    }

    /// For `tenon.torch`: a bad argument no longer fails the group, unless a peer makes that call.
    /// And the caller keeps the arrays of enqueued calls alive.
    fn _serve_pytorch(&self, py: Python<'_>) -> PyResult<()> {
        self.is_caller_keeping_arrays.store(true, Relaxed);
        self.with_communicator(py, Communicator::tolerate_refusals)?
            .map_err(|error| raise(py, error))
    }

    /// For `tenon.torch`: the number of the GPU of the latest call that was on one.
    fn _gpu(&self) -> Option<usize> {
        *lock(&self.gpu)
    }

    /// For `tenon.torch`: how many collectives this rank has made or refused.
    fn _calls(&self, py: Python<'_>) -> PyResult<u64> {
        self.with_communicator(py, Communicator::calls)?.map_err(|error| raise(py, error))
    }

    /// For `tenon.torch`: gives collectives another timeout than sends and receives, until `None`.
    fn _set_collective_timeout(
        &self,
        py: Python<'_>,
        timeout: Arg<Option<Duration>>,
    ) -> PyResult<()> {
        let timeout = timeout.named("timeout").map_err(|error| raise(py, error))?;
        *lock(&self.collective_timeout) = timeout;
        Ok(())
    }

    /// For `tenon.torch`: refuses `call` for a bad argument, and returns the exception to raise.
    fn _refuse(&self, py: Python<'_>, call: &str, problem: &str) -> PyErr {
        self.refuse(py, call, invalid(problem))
    }

    /// For `tenon.torch`: fails this group after all, for an argument that this rank has refused.
    fn _reject(&self, py: Python<'_>, message: String) {
        let error = invalid(message).blaming([self.members[self.rank]]);
        // A group that is closed has no peers to tell.
        let _ = self.with_communicator(py, |communicator| communicator.fail(error));
    }

    /// For `tenon.torch`: fails this group alone, blaming `ranks` of the world.
    fn _fail(&self, py: Python<'_>, message: String, ranks: Vec<usize>, timed_out: bool) {
        let kind = if timed_out { ErrorKind::Timeout } else { ErrorKind::Aborted };
        // A group that is closed has no peers to tell.
        let _ = self.with_communicator(py, |communicator| {
            communicator.fail(Error::new(kind, message).blaming(ranks))
        });
    }

    /// For `tenon.torch`: makes a plain allreduce if `buffer` can be used where it lies, and
    /// says whether it did. Asking first from Python would take longer than a small call does.
    fn _try_all_reduce(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        op: Arg<Op>,
    ) -> PyResult<bool> {
        let parsed = self.site(false, OWN).and_then(|mut site| {
            let call = Call::new(Kind::AllReduce(op.named("op")?), site.output("buffer", buffer)?);
            Ok((call, self.open(py, site)?))
        });
        let Ok((call, queue)) = parsed else { return Ok(false) };
        self.submit(py, "all_reduce", false, call, queue).map(|_| true)
    }

    /// Lets go of the group, and breaks off a call that another thread waits in. A rank leaves the
    /// job when its last group and request are gone, or else when the interpreter exits.
    ///
    /// It raises if the ranks turn out to differ in their last calls, or if leaving had to give up
    /// on something that this rank had sent.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.release(py)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Closes the group. An exception fails it first, so that the peers learn the cause. On a
    /// group that `connect`, `grow` or `merge` returned, it fails all that were made from that too.
    #[pyo3(signature = (*details))]
    fn __exit__(&self, details: &Bound<'_, PyTuple>) -> PyResult<()> {
        if let Ok(exception) = details.get_item(1)
            && !exception.is_none()
            && !exception.is_instance_of::<PySystemExit>()
        {
            if self.is_world {
                let reason = format!("it raised {}", describe(&exception));
                let _ = self
                    .with_communicator(details.py(), |communicator| communicator.abort(&reason));
            } else {
                self.fail(&exception);
            }
            // The exception on its way out says more than anything that closing could find.
            return self.release(details.py()).or(Ok(()));
        }
        self.release(details.py())
    }

    fn __repr__(&self) -> String {
        format!("<tenon.Group: rank {} of {}>", self.rank, self.members.len())
    }
}
