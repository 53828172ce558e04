//! The settings of the `ibgda` transport.

use std::fmt;

use tenon_transport_core::parse::{self, Parsed};
use tenon_transport_core::{Key, keys};

keys! {
    /// Who posts the puts of kernels.
    pub static MODE: Key<Mode> = Key::new("ibgda_mode", Mode::Proxy, Mode::parse).same_on_all_ranks();

    /// The queue pairs that each window or GPU channel has to each peer.
    pub static QUEUES: Key<usize> =
        Key::new("ibgda_queues", 1, |text| parse::integer(text, 1..=16)).same_on_all_ranks();
}

/// The value of [`MODE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// A host thread posts the puts, on any card.
    Proxy,
    /// The kernels write the card's queues themselves.
    Direct,
}

impl Mode {
    fn parse(text: &str) -> Parsed<Self> {
        let word = parse::one_of(text, &["proxy", "direct"])?;
        Ok(if word == "direct" { Self::Direct } else { Self::Proxy })
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Proxy => "proxy",
            Self::Direct => "direct",
        })
    }
}
