//! The times of one case, round by round, and what they add up to.
//!
//! A machine's speed drifts, so times are only ever divided by times from the same round.

use anyhow::Result;

use super::case::{Case, Target};
use super::job::Size;
use super::page;
use super::peer::Peer;
use super::statistics::median;
use super::tenon::Row;
use super::timings::Timings;
use super::verdict::{self, Field};

/// The runs of Tenon or of one peer, one for each round.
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

    /// The median for a table, marked if some rounds gave no time at `size`.
    fn cell(&self, size: Size) -> String {
        let mark = if self.times(size).count() < self.0.len() { "†" } else { "" };
        self.median(size).map_or("no result".into(), |time| page::number(time) + mark)
    }
}

/// Everything that has been measured for one case.
pub(crate) struct Results<'a> {
    pub(crate) case: &'a Case,
    pub(crate) tenon: Rounds,
    /// The algorithm, mode, kernel or transport that Tenon chose at each size.
    choices: Vec<String>,
    /// The values of each of the case's metrics.
    metrics: Vec<Rounds>,
    /// Tenon's runs with each of the case's variants.
    variants: Vec<Rounds>,
    pub(crate) peers: Vec<(Peer, Rounds)>,
    /// The peers whose times do not count, each with the reason.
    unusable: Vec<(Peer, String)>,
}

impl<'a> Results<'a> {
    pub(crate) fn new(case: &'a Case) -> Self {
        let baseline = case.job.has_bare_loop().then_some(Peer::BareLoop);
        let peers = case.peers.iter().copied().chain(baseline);
        let peers = peers.map(|peer| (peer, Rounds::default())).collect();
        let metrics = case.metrics.iter().map(|_| Rounds::default()).collect();
        let variants = case.variants.iter().map(|_| Rounds::default()).collect();
        let (choices, unusable) = Default::default();
        Self { case, tenon: Rounds::default(), choices, metrics, variants, peers, unusable }
    }

    /// Discards every time of the peer at `index`.
    pub(crate) fn disqualify(&mut self, index: usize, reason: String) {
        let (peer, rounds) = &mut self.peers[index];
        rounds.0.iter_mut().for_each(Timings::clear);
        self.unusable.push((*peer, reason));
    }

    /// The peers that have no time at any size, each with the reason.
    fn absent_peers(&self) -> impl Iterator<Item = (Peer, &str)> {
        let absent = self.peers.iter().filter(|(peer, rounds)| {
            *peer != Peer::BareLoop && rounds.0.iter().all(Timings::is_empty)
        });
        absent.map(|&(peer, _)| (peer, self.why_unusable(peer).unwrap_or("it gave no result")))
    }

    fn why_unusable(&self, peer: Peer) -> Option<&str> {
        self.unusable.iter().find_map(|(one, reason)| (*one == peer).then_some(&**reason))
    }

    /// The best time of any peer. The bare loop is only a baseline, and does not count.
    pub(crate) fn fastest_peer(&self, round: usize, size: Size) -> Option<f64> {
        let libraries = self.peers.iter().filter(|(peer, _)| *peer != Peer::BareLoop);
        libraries.filter_map(|(_, rounds)| rounds.time(round, size)).reduce(f64::min)
    }

    /// The median, over the rounds, of how many times faster `of` was than the fastest peer or, in
    /// a case with no peers, than Tenon with bf16 weights.
    fn speed_up(&self, of: &Rounds, size: Size) -> Option<f64> {
        let baseline = |round| match self.has_peers() {
            true => self.fastest_peer(round, size),
            false => self.tenon.time(round, size),
        };
        let ratio = |round| Some(baseline(round)? / of.time(round, size)?);
        median((0..of.0.len()).filter_map(ratio))
    }

    /// Adds one round of Tenon's results, with a row for each size.
    pub(crate) fn record(&mut self, rows: Vec<Row>) -> Result<()> {
        let sized = || self.case.sizes.iter().copied().zip(&rows);
        self.tenon.0.push(self.times_of(&rows));
        for (metric, rounds) in self.case.metrics.iter().zip(&mut self.metrics) {
            let shown = sized().filter(|&(size, _)| size <= metric.largest);
            let values = shown.map(|(size, row)| Ok((size, metric.read(row)?)));
            rounds.0.push(values.collect::<Result<_>>()?);
        }
        self.choices = rows.into_iter().map(|row| row.choice).collect();
        Ok(())
    }

    /// Adds one round of Tenon's results with the case's variant at `index`.
    pub(crate) fn record_variant(&mut self, index: usize, rows: &[Row]) {
        let timings = self.times_of(rows);
        self.variants[index].0.push(timings);
    }

    fn times_of(&self, rows: &[Row]) -> Timings {
        self.case.sizes.iter().copied().zip(rows.iter().map(|row| row.time_us)).collect()
    }

    /// Whether Tenon met its targets, in one line.
    pub(crate) fn summary(&self) -> String {
        let Case { job, sizes, target, metrics, variants, .. } = self.case;
        let speed_ups = self.has_peers().then(|| self.judge_speed_ups(&self.tenon, target));
        let variants = variants.iter().zip(&self.variants).map(|(variant, rounds)| {
            let judged = self.judge_speed_ups(rounds, &variant.target);
            format!("With {}: {judged}", variant.weights)
        });
        let limits = metrics.iter().zip(&self.metrics).filter_map(|(metric, rounds)| {
            metric.judge(*job, sizes.iter().filter_map(|&size| Some((size, rounds.median(size)?))))
        });
        let absent = self
            .absent_peers()
            .map(|(peer, reason)| format!("Not timed: {} ({reason})", peer.name()));
        Vec::from_iter(speed_ups.into_iter().chain(variants).chain(limits).chain(absent)).join(". ")
    }

    fn has_peers(&self) -> bool {
        !self.case.peers.is_empty()
    }

    fn judge_speed_ups(&self, of: &Rounds, target: &Target) -> String {
        let field = self.absent_peers().next().map_or(Field::Complete, |_| Field::Incomplete);
        let speed_ups = self.case.sizes.iter().map(|&size| self.speed_up(of, size));
        let judged = (speed_ups.collect::<Option<Vec<_>>>())
            .and_then(|speed_ups| verdict::judge(self.case, &speed_ups, target, field));
        judged.unwrap_or("not measured, since at some size no peer gave a result".into())
    }

    /// The table and its caption, in Markdown.
    pub(crate) fn report(&self) -> String {
        let row = |label: &str, cell: &dyn Fn(Size) -> String| -> Vec<String> {
            let cells = self.case.sizes.iter().map(|&size| cell(size));
            [label.to_owned()].into_iter().chain(cells).collect()
        };
        let speed_up = |of, size| self.speed_up(of, size).map_or("–".into(), page::factor);
        let bare_loop = self.peers.iter().find(|(peer, _)| *peer == Peer::BareLoop);

        let mut rows = vec![row("µs", &|size| self.case.job.show(size))];
        rows.push(row("Tenon", &|size| self.tenon.cell(size)));
        let variants = || self.case.variants.iter().map(|one| one.weights).zip(&self.variants);
        for (weights, rounds) in variants() {
            rows.push(row(&format!("Tenon, {weights}"), &|size| rounds.cell(size)));
        }
        for (peer, rounds) in &self.peers {
            let ran = |size| peer.can_run(size) && self.why_unusable(*peer).is_none();
            let cell = |size| if ran(size) { rounds.cell(size) } else { "not run".into() };
            rows.push(row(&peer.name(), &cell));
        }
        if self.has_peers() {
            rows.push(row("**Tenon's speed-up**", &|size| speed_up(&self.tenon, size)));
        }
        for (weights, rounds) in variants() {
            rows.push(row(&format!("**Speed-up with {weights}**"), &|size| speed_up(rounds, size)));
        }
        if let Some((_, rounds)) = bare_loop {
            rows.push(row("Bare loop's speed-up", &|size| speed_up(rounds, size)));
        }
        for (metric, rounds) in self.case.metrics.iter().zip(&self.metrics) {
            rows.push(row(metric.label, &|size| {
                rounds.median(size).map_or("–".into(), metric.show)
            }));
        }
        rows.push([&[format!("Tenon's {}", self.case.job.choice())], &self.choices[..]].concat());

        let (table, summary, rounds) = (page::table(&rows), self.summary(), self.tenon.0.len());
        let note = if table.contains('†') { " († fewer)" } else { "" };
        let subject = if self.has_peers() { "Speed-up over the fastest peer: " } else { "" };
        format!("{table}\n{subject}{summary}. Rounds: {rounds}{note}.\n")
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::compare::case::Variant;
    use crate::compare::job::{ALL_REDUCE, Job, Transport, Weights};
    use crate::compare::metric::Metric;

    pub(crate) const SMALL: Size = Size(8);
    pub(crate) const LARGE: Size = Size(1536);

    const CASE: Case = Case::new(
        Job::Collective(ALL_REDUCE, Transport::Tcp.between(2)),
        &[SMALL, LARGE],
        &[Peer::OpenMpi, Peer::PyTorch],
        Target::Overall { mean: 1.1, worst: Some(0.9) },
    );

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
            choices: vec!["direct".into(), "ring".into()],
            metrics: Vec::new(),
            variants: Vec::new(),
            unusable: Vec::new(),
            peers: vec![
                (Peer::OpenMpi, rounds(&[&[4.0, 50.0], &[12.0, 150.0], &[4.0, 50.0]])),
                (Peer::PyTorch, rounds(&[&[2000.0], &[], &[]])),
                (Peer::BareLoop, rounds(&[&[0.5, 25.0], &[1.5, 75.0], &[0.5, 25.0]])),
            ],
        }
    }

    #[test]
    fn a_speed_up_is_the_median_of_each_rounds_ratio_to_the_fastest_peer() {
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
        let case = Case { target: Target::Overall { mean: 1.2, worst: None }, ..CASE };
        assert_eq!(
            Results { case: &case, ..example() }.summary(),
            "geometric mean 1.41× (target 1.2×, met), worst size 0.50×"
        );
    }

    #[test]
    fn each_size_may_have_a_target_and_a_metric_is_judged_at_its_worst_size() {
        let case = Case {
            job: Job::Ep(Transport::Shm.between(2)),
            target: Target::AtEachSize(&[8.0, 0.5]),
            metrics: const { &[Metric::ratio("Cost", "", "", Some(2.0))] },
            ..CASE
        };
        let results = Results { case: &case, metrics: vec![rounds(&[&[1.0, 2.5]])], ..example() };
        assert_eq!(
            results.summary(),
            "at 8 tokens 4.00× (target 8×, missed), at 1,536 tokens 0.50× (target 0.5×, met). \
             Cost: at most 2.50× (limit 2×, missed)"
        );
    }

    #[test]
    fn a_case_with_no_peers_is_judged_by_its_metrics_alone() {
        let case =
            Case { peers: &[], metrics: const { &[Metric::micros("Cost", "", 2.0)] }, ..CASE };
        let metrics = vec![rounds(&[&[1.0, 1.5]])];
        let report = Results { case: &case, metrics, peers: Vec::new(), ..example() }.report();
        assert!(report.ends_with("|\n\nCost: at most 1.50 µs (limit 2 µs, met). Rounds: 3.\n"));
        assert!(!report.contains("speed-up"));
    }

    #[test]
    fn no_target_is_met_by_default_when_the_peers_fail() {
        let mut results = example();
        results.peers.remove(0);
        assert!(results.summary().starts_with("not measured"));
    }

    #[test]
    fn without_one_of_its_peers_a_target_can_be_missed_but_not_met() {
        let mut results = example();
        results.disqualify(1, "its result is wrong".into());
        assert_eq!(
            results.summary(),
            "geometric mean 1.41× (target 1.1×, not measured), worst size 0.50× (target 0.9×, missed). \
             Not timed: PyTorch Gloo (its result is wrong)"
        );
        assert!(!results.report().contains("2,000"));
    }

    #[test]
    fn a_format_is_judged_against_the_peers_or_else_against_bf16() {
        const INT4: &[Variant] =
            &[Variant { weights: Weights::Quantised("int4"), target: Target::AtEverySize(2.0) }];
        let summary = |peers| {
            let case = Case { peers, variants: INT4, ..CASE };
            let variants = vec![rounds(&[&[0.25, 50.0]])];
            Results { case: &case, variants, ..example() }.summary()
        };
        assert!(summary(CASE.peers).ends_with("With int4: worst size 1.00× (target 2×, missed)"));
        assert_eq!(summary(&[]), "With int4: worst size 2.00× (target 2×, met)");
    }

    #[test]
    fn a_least_share_is_judged_only_from_its_size_up() {
        const SHARE: &[Metric] = &[Metric::share("Share", "", "").at_least(0.88, LARGE)];
        let case = Case { peers: &[], metrics: SHARE, ..CASE };
        let results = Results { case: &case, metrics: vec![rounds(&[&[0.1, 0.9]])], ..example() };
        assert_eq!(results.summary(), "Share from 1.5 KiB: at least 90% (target 88%, met)");
    }
}
