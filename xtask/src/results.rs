//! The times of one case, round by round, and what they add up to.
//!
//! A machine's speed drifts, so times are only ever divided by times from the same round.

use std::collections::BTreeMap;

use crate::case::{Case, Size};
use crate::page;
use crate::peer::Peer;
use crate::statistics::{geometric_mean, median};

/// Microseconds for one call at each size, from one run.
pub(crate) type Timings = BTreeMap<Size, f64>;

/// One contender's runs, one for each round.
#[derive(Default)]
pub(crate) struct Rounds(pub(crate) Vec<Timings>);

impl Rounds {
    pub(crate) fn time(&self, round: usize, size: Size) -> Option<f64> {
        self.0.get(round)?.get(&size).copied()
    }

    pub(crate) fn median(&self, size: Size) -> Option<f64> {
        median(self.times(size))
    }

    fn times(&self, size: Size) -> impl Iterator<Item = f64> {
        self.0.iter().filter_map(move |timings| timings.get(&size).copied())
    }

    fn cell(&self, size: Size) -> String {
        let mark = if self.times(size).count() < self.0.len() { "†" } else { "" };
        self.median(size).map_or("no result".into(), |time| page::microseconds(time) + mark)
    }
}

pub(crate) struct Results<'a> {
    pub(crate) case: &'a Case,
    pub(crate) tenon: Rounds,
    /// What Tenon chose at each size.
    pub(crate) algorithms: Vec<String>,
    pub(crate) peers: Vec<(Peer, Rounds)>,
}

impl<'a> Results<'a> {
    pub(crate) fn new(case: &'a Case) -> Self {
        let yardstick = case.job.has_bare_loop().then_some(Peer::BareLoop);
        let peers = case.peers.iter().copied().chain(yardstick);
        let peers = peers.map(|peer| (peer, Rounds::default())).collect();
        Self { case, tenon: Rounds::default(), algorithms: Vec::new(), peers }
    }

    pub(crate) fn fastest_rival(&self, round: usize, size: Size) -> Option<f64> {
        let rivals = self.peers.iter().filter(|(peer, _)| *peer != Peer::BareLoop);
        rivals.filter_map(|(_, rounds)| rounds.time(round, size)).reduce(f64::min)
    }

    fn speed_up(&self, of: &Rounds, size: Size) -> Option<f64> {
        let ratio = |round| Some(self.fastest_rival(round, size)? / of.time(round, size)?);
        median((0..of.0.len()).filter_map(ratio))
    }

    /// The geometric mean and the worst of the speed-ups, if there is one at every size.
    fn score(&self, of: &Rounds) -> Option<(f64, f64)> {
        let speed_ups = self.case.sizes.iter().map(|&size| self.speed_up(of, size));
        let speed_ups = speed_ups.collect::<Option<Vec<_>>>()?;
        geometric_mean(&speed_ups).zip(speed_ups.into_iter().reduce(f64::min))
    }

    /// Whether Tenon met its targets, in one line.
    pub(crate) fn verdict(&self) -> String {
        let Some((mean, worst)) = self.score(&self.tenon) else {
            return "not judged, since at some size no peer gave a result".into();
        };
        let judge = |value: f64, target: Option<f64>| {
            let Some(target) = target else { return format!("{value:.2}×") };
            let outcome = if value >= target { "met" } else { "missed" };
            format!("{value:.2}× (target {target}×, {outcome})")
        };
        let (mean, worst) =
            (judge(mean, Some(self.case.target.mean)), judge(worst, self.case.target.worst));
        format!("geometric mean {mean}, worst size {worst}")
    }

    /// The table and its caption, in Markdown.
    pub(crate) fn report(&self) -> String {
        let row = |label: &str, cell: &dyn Fn(Size) -> String| -> Vec<String> {
            let cells = self.case.sizes.iter().map(|&size| cell(size));
            [label.to_owned()].into_iter().chain(cells).collect()
        };
        let speed_up =
            |of, size| self.speed_up(of, size).map_or("–".into(), |x| format!("{x:.2}×"));
        let bare_loop = self.peers.iter().find(|(peer, _)| *peer == Peer::BareLoop);

        let mut rows = vec![row("µs", &|size| size.to_string())];
        rows.push(row("Tenon", &|size| self.tenon.cell(size)));
        for (peer, rounds) in &self.peers {
            let cell = |size| if peer.can_run(size) { rounds.cell(size) } else { "not run".into() };
            rows.push(row(&peer.name(), &cell));
        }
        rows.push(row("**Tenon's speed-up**", &|size| speed_up(&self.tenon, size)));
        if let Some((_, rounds)) = bare_loop {
            rows.push(row("Bare loop's speed-up", &|size| speed_up(rounds, size)));
        }
        rows.push([&["Tenon's algorithm".to_owned()], &self.algorithms[..]].concat());

        let (table, verdict, rounds) = (page::table(&rows), self.verdict(), self.tenon.0.len());
        let note = if table.contains('†') { " († fewer)" } else { "" };
        format!("{table}\nSpeed-up over the fastest peer: {verdict}. Rounds: {rounds}{note}.\n")
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::case::{ALL_REDUCE, Job, Target, Transport};

    pub(crate) const SMALL: Size = Size(8);
    pub(crate) const LARGE: Size = Size(1536);

    const CASE: Case = Case {
        job: Job { collective: ALL_REDUCE, transport: Transport::Tcp, ranks: 2 },
        sizes: &[SMALL, LARGE],
        peers: &[Peer::OpenMpi, Peer::PyTorch],
        target: Target { mean: 1.1, worst: Some(0.9) },
    };

    fn rounds(times: &[&[f64]]) -> Rounds {
        let timings =
            |times: &&[f64]| CASE.sizes.iter().copied().zip(times.iter().copied()).collect();
        Rounds(times.iter().map(timings).collect())
    }

    /// In the second round the whole machine is slow, and in the third only Tenon is.
    pub(crate) fn example() -> Results<'static> {
        Results {
            case: &CASE,
            tenon: rounds(&[&[1.0, 100.0], &[3.0, 300.0], &[9.0, 900.0]]),
            algorithms: vec!["direct".into(), "ring".into()],
            peers: vec![
                (Peer::OpenMpi, rounds(&[&[4.0, 50.0], &[12.0, 150.0], &[4.0, 50.0]])),
                (Peer::PyTorch, rounds(&[&[2000.0], &[], &[]])),
                (Peer::BareLoop, rounds(&[&[0.5, 25.0], &[1.5, 75.0], &[0.5, 25.0]])),
            ],
        }
    }

    #[test]
    fn a_speed_up_is_the_median_of_each_rounds_ratio_to_the_fastest_rival() {
        assert_eq!(
            example().report(),
            "\
| µs                   |    8 B |   1.5 KiB |
| :------------------- | -----: | --------: |
| Tenon                |   3.00 |       300 |
| Open MPI             |   4.00 |      50.0 |
| PyTorch Gloo         | 2,000† | no result |
| Bare loop            |   0.50 |      25.0 |
| **Tenon's speed-up** |  4.00× |     0.50× |
| Bare loop's speed-up |  8.00× |     2.00× |
| Tenon's algorithm    | direct |      ring |

Speed-up over the fastest peer: geometric mean 1.41× (target 1.1×, met), \
worst size 0.50× (target 0.9×, missed). Rounds: 3 († fewer).
"
        );
    }

    #[test]
    fn a_worst_size_with_no_target_is_shown_but_not_judged() {
        let case = Case { target: Target { mean: 1.2, worst: None }, ..CASE };
        assert_eq!(
            Results { case: &case, ..example() }.verdict(),
            "geometric mean 1.41× (target 1.2×, met), worst size 0.50×"
        );
    }

    #[test]
    fn no_target_is_met_by_default_when_the_peers_fail() {
        let mut results = example();
        results.peers.remove(0);
        assert!(results.verdict().starts_with("not judged"));
    }
}
