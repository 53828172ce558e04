//! Proof that a peer belongs to this job and speaks this wire version.
//!
//! Nothing is encrypted. Without a secret, the key only keeps jobs from mistaking each other.

mod handshake;
mod lobby;

use std::fmt;

pub(crate) use handshake::{Handshake, Identity, Party, Purpose};
use hmac::{Hmac, Mac};
pub(crate) use lobby::{Listeners, Lobby};
use sha2::Sha256;

use crate::{Error, ErrorKind, Result, WIRE_VERSION};

pub(crate) type Nonce = [u8; 16];

/// Sixteen bytes that nobody can guess.
pub fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce).map_err(|error| {
        Error::new(ErrorKind::Transport, format!("the system gave no random bytes: {error}"))
    })?;
    Ok(nonce)
}

/// The key of one run of one job.
#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    /// `job` is fresh for every run, so no proof outlives the run that made it.
    pub(crate) fn derive(secret: &[u8], job: &Nonce) -> Self {
        Self::from_bytes(&Self::from_bytes(secret).prove(&[b"job key", job]))
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        Self(Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length"))
    }

    /// By convention the first part says what the proof is for.
    pub(crate) fn prove(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.digest(parts).finalize().into_bytes().into()
    }

    /// Takes the same time wherever `proof` is wrong.
    pub(crate) fn verify(&self, parts: &[&[u8]], proof: &[u8]) -> bool {
        self.digest(parts).verify_slice(proof).is_ok()
    }

    fn digest(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        parts.iter().fold(self.0.clone().chain_update([WIRE_VERSION]), |mac, part| {
            mac.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
        })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_secret_its_run_and_its_parts() {
        let key = Key::derive(b"secret", &[1; 16]);
        let proof = key.prove(&[b"ab", b"c"]);
        assert!(key.verify(&[b"ab", b"c"], &proof));
        assert!(!key.verify(&[b"a", b"bc"], &proof));
        assert!(!key.verify(&[b"ab", b"c"], &proof[..31]));
        assert!(!Key::derive(b"other", &[1; 16]).verify(&[b"ab", b"c"], &proof));
        assert!(!Key::derive(b"secret", &[2; 16]).verify(&[b"ab", b"c"], &proof));
    }
}
