//! Turns the faults that the kernels of collectives and messages find into errors.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tenon_collectives::ext::{CallKind, describe};
use tenon_engine::{Call, Communicator};
use tenon_transport_core::{Error, ErrorKind};

use super::parameters::{DIFFERS, Header, STARVED};
use super::sequence::Reports;
use crate::invalid;

/// The `kind` of what a rank sends in place of a next call, when it drops its group.
pub(super) const CLOSED: u8 = 254;

/// Why a message may never be met.
pub(super) const MESSAGE_FORMS: &str = "an enqueued message meets only an enqueued one";

/// Explains the faults on one channel.
pub(super) struct Faults {
    /// The channel's own group.
    pub(super) group: Communicator,
    pub(super) reports: Vec<Reports>,
    pub(super) is_for_messages: bool,
}

impl Faults {
    pub(super) fn explain(&self, [code, peer, a, b]: [u64; 4]) -> Error {
        let report = self.reports.iter().find(|reports| reports.address() == a);
        let peer = (peer as usize).min(self.group.members().len() - 1);
        match (code, report.map(Reports::get)) {
            (STARVED, _) => self.timeout(peer, a, Duration::from_nanos(b)),
            (DIFFERS, Some(report)) => self.mismatch(peer, &report.theirs, &report.mine),
            _ => invalid(
                "two calls of one group ran at once; wait for the group's requests before launching \
                 a graph, and launch it on the stream of the other calls or one that waits for it",
            ),
        }
    }

    /// Names the call that came after `number` others.
    fn name(&self, number: u64) -> String {
        let what = if self.is_for_messages { "message" } else { "collective" };
        format!("GPU {what} #{}", number.saturating_add(1))
    }

    fn timeout(&self, peer: usize, number: u64, timeout: Duration) -> Error {
        let members = self.group.members();
        let (me, name) = (members[self.group.rank()], self.group.name(peer));
        let hint =
            if self.is_for_messages { format!(", and {MESSAGE_FORMS}") } else { String::new() };
        let message = format!(
            "{} on rank {me} timed out after {timeout:?}: {name} has not done its part{hint}; \
             if that is only slowness, raise `timeout`",
            self.name(number),
        );
        Error::new(ErrorKind::Timeout, message).blaming([members[peer]])
    }

    fn mismatch(&self, peer: usize, theirs: &Header, mine: &Header) -> Error {
        let call_of = |header: &Header| -> Call {
            bytemuck::cast(header.call.each_ref().map(|word| word.load(Relaxed)))
        };
        let (their_call, call) = (call_of(theirs), call_of(mine));
        let elements =
            |header: &Header| header.whole.load(Relaxed) / u64::from(call.element_size.max(1));
        let [their_number, number] = [theirs, mine].map(|header| header.number.load(Relaxed));
        let ([they, we], remedy) = if their_call.kind == CLOSED {
            (["dropped the group".into(), "made another call".into()], "keep it until all are done")
        } else if their_number != number {
            let at = |number| format!("was in {}", self.name(number));
            ([at(their_number), at(number)], SAME_CALLS)
        } else if their_call == call {
            let sent = format!("sent {} elements", elements(theirs));
            ([sent, format!("passed a buffer for {}", elements(mine))], "make the counts agree")
        } else if call.kind == CallKind::Message as u8 {
            let message = |call: Call| format!("a {} with tag {}", describe(&call), call.root);
            let phrases =
                [format!("sent {}", message(their_call)), format!("expected {}", message(call))];
            (phrases, "enqueued messages match in order, and must agree in type and tag")
        } else {
            ([their_call, call].map(|call| format!("called {}", describe(&call))), SAME_CALLS)
        };
        let place = format!("the ranks differ in {}", self.name(number));
        self.group.mismatch(peer, &they, &we, remedy).during(place)
    }
}

const SAME_CALLS: &str = "all ranks must make the same calls in the same order";
