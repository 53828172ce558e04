//! Works out, from all ranks' answers, what each is doing and which are behind.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};
use tenon_bootstrap::inspect::{
    CallReport, Fate, GroupReport, JobView, RankReport, RankView, TransportTraffic,
};

/// One rank, as it is shown.
pub(super) struct Row<'a> {
    pub(super) view: &'a RankView,
    pub(super) state: &'static str,
    /// The call that it has waited in for longest, or else its oldest in flight.
    pub(super) call: Option<&'a CallReport>,
    /// How many collectives it has yet to begin, on some group, to reach a member that waits there.
    pub(super) behind_by: u64,
    /// The ranks whose calls need something from it.
    pub(super) holds_up: Vec<usize>,
    pub(super) traffic: Vec<TransportTraffic>,
}

impl<'a> Row<'a> {
    pub(super) fn all(job: &'a JobView) -> Vec<Self> {
        let (mut furthest, mut waiters) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for view in &job.ranks {
            for group in groups(view).filter(|group| group.calls.iter().any(|it| it.is_awaited)) {
                let most = furthest.entry(group.id).or_insert(0);
                *most = group.collectives.max(*most);
            }
            for &rank in call(view).iter().filter(|it| it.is_awaited).flat_map(|it| &it.waits_for) {
                waiters.entry(rank).or_default().push(view.rank);
            }
        }
        let lag = |group: &GroupReport| furthest.get(&group.id)?.checked_sub(group.collectives);
        let rows = job.ranks.iter().map(|view| Self {
            view,
            state: state(view),
            call: call(view),
            behind_by: groups(view).filter_map(lag).max().unwrap_or(0),
            holds_up: waiters.remove(&view.rank).unwrap_or_default(),
            traffic: view.report.as_ref().map(traffic).unwrap_or_default(),
        });
        rows.collect()
    }

    /// Whether others wait because of this rank. One that only passes a wait on is not behind.
    pub(super) fn is_behind(&self) -> bool {
        self.behind_by > 0 || !self.holds_up.is_empty() && self.state != "waiting"
    }

    /// The errors of its groups that have failed.
    pub(super) fn failures(&self) -> impl Iterator<Item = &'a str> {
        groups(self.view).filter_map(|group| group.failure.as_deref())
    }

    pub(super) fn json(&self, job: &str) -> Value {
        let traffic = self.traffic.iter().map(|it| {
            let bytes = json!({
                "bytes_sent": it.bytes_sent,
                "bytes_received": it.bytes_received,
                "bytes_mapped": it.bytes_mapped,
            });
            (it.transport.clone(), bytes)
        });
        json!({
            "job": job,
            "rank": self.view.rank,
            "host": self.view.host,
            "pid": self.view.pid,
            "state": self.state,
            "call": self.call.map(|it| &it.call),
            "call_seconds": self.call.map(|it| it.age.as_secs_f64()),
            "waits_for": self.call.map_or(&[][..], |it| &it.waits_for),
            "in_flight": groups(self.view).map(|group| group.in_flight).sum::<usize>(),
            "is_behind": self.is_behind(),
            "behind_by": self.behind_by,
            "failures": Vec::from_iter(self.failures()),
            "traffic": Value::Object(traffic.collect()),
        })
    }
}

fn groups(view: &RankView) -> impl Iterator<Item = &GroupReport> {
    view.report.iter().flat_map(|report| &report.worlds).flat_map(|world| &world.groups)
}

fn call(view: &RankView) -> Option<&CallReport> {
    groups(view).flat_map(|group| &group.calls).max_by_key(|call| (call.is_awaited, call.age))
}

fn state(view: &RankView) -> &'static str {
    match (view.fate, &view.report) {
        (Some(Fate::Left), _) => "left",
        (Some(Fate::Failed), _) => "failed",
        (None, None) if view.is_stopped => "stopped",
        (None, None) => "silent",
        (None, Some(report)) if report.is_out => "out",
        (None, Some(report)) if report.is_busy => "busy",
        _ if call(view).is_some_and(|call| call.is_awaited) => "waiting",
        _ => "running",
    }
}

fn traffic(report: &RankReport) -> Vec<TransportTraffic> {
    let mut totals = BTreeMap::<&str, TransportTraffic>::new();
    for part in report.worlds.iter().flat_map(|world| &world.traffic) {
        let total = totals.entry(&part.transport).or_default();
        total.transport.clone_from(&part.transport);
        total.bytes_sent = total.bytes_sent.saturating_add(part.bytes_sent);
        total.bytes_received = total.bytes_received.saturating_add(part.bytes_received);
        total.bytes_mapped = total.bytes_mapped.saturating_add(part.bytes_mapped);
    }
    totals.into_values().collect()
}
