//! One group's executor on a GPU: enqueues its calls, or makes the engine's tasks for them.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use tenon_collectives::DevicePath;
use tenon_collectives::device::{DeviceCall, DeviceStream, DeviceWork, Executor, Extent};
use tenon_engine::{Call, Communicator, Task, Work};
use tenon_transport_core::Result;

use super::attempts::{Attempts, Marks};
use super::connection::{Established, Purpose, Scope};
use super::faults::MESSAGE_FORMS;
use super::kernels::half;
use super::message::MessageTask;
use super::parameters::Half;
use super::state::{Shared, State};
use super::tasks::{CollectiveTask, Until};
use crate::{Gpu, Stream, invalid};

pub(super) struct GpuExecutor {
    shared: Shared,
    group: Arc<Communicator>,
    /// How many sends have been run or started.
    sends: AtomicU64,
}

fn stream_of(stream: &dyn DeviceStream) -> Result<&Stream> {
    (stream as &dyn Any).downcast_ref().ok_or_else(|| invalid("the stream is not CUDA's"))
}

/// A connection that [`GpuExecutor::connect`] has made.
fn established(state: &mut State, scope: Scope) -> Result<&mut Established> {
    state.connection(scope)?.poll()?.ok_or_else(|| invalid("the group is not connected"))
}

/// Whether calls can be enqueued on the connections for `scopes`.
fn are_ready(state: &mut State, scopes: [Option<Scope>; 2]) -> Result<bool> {
    let mut are_ready = true;
    for scope in scopes.into_iter().flatten() {
        let connection = state.connection(scope)?;
        let turns = &connection.turns[Purpose::Collectives.index()];
        are_ready &= scope != Scope::Everyone || turns.ended == turns.issued;
        are_ready &= connection.poll()?.is_some();
    }
    Ok(are_ready)
}

impl GpuExecutor {
    pub(super) fn new(group: &Communicator, gpu: &Gpu) -> Result<Self> {
        let group = Arc::new(group.share()?);
        Ok(Self { shared: Shared::new(group.clone(), gpu), group, sends: AtomicU64::new(0) })
    }

    /// Waits until calls can be enqueued on the connections for `scopes`, which they can at once if
    /// the call is warm. Fails if one of their kernels has found a fault. `number` is a collective's,
    /// if that is known.
    fn connect(
        &self,
        scopes: [Option<Scope>; 2],
        (call, timeout, number): (Call, Duration, Option<u64>),
        stream: &Stream,
    ) -> Result<MutexGuard<'_, State>> {
        let mut state = self.shared.lock();
        state.timeout = timeout;
        let is_new = scopes.iter().flatten().any(|scope| !state.connections.contains_key(scope));
        if is_new || !are_ready(&mut state, scopes)? {
            drop(state);
            let (what, cause) = match scopes {
                [Some(Scope::Everyone), _] => (
                    "a group's first collective on a GPU, or one behind a request,",
                    "not every rank has made its first collective on a GPU, or one that this rank \
                     has started is not complete",
                ),
                _ => ("the first message with a peer", MESSAGE_FORMS),
            };
            stream.require_eager(what)?;
            let holds = move |state: &mut State| are_ready(state, scopes);
            let task = Box::new(Until { shared: self.shared.clone(), holds, number, cause });
            self.group.run(Work { call, collective: false, task }, timeout).result?;
            state = self.shared.lock();
        }
        for scope in scopes.into_iter().flatten() {
            let channel = &established(&mut state, scope)?.channel;
            channel.require_own_context()?;
            channel.fault().map_or(Ok(()), |_| channel.check())?;
        }
        Ok(state)
    }

    /// Enqueues a send, a receive or both, each of which is a peer and some bytes.
    ///
    /// # Safety
    /// The bytes must stay allocated until the kernel has ended.
    unsafe fn enqueue_message(
        &self,
        halves: [Option<(usize, Extent)>; 2],
        (call, timeout): (Call, Duration),
        (stream, capture): (&Stream, Option<u64>),
    ) -> Result<()> {
        let scopes = halves.map(|half| half.map(|(peer, _)| Scope::Pair(peer)));
        let mut state = self.connect(scopes, (call, timeout, None), stream)?;
        self.group.check()?;
        let present =
            || halves.into_iter().zip([true, false]).filter_map(|(it, sends)| Some((it?, sends)));
        let (mut parameters, mut launcher) = ([None; 2], Scope::Everyone);
        for (((peer, bytes), sends), parameters) in present().zip(&mut parameters) {
            let (scope, rings) = (Scope::Pair(peer), state.message_rings);
            let rank = state.connection(scope)?.rank_of(peer).unwrap_or(0);
            let Established { sequences, channel, .. } = established(&mut state, scope)?;
            let sequence = &mut sequences[Purpose::Enqueued { sends }.index()];
            sequence.follow(stream, capture)?;
            let half = half(call, &rings, (rank, sends), bytes);
            *parameters =
                Some(Half { attempt: sequence.waiting(half.attempt, timeout, capture), ..half });
            // A kernel with a transport's code also serves a channel that needs none.
            if launcher == Scope::Everyone || channel.has_rma() {
                launcher = scope;
            }
        }
        let [Some(first), second] = parameters else { return Ok(()) };
        let kernels = &established(&mut state, launcher)?.kernels;
        // SAFETY: the caller vouches for the bytes, and dropping a connection waits for its kernels.
        unsafe { kernels.launch_halves(stream, stream.multiprocessors(), first, second) }?;
        present().try_for_each(|((peer, _), sends)| {
            let sequences = &mut established(&mut state, Scope::Pair(peer))?.sequences;
            sequences[Purpose::Enqueued { sends }.index()].note(stream, capture)
        })
    }
}

impl Executor for GpuExecutor {
    unsafe fn enqueue(&self, device_call: DeviceCall<'_>) -> Result<()> {
        let DeviceCall { call, stream, input_stream, timeout, work } = device_call;
        let stream = stream_of(stream)?;
        if input_stream.map(stream_of).transpose()?.is_some_and(|it| it.as_raw() != stream.as_raw())
        {
            return Err(invalid("`input` and `output` are on two streams; enqueue a call on one"));
        }
        let (_bound, capture) = (stream.gpu().bind()?, stream.capture_id()?);
        let collective = match work {
            DeviceWork::Collective(collective) => collective,
            DeviceWork::Message { receive: Some((None, _)), .. } => {
                return Err(invalid(
                    "an enqueued receive must name its sender; use `run` or `start`",
                ));
            }
            DeviceWork::Message { tag, send, receive } => {
                let receive = receive.and_then(|(from, room)| Some((from?, room)));
                let call = (Call { root: tag, ..call }, timeout);
                // SAFETY: the caller's promise.
                return unsafe { self.enqueue_message([send, receive], call, (stream, capture)) };
            }
        };
        // An eager call counts before it waits, so that a peer in a call on the host can tell.
        let number =
            capture.map_or_else(|| self.group.count_device_call(call, false), |_| Ok(None))?;
        let mut state =
            self.connect([Some(Scope::Everyone), None], (call, timeout, number), stream)?;
        let job = state.job(&self.group, (call, &collective), stream)?;
        capture.map_or(Ok(None), |_| self.group.count_device_call(call, true))?;
        let Established { kernels, sequences, .. } = established(&mut state, Scope::Everyone)?;
        let sequence = &mut sequences[Purpose::Collectives.index()];
        sequence.follow(stream, capture)?;
        let fill = |attempt| sequence.waiting(attempt, timeout, capture);
        // SAFETY: the caller vouches for the buffers, and dropping a connection waits for its kernels.
        unsafe { kernels.launch(stream, stream.multiprocessors(), &job, fill) }?;
        sequence.note(stream, capture)
    }

    unsafe fn task(&self, device_call: DeviceCall<'_>) -> Result<Box<dyn Task>> {
        let DeviceCall { call, stream, input_stream, timeout, work } = device_call;
        let (stream, input_stream) = (stream_of(stream)?, input_stream.map(stream_of).transpose()?);
        let streams = || [stream].into_iter().chain(input_stream);
        for stream in streams() {
            stream.refuse_capture("a call that is run or started", "use `enqueue`")?;
        }
        let (marks, shared) = (Marks::new(streams())?, self.shared.clone());
        let mut state = self.shared.lock();
        state.timeout = timeout;
        match work {
            DeviceWork::Collective(collective) => {
                let number = self.group.count_device_call(call, false)?;
                let job = state.job(&self.group, (call, &collective), stream)?;
                let place @ (scope, purpose) = (Scope::Everyone, Purpose::Collectives);
                let connection = state.connection(scope)?;
                let turn = connection.turns[purpose.index()].issue();
                if let Some(established) = &connection.established {
                    streams().try_for_each(|stream| established.announce(stream, turn + 1))?;
                }
                let attempts =
                    Attempts::new(place, turn, job, (stream.gpu(), stream.multiprocessors()))?;
                Ok(Box::new(CollectiveTask { attempts: Some(attempts), number, marks, shared }))
            }
            DeviceWork::Message { tag, send, receive } => {
                let call = (Call { root: tag, ..call }, self.sends.fetch_add(1, Relaxed));
                let gpu = (stream.gpu().clone(), stream.multiprocessors());
                Ok(Box::new(MessageTask::new(call, send, receive, (gpu, marks), shared)))
            }
        }
    }

    fn is_busy(&self) -> bool {
        self.group.has_accelerator_tasks()
    }

    fn collect_faults(&self) {
        let state = self.shared.lock();
        let connections = state.connections.values().filter_map(|it| it.established.as_ref());
        for Established { channel, .. } in connections.filter(|it| it.channel.fault().is_some()) {
            // This passes the fault on to the group, where the caller looks next.
            let _ = channel.check();
        }
    }

    fn path(&self, peer: usize) -> Option<DevicePath> {
        let state = self.shared.lock();
        [Scope::Everyone, Scope::Pair(peer)].iter().find_map(|scope| {
            let connection = state.connections.get(scope)?;
            connection.established.as_ref()?.channel.path(connection.rank_of(peer)?)
        })
    }
}

impl Drop for GpuExecutor {
    fn drop(&mut self) {
        if self.group.is_inherited() {
            // Its threads and its memory are the parent process's.
            return std::mem::forget(self.shared.clone());
        }
        if std::thread::panicking() {
            // This aborts the job, so that no kernel goes on waiting for a peer.
            drop(self.group.share());
        }
        self.group.finish_accelerator_tasks();
        self.shared.lock().close(&self.group);
    }
}
