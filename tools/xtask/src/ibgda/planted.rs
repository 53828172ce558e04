//! Bugs that are planted in copies of the device code, to show that the models would catch them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Card, Suite};
use crate::cuda::sources::{self, Source};
use crate::process;

/// A test that goes three times round each ring, with puts of whole packets.
const FULL_RING: &str = "puts_wait_for_room_in_a_full_ring";
/// A test in which the card lets writes overtake the one before them.
const LATE_WRITES: &str = "kernels_keep_their_order_among_late_writes_in_direct_mode";
const WRONG_WORDS: &str = "words that were right at their signal";

struct Bug {
    name: &'static str,
    card: Card,
    file: &'static str,
    /// Text that the file has exactly once, and what takes its place.
    change: [&'static str; 2],
    test: &'static str,
    /// What the model or the test must say, so that no other failure counts.
    symptom: &'static str,
}

const BUGS: &[Bug] = &[
    Bug {
        name: "wrong-key",
        card: Card::Mlx5,
        file: "mlx5.cuh",
        change: ["big_endian(r.target_key)", "big_endian(r.source_key)"],
        test: FULL_RING,
        symptom: "no region has ever had the remote key",
    },
    Bug {
        name: "overrun-ring",
        card: Card::Mlx5,
        file: "queue.cuh",
        change: ["count > queue.max_in_flight &&", "count > queue.max_in_flight && false &&"],
        test: FULL_RING,
        symptom: "is overrun",
    },
    Bug {
        name: "wrong-packet-numbers",
        card: Card::BnxtRe,
        file: "queue.cuh",
        change: ["(bytes - 1) / queue.packet_bytes", "bytes / queue.packet_bytes"],
        test: FULL_RING,
        symptom: "the packet numbers",
    },
    Bug {
        name: "wrong-phase",
        card: Card::BnxtRe,
        file: "bnxt_re.cuh",
        change: ["bool(last & 1) == is_odd_lap", "bool(last & 1) != is_odd_lap"],
        test: FULL_RING,
        symptom: "is released up to",
    },
    Bug {
        name: "wrong-colour",
        card: Card::Ionic,
        file: "ionic.cuh",
        change: ["? 0 : COLOUR", "? COLOUR : COLOUR"],
        test: FULL_RING,
        symptom: "has the wrong colour",
    },
    // These two count on a queue pair to keep plain writes in order.
    Bug {
        name: "signal-passes-put",
        card: Card::Mlx5,
        file: "queue.cuh",
        change: ["!direct::await_all(state, to", "false && !direct::await_all(state, to"],
        test: LATE_WRITES,
        symptom: WRONG_WORDS,
    },
    Bug {
        name: "put-passes-put",
        card: Card::Ionic,
        file: "queue.cuh",
        change: ["!direct::await_overlapping(", "false && !direct::await_overlapping("],
        test: LATE_WRITES,
        symptom: WRONG_WORDS,
    },
];

/// Plants the bugs of `cards` whose names contain `filter`, one at a time, and returns how many.
pub(super) fn check(suite: &mut Suite, tests: &Path, cards: &[Card], filter: &str) -> usize {
    let is_wanted = |bug: &&Bug| cards.contains(&bug.card) && bug.name.contains(filter);
    println!("\n-- planted bugs");
    for bug in BUGS.iter().filter(is_wanted) {
        match bug.is_caught(suite, tests) {
            Ok(symptom) => println!("{}: {symptom}", bug.name),
            Err(error) => suite.failed.push(format!("{} was not caught: {error:#}", bug.name)),
        }
    }
    BUGS.iter().filter(is_wanted).count()
}

impl Bug {
    /// Returns the line that has the symptom.
    fn is_caught(&self, suite: &Suite, tests: &Path) -> Result<String> {
        let kernels = suite.models.gpu.variant(self.name, &self.plant()?, "channel.cu", None)?;
        let mut test = suite.on_card(self.card, 1, tests)?;
        test.args(["--ignored", "--exact", self.test]).env("STAND_IN_KERNELS", kernels);
        // `on_card` sets the limit that counts.
        let ran = process::capture(&mut test, Duration::from_secs(u64::from(suite.seconds) + 60))?;
        let said = ran.check().err().context("its test passed")?.to_string();
        let line = said.lines().find(|line| line.contains(self.symptom)).map(String::from);
        line.with_context(|| format!("the failure lacks {:?}:\n{said}", self.symptom))
    }

    /// The sources with the bug planted. The headers of the proxy and of other cards are left out,
    /// to save building them.
    fn plant(&self) -> Result<Vec<Source>> {
        let mut sources = sources::all()?;
        let others = Card::ALL.into_iter().filter(|&card| card != self.card);
        let others: Vec<_> = others.map(|card| format!("{card}.cuh")).collect();
        sources.retain(|source| source.name != "proxy.cuh" && !others.contains(&source.name));
        sources::change(sources, self.file, self.change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bug_applies_to_the_device_code_as_it_is() {
        for bug in BUGS {
            bug.plant().unwrap();
        }
    }
}
