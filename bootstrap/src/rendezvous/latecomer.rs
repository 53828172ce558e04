//! Tells a *latecomer*, a process that starts after its job has formed, that the running job
//! already has a rank of its number. It would otherwise wait for its whole timeout.
//!
//! Only jobs that no launcher names need this. The store cannot say whether a job still runs, and
//! rank 0 stops serving a TCP store once the job has formed, so that PyTorch can have the port
//! next. Instead, rank 0 answers UDP datagrams at the same port number for as long as its world
//! lasts; with any other store, at the address in its record.
//!
//! The answer only says where the rank of that number listens. The latecomer then asks that rank to
//! authenticate, since the rank may have ended, and the latecomer be its replacement. Nothing here
//! affects the running job's protocol, and any failure is taken to mean that the number is free.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use mio::{Events, Interest, Poll, Token};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tenon_transport_core::Result;
use tenon_transport_core::net::ForkSafe;

use super::keys::encode;
use super::{GRACE, messages};
use crate::auth::{self, Endpoint, Handshake, Identity, JobKey, Nonce, Purpose};
use crate::config::{JobSettings, StoreChoice};
use crate::members::Members;
use crate::net::{Connection, PollThread};
use crate::{clock, net};

/// Every query is padded to this length and no answer is longer, so that a query with a forged
/// sender cannot be used to amplify traffic.
const DATAGRAM: usize = 128;
/// A host where nothing listens usually says so at once. This is the wait behind a firewall.
const ANSWER_WAIT: Duration = Duration::from_millis(200);

const QUERY: Token = Token(0);
const STOP: Token = Token(1);

#[derive(Serialize, Deserialize)]
pub(super) struct Query {
    pub rank: usize,
    pub process: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Answer {
    pub run: Nonce,
    /// Where the rank that was asked about listens.
    pub addresses: Vec<SocketAddr>,
    pub proof: [u8; 32],
}

/// A random number that stands for this process. Process ids repeat between containers.
pub(super) fn this_process() -> u64 {
    static NUMBER: AtomicU64 = AtomicU64::new(0);
    let drawn = auth::nonce().map_or(1, |nonce| u128::from_le_bytes(nonce) as u64 | 1);
    let first = NUMBER.compare_exchange(0, drawn, Ordering::Relaxed, Ordering::Relaxed);
    // A forked child inherits the number, and must not pass for its parent or a sibling.
    first.err().unwrap_or(drawn) ^ u64::from(std::process::id())
}

/// Fails if another process has this rank's number in a job that used this store and still runs.
/// `recorded` gives rank 0's addresses from the record in the store.
pub(super) fn check(
    settings: &JobSettings,
    recorded: impl FnOnce() -> Vec<SocketAddr>,
) -> Result<()> {
    let Some(store) = settings.store().filter(|_| settings.launch().is_none()) else {
        return Ok(());
    };
    let addresses = match store {
        StoreChoice::Hosted(address) => address.resolve().unwrap_or_default(),
        _ => recorded(),
    };
    match addresses.into_iter().find_map(|address| ask(settings, address).ok()) {
        Some(holder) => Err(messages::rank_in_use(settings.rank(), holder, store)),
        None => Ok(()),
    }
}

/// Asks the rank 0 at `address`, and returns the address of the live process that has this rank's
/// number.
fn ask(settings: &JobSettings, address: SocketAddr) -> io::Result<SocketAddr> {
    let socket = net::udp_socket_to(address)?;
    socket.set_read_timeout(Some(ANSWER_WAIT.min(settings.timeout())))?;
    let rank = settings.rank();
    let mut datagram = encode(&Query { rank, process: this_process() });
    datagram.resize(DATAGRAM, 0);
    socket.send(&datagram)?;
    let length = socket.recv(&mut datagram)?;
    let Answer { run, addresses, proof } =
        postcard::from_bytes(&datagram[..length]).map_err(io::Error::other)?;
    let (key, holder) = (JobKey::derive(settings.secret(), &run), Endpoint { rank, addresses });
    if !key.verify(&[b"holder", &encode(&(settings.job(), &holder))], &proof) {
        return Err(io::ErrorKind::InvalidData.into());
    }

    let address = settings.ip_interface().pick(&holder.addresses).map_err(io::Error::other)?;
    let me =
        Identity { key, purpose: Purpose::Control, endpoint: Endpoint { rank, addresses: vec![] } };
    let mut poll = Poll::new()?;
    let mut connection = Connection::dial(address, poll.registry())?;
    let mut handshake = Handshake::client(&me, holder, &mut connection)?;
    let deadline = clock::now() + GRACE.min(settings.timeout());
    connection.block_on(&mut poll, deadline, |connection| handshake.probe(&me, connection))?;
    Ok(address)
}

/// What rank 0 knows of its job.
pub(super) struct RunningJob {
    pub job: Option<String>,
    pub run: Nonce,
    pub key: JobKey,
    pub members: Members,
    /// [`this_process`] of every rank. Those may connect again, under any number.
    pub processes: Vec<u64>,
}

impl RunningJob {
    fn answer(&self, datagram: &[u8]) -> Option<Vec<u8>> {
        let Query { rank, process } = postcard::from_bytes(datagram).ok()?;
        if rank >= self.members.len() || self.processes.contains(&process) {
            // An empty answer spares the caller its wait.
            return Some(Vec::new());
        }
        let holder = self.members.endpoint(rank);
        let proof = self.key.prove(&[b"holder", &encode(&(&self.job, &holder))]);
        let answer = encode(&Answer { run: self.run, addresses: holder.addresses, proof });
        (answer.len() <= datagram.len()).then_some(answer)
    }

    fn serve(&self, mut poll: Poll, sockets: &[ForkSafe<mio::net::UdpSocket>]) -> io::Result<()> {
        /// The most datagrams that are read from each socket between two checks for `STOP`.
        const BATCH: usize = 64;
        let (mut events, mut datagram) = (Events::with_capacity(4), [0; DATAGRAM]);
        let mut resume_at = None;
        loop {
            net::wait(&mut poll, &mut events, resume_at.take())?;
            if events.iter().any(|event| event.token() == STOP) {
                return Ok(());
            }
            for socket in sockets.iter().cycle().take(BATCH * sockets.len()) {
                let Ok((length, sender)) = socket.recv_from(&mut datagram) else { continue };
                if let Some(answer) =
                    self.answer(&datagram[..length]).filter(|_| length == DATAGRAM)
                {
                    let _ = socket.send_to(&answer, sender);
                }
                resume_at = Some(clock::now());
            }
        }
    }
}

/// Answers latecomers until it is dropped.
pub(super) struct Responder {
    _thread: PollThread,
}

impl Responder {
    /// Answers at those of `addresses` that can be bound.
    pub(super) fn start(addresses: &[SocketAddr], job: RunningJob) -> io::Result<Self> {
        let poll = Poll::new()?;
        let mut sockets: Vec<_> =
            addresses.iter().filter_map(|&address| ForkSafe::open(|| bind(address)).ok()).collect();
        if sockets.is_empty() {
            return Err(io::Error::other(format!("no UDP port is free at {addresses:?}")));
        }
        for socket in &mut sockets {
            poll.registry().register(&mut **socket, QUERY, Interest::READABLE)?;
        }
        let serve = move |poll| drop(job.serve(poll, &sockets));
        Ok(Self { _thread: PollThread::spawn("tenon-latecomer", poll, STOP, Box::new(serve))? })
    }
}

fn bind(address: SocketAddr) -> io::Result<mio::net::UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    // An earlier world of this process may still answer there. The later socket gets the queries.
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok(mio::net::UdpSocket::from_std(socket.into()))
}
