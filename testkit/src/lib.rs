//! The conformance suite that every transport passes, and a way to run ranks as threads.
//!
//! Enable the feature `testkit`, and put [`conformance!`] in a test file.
//! Like any test, these functions report a failure by panicking.

#[doc(hidden)]
pub mod checks;
mod simulated;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use tenon_bootstrap::Config;
use tenon_bootstrap::store::MemoryStore;
use tenon_transport_core::Registry;

pub use self::simulated::{Injected, Network, SimulatedDevice};

/// The transport under test, and the config to test it with.
#[derive(Clone, Debug)]
pub struct Subject {
    registry: Registry,
    config: Config,
    reports_close: bool,
}

impl Subject {
    /// `config` names a transport of `registry`, and any other settings that it needs.
    ///
    /// # Panics
    /// If `config` does not parse.
    pub fn new(registry: Registry, config: &str) -> Self {
        Self {
            registry,
            config: config.parse().expect("the config under test"),
            reports_close: true,
        }
    }

    /// Declares that the transport does not report a closed connection. On RDMA, for one, a dropped
    /// pair may lose what it had sent, and the other side notices only if it goes on sending.
    #[must_use]
    pub fn closing_silently(self) -> Self {
        Self { reports_close: false, ..self }
    }
}

/// Runs `size` ranks as threads that share an in-memory store, and returns their results in rank
/// order. Each is given its rank and its config, with a timeout short enough for a test.
pub fn threads<R: Send>(
    size: usize,
    config: &Config,
    rank: impl Fn(usize, Config) -> R + Sync,
) -> Vec<R> {
    let store = Arc::new(MemoryStore::new());
    let config = config.clone().size(size).with_store(store).timeout(Duration::from_secs(60));
    thread::scope(|scope| {
        let (rank, config) = (&rank, &config);
        let ranks: Vec<_> =
            (0..size).map(|me| scope.spawn(move || rank(me, config.clone().rank(me)))).collect();
        let join = |rank: thread::ScopedJoinHandle<'_, R>| {
            rank.join().unwrap_or_else(|p| std::panic::resume_unwind(p))
        };
        ranks.into_iter().map(join).collect()
    })
}

/// Pseudo-random bytes that depend on `seed` and on their position, so that a test notices a
/// misplaced byte.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let word = |index: usize| tenon_engine::mix(seed as u64, index as u64).to_le_bytes();
    (0..).flat_map(word).take(len).collect()
}

/// Defines the tests of the conformance suite, for the [`Subject`] that an expression makes.
///
/// The tests of messages run three times: as configured, with thresholds of a few bytes, and with
/// eager sends off, so that small messages take the paths of large ones. Attributes after the
/// subject go on every test, as in `conformance!(subject, #[ignore = "needs a pigeon"])`.
///
/// ```
/// use tenon::testkit::Subject;
/// use tenon::{Registry, conformance};
///
/// # fn pigeon() -> Registry { Registry::new() }
/// conformance!(Subject::new(pigeon(), "transport=pigeon"));
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! conformance {
    ($subject:expr $(, $(#[$attribute:meta])*)?) => {
        $crate::conformance!(@all [$($(#[$attribute])*)?] $subject);
    };
    (@all $attributes:tt $subject:expr) => {
        #[cfg(test)]
        fn conformance_subject() -> $crate::Subject {
            $subject
        }
        $crate::conformance!(@module $attributes pairs, pairs, super::conformance_subject(), [
            bytes_arrive_in_order_whichever_side_connects_first
            a_full_pair_takes_more_once_it_is_read
            a_dropped_pair_is_an_error_after_its_last_byte
            pairs_of_one_device_do_not_mix
        ]);
        $crate::conformance!(@module $attributes allocations, allocations, super::conformance_subject(), [
            messages_arrive_intact_whichever_side_is_allocated
            a_sender_may_leave_as_soon_as_its_send_returns
            nothing_touches_a_failed_calls_memory_and_the_pair_lives_on
        ]);
        $crate::conformance!(@windows $attributes windows, super::conformance_subject());
        $crate::conformance!(@windows $attributes windows_in_small_frames, $crate::checks::with_thresholds(super::conformance_subject(), 0, 4000));
        $crate::conformance!(@messages $attributes as_configured, super::conformance_subject());
        $crate::conformance!(@messages $attributes tiny_thresholds, $crate::checks::with_thresholds(super::conformance_subject(), 16, 200));
        $crate::conformance!(@messages $attributes eager_sends_off, $crate::checks::with_thresholds(super::conformance_subject(), 0, 64 << 10));
    };
    (@messages $attributes:tt $module:ident, $subject:expr) => {
        $crate::conformance!(@module $attributes $module, messages, $subject, [
            messages_of_every_size_arrive_intact
            pieces_for_a_reduction_never_split_an_element
            tags_match_out_of_order_and_each_keeps_its_order
            a_sender_may_run_far_ahead_of_its_receiver
            all_ranks_may_connect_to_each_other_at_once
            an_unmatched_large_message_blocks_no_other
            a_sleeping_rank_is_woken
            what_a_rank_sent_before_leaving_arrives
            an_abort_ends_a_transfer_half_way
        ]);
    };
    (@windows $attributes:tt $module:ident, $subject:expr) => {
        $crate::conformance!(@module $attributes $module, windows, $subject, [
            a_signal_vouches_for_the_puts_before_it
            puts_need_no_call_on_their_target
            a_window_may_be_dropped_while_a_peer_puts_into_it
            a_signal_wakes_a_sleeper
            a_put_out_of_bounds_is_an_error_on_both_sides
        ]);
    };
    (@module $attributes:tt $module:ident, $suite:ident, $subject:expr, [$($check:ident)*]) => {
        #[cfg(test)]
        mod $module {
            $($crate::conformance!(@test $attributes $suite, $check, $subject);)*
        }
    };
    (@test [$($attribute:tt)*] $suite:ident, $check:ident, $subject:expr) => {
        #[test]
        $($attribute)*
        fn $check() {
            $crate::checks::$suite::$check(&$subject);
        }
    };
}
