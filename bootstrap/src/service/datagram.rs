//! The UDP datagrams by which an outsider finds a running job.
//!
//! A store cannot say whether a job still runs, and rank 0 stops serving a TCP store once the job has
//! formed, so that PyTorch can have the port next. So every rank answers queries at its service's
//! port number, and those on the host of such a store also answer at the store's. No TCP connection
//! is made to an address until an answer has proved that the job is there.
//!
//! These layouts must stay the same in every wire version, since they are how a newcomer finds out
//! that its version differs.

use std::io;
use std::net::SocketAddr;

use mio::net::UdpSocket;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use socket2::{Domain, Socket, Type};
use tenon_transport_core::net::ForkSafe;

use crate::WIRE_VERSION;
use crate::auth::{JobKey, Nonce};
use crate::config::{JobSettings, StoreChoice};
use crate::net::encode;

/// Every datagram is padded to this length, and causes at most one other. So one with a forged
/// sender cannot be used to amplify traffic.
const LENGTH: usize = 160;

#[derive(Serialize, Deserialize)]
pub(super) enum Datagram {
    Query(Query),
    Answer(Answer),
    /// No such job runs here. It spares the asker its wait.
    NoJob,
    /// From a rank on another host to the store's port, after a rank that answered there was lost.
    /// It lets a newcomer on the store's host find the job.
    Beacon,
    /// From such a newcomer, in answer to a query: ask at this address.
    Referral(SocketAddr),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Query {
    pub nonce: Nonce,
    /// The [`digests`] of the job that is looked for. With no launch, any will do.
    pub name: Nonce,
    pub launch: Option<Nonce>,
    /// The number that the asker would like to have.
    pub rank: Option<usize>,
    /// Its process, if that may be one of the job's own and be making a second world.
    pub process: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Answer {
    pub version: u8,
    pub run: Nonce,
    /// Where the responder's service listens.
    pub addresses: Vec<SocketAddr>,
    pub standing: Standing,
    proof: [u8; 32],
}

/// How things stand with the number that was asked about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Standing {
    /// No rank has had it, or its rank has left.
    Free,
    /// Its rank has failed.
    Failed,
    /// As far as the responder knows, the rank whose service is at these addresses has it.
    Held(Vec<SocketAddr>),
    /// The responder has it.
    Responder,
    /// A rank has it, and the asker is one of the job's own processes.
    Asker,
}

impl Answer {
    pub(super) fn new(
        key: &JobKey,
        query: &Query,
        run: Nonce,
        addresses: Vec<SocketAddr>,
        standing: Standing,
    ) -> Self {
        let answer = Self { version: WIRE_VERSION, run, addresses, standing, proof: [0; 32] };
        Self { proof: key.prove(&[b"answer", &answer.signed(query)]), ..answer }
    }

    /// The service's key, if this answers `query` and was made with `secret` and our wire version.
    pub(super) fn verify(&self, secret: &[u8], query: &Query) -> Option<JobKey> {
        let key = JobKey::derive(secret, &self.run);
        key.verify(&[b"answer", &self.signed(query)], &self.proof).then_some(key)
    }

    fn signed(&self, query: &Query) -> Vec<u8> {
        encode(&(query, self.version, self.run, &self.addresses, &self.standing))
    }
}

impl Datagram {
    pub(super) fn bytes(&self) -> Vec<u8> {
        let mut bytes = encode(self);
        bytes.resize(LENGTH, 0);
        bytes
    }

    /// The next datagram and its sender. Anything else that has arrived is `InvalidData`.
    pub(super) fn receive(socket: &UdpSocket) -> io::Result<(Self, SocketAddr)> {
        let mut bytes = [0; LENGTH];
        let (length, sender) = socket.recv_from(&mut bytes)?;
        let datagram = postcard::from_bytes(&bytes).ok().filter(|_| length == LENGTH);
        Ok((datagram.ok_or(io::ErrorKind::InvalidData)?, sender))
    }
}

/// What tells a job from others: its `job` name and the port of a store that it served, and then its
/// launch or Slurm job. The port counts since a dead rank's own may pass to a rank of another job.
pub(super) fn digests(settings: &JobSettings) -> (Nonce, Nonce) {
    let digest = |bytes: Vec<u8>| {
        let hash = Sha256::digest(bytes);
        std::array::from_fn(|index| hash[index])
    };
    let launch = (settings.launch().map(|launch| &launch.name), settings.allocation());
    let port = match settings.store() {
        Some(StoreChoice::Hosted(store)) => Some(store.port()),
        _ => None,
    };
    (digest(encode(&(settings.job(), port))), digest(encode(&launch)))
}

/// Sockets at the port of the store, if rank 0 serves that and it is on this host. All ranks here
/// share the port, and the kernel hands a datagram to one of them by its sender's port.
pub(super) fn bind_store_port(settings: &JobSettings) -> Vec<ForkSafe<UdpSocket>> {
    let Some(StoreChoice::Hosted(store)) = settings.store() else { return Vec::new() };
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.set_reuse_port(true)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        Ok(UdpSocket::from_std(socket.into()))
    };
    let addresses = store.to_bind(settings.ip_interface()).unwrap_or_default();
    addresses.into_iter().filter_map(|address| ForkSafe::open(|| bind(address)).ok()).collect()
}

#[cfg(test)]
mod tests {
    use tenon_test_support::golden::{assert_variants, to_hex};

    use super::*;

    fn query() -> Query {
        Query { nonce: [1; 16], name: [2; 16], launch: None, rank: Some(300), process: Some(3) }
    }

    #[test]
    fn datagrams_keep_their_layout_in_every_version() {
        let address = SocketAddr::from(([127, 0, 0, 1], 5000));
        let (standing, addresses) = (Standing::Failed, vec![address]);
        let answer = Answer { version: 200, run: [7; 16], addresses, standing, proof: [8; 32] };
        let [ones, twos, run] = [1, 2, 7].map(|byte| to_hex(&[byte; 16]));
        assert_variants(&[
            (Datagram::Query(query()), &format!("00 {ones} {twos} 00 01ac02 0103")),
            (
                Datagram::Answer(answer),
                &format!("01 c8 {run} 01007f0000018827 01 {}", "08".repeat(32)),
            ),
            (Datagram::NoJob, "02"),
            (Datagram::Beacon, "03"),
            (Datagram::Referral(address), "04 007f0000018827"),
        ]);
        assert_variants(&[
            (Standing::Free, "00"),
            (Standing::Failed, "01"),
            (Standing::Held(vec![address]), "02 01007f0000018827"),
            (Standing::Responder, "03"),
            (Standing::Asker, "04"),
        ]);
    }

    #[test]
    fn a_job_is_known_by_its_stores_port_however_the_host_is_spelt() {
        let name = |store: &str| {
            let config = crate::Config::new().rank(0).size(2).store(store);
            let settings = config.resolve(&crate::config::Environment::of_process());
            digests(&settings.map_err(|it| it.error).unwrap()).0
        };
        assert_eq!(name("tcp://127.0.0.1:5000"), name("tcp://localhost:5000"));
        assert_ne!(name("tcp://127.0.0.1:5000"), name("tcp://127.0.0.1:5001"));
    }

    #[test]
    fn the_longest_answer_fits_and_holds_only_for_its_secret_and_its_query() {
        let both: Vec<SocketAddr> =
            ["255.255.255.255:65535", "[ffff::ffff]:65535"].map(|it| it.parse().unwrap()).into();
        let key = JobKey::derive(b"secret", &[7; 16]);
        let answer = Answer::new(&key, &query(), [7; 16], both.clone(), Standing::Held(both));
        assert!(answer.verify(b"secret", &query()).is_some());
        assert!(answer.verify(b"other", &query()).is_none());
        assert!(answer.verify(b"secret", &Query { nonce: [9; 16], ..query() }).is_none());
        assert!(encode(&Datagram::Answer(answer)).len() <= LENGTH);
    }
}
