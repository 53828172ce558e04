//! The challenge and response that opens every rendezvous and control connection.
//!
//! ```text
//! caller                        callee
//!   Hello(who, nonce)      ->
//!                          <-   Challenge(nonce, proof)
//!   Response(proof)        ->
//!                          <-   Welcome
//! ```
//!
//! Each proof covers its role, the purpose, and both ranks, addresses and nonces. The callee
//! challenges anyone, so a caller that has reached the wrong process finds out. The welcome is
//! there because a callee may hang up on a slow caller: only after it does an end of stream mean
//! that the peer is gone.

use std::io;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{JobKey, Nonce, nonce};
use crate::net::{Connection, Frame};

/// The most that a peer may send in one message before it has proved itself.
const MAX_GREETING: usize = 256;

#[derive(Clone, Copy, Serialize)]
pub(crate) enum Purpose {
    Rendezvous,
    Control,
}

/// A rank, and the addresses that it advertises.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Party {
    pub rank: usize,
    pub addresses: Vec<SocketAddr>,
}

/// This end of a handshake.
#[derive(Clone)]
pub(crate) struct Identity {
    pub key: JobKey,
    pub purpose: Purpose,
    pub party: Party,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Greeting {
    Hello { caller: Party, nonce: Nonce },
    Challenge { nonce: Nonce, proof: [u8; 32] },
    Response { proof: [u8; 32] },
    Welcome,
}

/// A handshake under way, by what it expects next.
pub(crate) struct Handshake(Expecting);

enum Expecting {
    Hello,
    Challenge { callee: Party, nonce: Nonce },
    Response { caller: Party, transcript: Frame },
    Welcome { callee: Party },
}

impl Handshake {
    /// Greets `callee` on a connection that was just dialled.
    pub(crate) fn call(me: &Identity, callee: Party, on: &mut Connection) -> io::Result<Self> {
        let (handshake, hello) = Self::hello(me, callee)?;
        on.send(Frame::of(&hello));
        Ok(handshake)
    }

    pub(super) fn answer() -> Self {
        Self(Expecting::Hello)
    }

    /// Returns the peer once each end has accepted the other. `InvalidData` means that the peer is
    /// not who it should be.
    pub(crate) fn advance(
        &mut self,
        me: &Identity,
        connection: &mut Connection,
    ) -> io::Result<Option<Party>> {
        while let Some(greeting) = connection.receive(MAX_GREETING)? {
            let (reply, peer) = self.step(me, greeting)?;
            if let Some(reply) = reply {
                connection.send(Frame::of(&reply));
            }
            if peer.is_some() {
                return Ok(peer);
            }
        }
        Ok(None)
    }

    /// Returns once the callee has proved itself, and proves nothing in return. The callee sees
    /// only a stray connection.
    pub(crate) fn probe(
        &mut self,
        me: &Identity,
        connection: &mut Connection,
    ) -> io::Result<Option<()>> {
        let challenge = connection.receive(MAX_GREETING)?;
        challenge.map(|challenge| self.step(me, challenge).map(drop)).transpose()
    }

    fn hello(me: &Identity, callee: Party) -> io::Result<(Self, Greeting)> {
        let nonce = nonce().map_err(io::Error::other)?;
        let hello = Greeting::Hello { caller: me.party.clone(), nonce };
        Ok((Self(Expecting::Challenge { callee, nonce }), hello))
    }

    /// What to reply, and the peer if that was the last step.
    fn step(
        &mut self,
        me: &Identity,
        greeting: Greeting,
    ) -> io::Result<(Option<Greeting>, Option<Party>)> {
        let prove = |role: &[u8], transcript: &Frame| me.key.prove(&[role, transcript.bytes()]);
        let verify = |role: &[u8], transcript: &Frame, proof: [u8; 32]| {
            me.key.verify(&[role, transcript.bytes()], &proof).then_some(()).ok_or_else(stranger)
        };
        match (&self.0, greeting) {
            (Expecting::Hello, Greeting::Hello { caller, nonce: theirs }) => {
                let nonce = nonce().map_err(io::Error::other)?;
                let transcript = Frame::of(&(me.purpose, &caller, &me.party, theirs, nonce));
                let proof = prove(b"callee", &transcript);
                self.0 = Expecting::Response { caller, transcript };
                Ok((Some(Greeting::Challenge { nonce, proof }), None))
            }
            (
                Expecting::Challenge { callee, nonce: ours },
                Greeting::Challenge { nonce, proof },
            ) => {
                let transcript = Frame::of(&(me.purpose, &me.party, callee, ours, nonce));
                verify(b"callee", &transcript, proof)?;
                self.0 = Expecting::Welcome { callee: callee.clone() };
                Ok((Some(Greeting::Response { proof: prove(b"caller", &transcript) }), None))
            }
            (Expecting::Response { caller, transcript }, Greeting::Response { proof }) => {
                verify(b"caller", transcript, proof)?;
                Ok((Some(Greeting::Welcome), Some(caller.clone())))
            }
            (Expecting::Welcome { callee }, Greeting::Welcome) => Ok((None, Some(callee.clone()))),
            _ => Err(stranger()),
        }
    }
}

fn stranger() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer did not prove that it is of this job")
}

#[cfg(test)]
mod tests {
    use tenon_test_support::golden::assert_variants;

    use super::*;

    #[test]
    fn greetings_keep_their_bytes() {
        let (caller, nonce, proof) = (identity(3).party, [7; 16], [8; 32]);
        let (sevens, eights) = ("07".repeat(16), "08".repeat(32));
        assert_variants(&[
            (Greeting::Hello { caller, nonce }, &format!("00 03 01007f000001eb07 {sevens}")),
            (Greeting::Challenge { nonce, proof }, &format!("01 {sevens} {eights}")),
            (Greeting::Response { proof }, &format!("02 {eights}")),
            (Greeting::Welcome, "03"),
        ]);
    }

    fn identity(rank: usize) -> Identity {
        let party = Party { rank, addresses: vec![([127, 0, 0, 1], 1000 + rank as u16).into()] };
        Identity { key: JobKey::derive(b"secret", &[0; 16]), purpose: Purpose::Control, party }
    }

    /// Everything that `caller` sent, if `callee` passed for `expected`.
    fn shake(caller: &Identity, expected: &Party, callee: &Identity) -> io::Result<[Greeting; 2]> {
        let (mut calling, hello) = Handshake::hello(caller, expected.clone())?;
        let mut answering = Handshake::answer();
        let challenge = answering.step(callee, hello.clone())?.0.unwrap();
        let response = calling.step(caller, challenge)?.0.unwrap();
        let (welcome, peer) = answering.step(callee, response.clone())?;
        assert_eq!(peer.as_ref(), Some(&caller.party));
        assert_eq!(calling.step(caller, welcome.unwrap())?.1.as_ref(), Some(expected));
        Ok([hello, response])
    }

    #[test]
    fn only_the_expected_rank_at_its_address_with_this_key_and_purpose_passes() {
        let (caller, callee) = (identity(0), identity(1));
        assert!(shake(&caller, &callee.party, &callee).is_ok());
        for other in [
            Identity { key: JobKey::derive(b"other", &[0; 16]), ..identity(1) },
            Identity { purpose: Purpose::Rendezvous, ..identity(1) },
            Identity { party: Party { rank: 2, ..identity(1).party }, ..identity(1) },
            Identity { party: Party { rank: 1, ..identity(2).party }, ..identity(1) },
        ] {
            assert!(shake(&caller, &callee.party, &other).is_err());
        }
    }

    #[test]
    fn a_recorded_handshake_does_not_pass_twice() {
        let callee = identity(1);
        let [hello, response] = shake(&identity(0), &callee.party, &callee).unwrap();
        let mut answering = Handshake::answer();
        answering.step(&callee, hello).unwrap();
        assert!(answering.step(&callee, response).is_err());
    }
}
