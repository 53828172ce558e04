//! The two modes of an exchange.

use std::fmt;
use std::str::FromStr;

use tenon_transport_core::{Error, Result};

use crate::error::invalid;

/// How tokens travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// For training and prefill. Ranks exchange counts, and then stream through small rings. A
    /// token crosses to another node once, and is forwarded there.
    Throughput,
    /// For decoding. Every rank has room for all the tokens of every other, so a call is one
    /// message each way.
    LowLatency,
}

impl Mode {
    pub(crate) const ALL: [Self; 2] = [Self::Throughput, Self::LowLatency];

    /// The usual choice for calls of up to `tokens` a rank.
    pub fn for_tokens(tokens: usize) -> Self {
        if tokens <= 256 { Self::LowLatency } else { Self::Throughput }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Throughput => "throughput",
            Self::LowLatency => "low-latency",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(typed: &str) -> Result<Self> {
        let name = typed.to_lowercase().replace('_', "-");
        let found = Self::ALL.into_iter().find(|mode| mode.to_string() == name);
        found.ok_or_else(|| {
            invalid(format!("unknown mode {typed:?}; use throughput or low-latency"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Mode;

    #[test]
    fn modes_keep_their_codes() {
        let codes =
            [Mode::Throughput, Mode::LowLatency].map(|mode| format!("{}={mode}", mode as u8));
        let advice = "what crosses the wire has changed: raise WIRE_VERSION, then renew this test";
        assert_eq!(codes.join(" "), "0=throughput 1=low-latency", "{advice}");
    }
}
