//! The challenge and response that opens every rendezvous, control and service connection.
//!
//! ```text
//! client                        server
//!   Hello(who, nonce)      ->
//!                          <-   Challenge(nonce, proof)
//!   Response(proof)        ->
//!                          <-   Welcome
//! ```
//!
//! The client is the side that dialled. Each proof covers its role, the connection's purpose, and
//! both ranks, addresses and nonces. The server answers any `Hello`, so a client that has reached
//! the wrong process finds out. `Welcome` is needed because a server may close the connection of a
//! slow client: only after it does the end of the stream mean that the peer is gone.

use std::io;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{JobKey, Nonce, nonce};
use crate::net::{Connection, Frame};

/// The most bytes that a peer may send in one message before it has authenticated.
const MAX_MESSAGE: usize = 256;

/// The labels of the two roles. They go into the proofs, and so are part of the wire format.
const CLIENT: &[u8] = b"caller";
const SERVER: &[u8] = b"callee";

/// What a connection is for. A proof for one purpose is not valid for another.
#[derive(Clone, Copy, Serialize)]
pub(crate) enum Purpose {
    Rendezvous,
    Control,
    Service,
}

/// A rank, and the addresses that it advertises.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub rank: usize,
    pub addresses: Vec<SocketAddr>,
}

/// This end of a handshake.
#[derive(Clone)]
pub(crate) struct Identity {
    pub key: JobKey,
    pub purpose: Purpose,
    pub endpoint: Endpoint,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Message {
    Hello { client: Endpoint, nonce: Nonce },
    Challenge { nonce: Nonce, proof: [u8; 32] },
    Response { proof: [u8; 32] },
    Welcome,
}

/// The state machine of one side of a handshake.
pub(crate) struct Handshake(Expecting);

enum Expecting {
    Hello,
    Challenge { server: Endpoint, nonce: Nonce },
    Response { client: Endpoint, transcript: Frame },
    Welcome { server: Endpoint },
}

impl Handshake {
    /// Starts the client's side, by sending `Hello` on a connection that was just dialled to
    /// `server`.
    pub(crate) fn client(me: &Identity, server: Endpoint, on: &mut Connection) -> io::Result<Self> {
        let (handshake, hello) = Self::hello(me, server)?;
        on.send(Frame::of(&hello));
        Ok(handshake)
    }

    /// Starts the server's side, for a connection that was just accepted.
    pub(super) fn server() -> Self {
        Self(Expecting::Hello)
    }

    /// Reads and answers what has arrived. Returns the peer once each side has authenticated the
    /// other, and fails with `InvalidData` if the peer is not who it should be.
    pub(crate) fn advance(
        &mut self,
        me: &Identity,
        connection: &mut Connection,
    ) -> io::Result<Option<Endpoint>> {
        while let Some(message) = connection.receive(MAX_MESSAGE)? {
            let (reply, peer) = self.step(me, message)?;
            if let Some(reply) = reply {
                connection.send(Frame::of(&reply));
            }
            if peer.is_some() {
                return Ok(peer);
            }
        }
        Ok(None)
    }

    fn hello(me: &Identity, server: Endpoint) -> io::Result<(Self, Message)> {
        let nonce = nonce().map_err(io::Error::other)?;
        let hello = Message::Hello { client: me.endpoint.clone(), nonce };
        Ok((Self(Expecting::Challenge { server, nonce }), hello))
    }

    /// Handles one message. Returns the reply, if any, and the peer if the handshake is complete.
    fn step(
        &mut self,
        me: &Identity,
        message: Message,
    ) -> io::Result<(Option<Message>, Option<Endpoint>)> {
        // Each proof covers a label for its role, so that neither side can replay the other's.
        let prove = |role: &[u8], transcript: &Frame| me.key.prove(&[role, transcript.bytes()]);
        let verify = |role: &[u8], transcript: &Frame, proof: [u8; 32]| {
            me.key
                .verify(&[role, transcript.bytes()], &proof)
                .then_some(())
                .ok_or_else(unauthenticated)
        };
        match (&self.0, message) {
            (Expecting::Hello, Message::Hello { client, nonce: theirs }) => {
                let nonce = nonce().map_err(io::Error::other)?;
                let transcript = Frame::of(&(me.purpose, &client, &me.endpoint, theirs, nonce));
                let proof = prove(SERVER, &transcript);
                self.0 = Expecting::Response { client, transcript };
                Ok((Some(Message::Challenge { nonce, proof }), None))
            }
            (Expecting::Challenge { server, nonce: ours }, Message::Challenge { nonce, proof }) => {
                let transcript = Frame::of(&(me.purpose, &me.endpoint, server, ours, nonce));
                verify(SERVER, &transcript, proof)?;
                self.0 = Expecting::Welcome { server: server.clone() };
                Ok((Some(Message::Response { proof: prove(CLIENT, &transcript) }), None))
            }
            (Expecting::Response { client, transcript }, Message::Response { proof }) => {
                verify(CLIENT, transcript, proof)?;
                Ok((Some(Message::Welcome), Some(client.clone())))
            }
            (Expecting::Welcome { server }, Message::Welcome) => Ok((None, Some(server.clone()))),
            _ => Err(unauthenticated()),
        }
    }
}

fn unauthenticated() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the peer did not prove that it belongs to this job")
}

#[cfg(test)]
mod tests {
    use tenon_test_support::golden::assert_variants;

    use super::*;

    #[test]
    fn handshake_messages_keep_their_bytes() {
        let (client, nonce, proof) = (identity(3).endpoint, [7; 16], [8; 32]);
        let (sevens, eights) = ("07".repeat(16), "08".repeat(32));
        assert_variants(&[
            (Message::Hello { client, nonce }, &format!("00 03 01007f000001eb07 {sevens}")),
            (Message::Challenge { nonce, proof }, &format!("01 {sevens} {eights}")),
            (Message::Response { proof }, &format!("02 {eights}")),
            (Message::Welcome, "03"),
        ]);
    }

    fn identity(rank: usize) -> Identity {
        let endpoint =
            Endpoint { rank, addresses: vec![([127, 0, 0, 1], 1000 + rank as u16).into()] };
        Identity { key: JobKey::derive(b"secret", &[0; 16]), purpose: Purpose::Control, endpoint }
    }

    /// Runs a whole handshake in which `client` expects to reach `expected`, and returns what it
    /// sent.
    fn shake(
        client: &Identity,
        expected: &Endpoint,
        server: &Identity,
    ) -> io::Result<[Message; 2]> {
        let (mut client_side, hello) = Handshake::hello(client, expected.clone())?;
        let mut server_side = Handshake::server();
        let challenge = server_side.step(server, hello.clone())?.0.unwrap();
        let response = client_side.step(client, challenge)?.0.unwrap();
        let (welcome, peer) = server_side.step(server, response.clone())?;
        assert_eq!(peer.as_ref(), Some(&client.endpoint));
        assert_eq!(client_side.step(client, welcome.unwrap())?.1.as_ref(), Some(expected));
        Ok([hello, response])
    }

    #[test]
    fn only_the_expected_rank_at_its_address_with_this_key_and_purpose_passes() {
        let (client, server) = (identity(0), identity(1));
        assert!(shake(&client, &server.endpoint, &server).is_ok());
        for other in [
            Identity { key: JobKey::derive(b"other", &[0; 16]), ..identity(1) },
            Identity { purpose: Purpose::Rendezvous, ..identity(1) },
            Identity { endpoint: Endpoint { rank: 2, ..identity(1).endpoint }, ..identity(1) },
            Identity { endpoint: Endpoint { rank: 1, ..identity(2).endpoint }, ..identity(1) },
        ] {
            assert!(shake(&client, &server.endpoint, &other).is_err());
        }
    }

    #[test]
    fn a_recorded_handshake_does_not_pass_twice() {
        let server = identity(1);
        let [hello, response] = shake(&identity(0), &server.endpoint, &server).unwrap();
        let mut server_side = Handshake::server();
        server_side.step(&server, hello).unwrap();
        assert!(server_side.step(&server, response).is_err());
    }
}
