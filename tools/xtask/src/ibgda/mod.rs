//! `cargo xtask ibgda`: runs the tests of direct mode on a model of each vendor's card, and then
//! checks that the models catch planted bugs. Some of the tests run again on the stand-in for HIP.

mod models;
mod planted;

use std::ffi::OsString;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use self::models::{Card, Models};
use crate::cuda::Vendor;
use crate::{binaries, process};

/// Tests the ibgda transport's direct mode on models of the three vendors' cards.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only the tests and planted bugs whose names contain this
    filter: Option<String>,

    /// Use only this card
    #[arg(long)]
    card: Option<Card>,

    /// Use only this vendor's GPU. A command gets NVIDIA's by default
    #[arg(long)]
    gpu: Option<Vendor>,

    /// The seconds after which a test program is stopped
    #[arg(long, default_value_t = 300)]
    limit: u32,

    /// Run this on the card instead
    #[arg(last = true, requires = "card", conflicts_with = "filter")]
    command: Vec<OsString>,
}

const MODES: [&str; 2] = ["direct", "proxy"];

/// Tests of gpu-kernels in which nothing crosses a card, and a long one that has a short twin.
const SKIPPED: [&str; 9] = [
    "networks::",
    "a_graph_keeps",
    "of_another_gpu",
    "the_layers_of_a_graph",
    "a_thousand_replays_with_new_inputs",
    "one_rank_gets",
    "tokens_and_output",
    "a_wrong_length",
    "threads_that",
];

/// The cards that sit beside AMD's GPUs.
const CARDS_OF_AMD: [Card; 2] = [Card::BnxtRe, Card::Ionic];
/// The tests that make lanes wait for each other, which they do in another way on AMD's GPUs.
const STEERED_ON_AMD: [&str; 4] = [
    "puts_wait_for_room_in_a_full_ring",
    "dispatch_and_combine_wait_for_room_in_a_full_ring",
    "kernels_keep_their_order_among_late_writes_in_direct_mode",
    "an_error_completion_in_dispatch_or_combine_names_the_peer_on_every_rank",
];
/// The tests of dispatch and combine that run there in both modes.
const EP_ON_AMD: [&str; 3] = [
    "shapes::two_nodes_of_two_get_the_hosts_bytes",
    "streams::stress_many_calls_in_flight_give_the_hosts_bytes",
    "graphs::a_few_replays_agree_with_an_eager_peer",
];

pub(crate) fn run(args: &Args) -> Result<()> {
    if let (Some(card), [program, arguments @ ..]) = (args.card, &args.command[..]) {
        let models = Models::prepare(args.gpu.unwrap_or(Vendor::Nvidia))?;
        let error = Command::new(program).args(arguments).envs(models.environment(card)?).exec();
        return Err(error).with_context(|| format!("cannot start {program:?}"));
    }
    let filter = args.filter.as_deref().unwrap_or_default();
    let (mut has_run, mut failed) = (false, Vec::new());
    for vendor in args.gpu.map_or(Vendor::ALL.into(), |vendor| vec![vendor]) {
        let (models, seconds) = (Models::prepare(vendor)?, args.limit);
        let mut suite = Suite { models, seconds, output: String::new(), failed: Vec::new() };
        let cards = |usual: &[Card]| args.card.map_or(usual.to_vec(), |card| vec![card]);
        match vendor {
            Vendor::Nvidia => has_run |= on_nvidia(&mut suite, &cards(&Card::ALL), filter)?,
            Vendor::Amd => on_amd(&mut suite, &cards(&CARDS_OF_AMD), filter)?,
        }
        has_run |= binaries::some_passed(&suite.output).is_ok();
        failed.extend(suite.failed);
    }
    ensure!(failed.is_empty(), "these failed:\n{}", failed.join("\n"));
    ensure!(has_run, "no test ran");
    Ok(())
}

fn on_amd(suite: &mut Suite, cards: &[Card], filter: &str) -> Result<()> {
    let (ep, channel) = (program("gpu-kernels", "ep")?, program("gpu-kernels", "channel")?);
    let steered = program("transport-ibgda", "cards")?;
    for &card in cards {
        let tests = suite.on_card(card, 1, &steered)?;
        suite.run_named(
            &format!("{card} on AMD: stalls and failures"),
            tests,
            &STEERED_ON_AMD,
            filter,
        )?;
        let mut tests = suite.on_card(card, 1, &channel)?;
        tests.args(["--ignored", filter, &Vendor::Amd.skip_other()]);
        tests.args(SKIPPED.map(|name| format!("--skip={name}")));
        suite.run(&format!("{card} on AMD: channel"), tests)?;
        for mode in MODES {
            let mut tests = suite.on_card(card, 3, &ep)?;
            tests.env("TENON_IBGDA_MODE", mode);
            suite.run_named(&format!("{card} on AMD: ep, {mode}"), tests, &EP_ON_AMD, filter)?;
        }
    }
    Ok(())
}

/// Returns whether anything but tests has run.
fn on_nvidia(suite: &mut Suite, cards: &[Card], filter: &str) -> Result<bool> {
    let steered = program("transport-ibgda", "cards")?;
    let usual = [program("gpu-kernels", "channel")?, program("gpu-kernels", "ep")?];
    let enqueued = program("gpu-kernels", "enqueue")?;

    let mut formats = suite.limited(&program("transport-ibgda", "formats")?);
    formats.args(["--ignored", filter]);
    suite.run("formats", formats)?;
    for &card in cards {
        let mut tests = suite.on_card(card, 1, &steered)?;
        tests.args(["--ignored", filter]);
        tests.args((card != Card::BnxtRe).then_some("--skip=broadcom::"));
        suite.run(&format!("{card}: stalls and failures"), tests)?;
        if "stress".contains(filter) {
            let mut tests = suite.on_card(card, 3, &enqueued)?;
            tests.args(["--ignored", "stress"]);
            suite.run(&format!("{card}: collectives and messages"), tests)?;
        }
        // The choice among queues is the same code on every card.
        for &queues in if card == cards[0] { &[1, 3][..] } else { &[3] } {
            for (name, program) in ["channel", "ep"].iter().zip(&usual) {
                let mut tests = suite.on_card(card, queues, program)?;
                tests
                    .args(["--ignored", filter, &Vendor::Nvidia.skip_other()])
                    .args(SKIPPED.map(|name| format!("--skip={name}")));
                suite.run(&format!("{card}: {name}, ibgda_queues={queues}"), tests)?;
            }
        }
    }
    let example = "device_put".contains(filter);
    if example {
        let (tenon, example) = (binaries::tenon()?, binaries::example("device_put")?);
        for (&card, mode) in cards.iter().flat_map(|card| MODES.map(|mode| (card, mode))) {
            let mut job = suite.on_card(card, 2, &tenon)?;
            job.env("TENON_IBGDA_MODE", mode).args(["run", "-n", "2", "--"]).arg(&example);
            suite.run(&format!("{card}: device_put, {mode}"), job)?;
        }
    }
    let fabric = "fabric".contains(filter);
    if fabric {
        // Only on RDMA does this benchmark put between registered buffers.
        let mut job = suite.on_card(cards[0], 1, &binaries::tenon()?)?;
        job.args("bench fabric -n 3 --bytes 256K --no-pin --broken-after 30s".split(' '));
        suite.run(&format!("{}: bench fabric", cards[0]), job)?;
    }
    let planted = planted::check(suite, &steered, cards, filter);
    Ok(example || fabric || planted > 0)
}

fn program(folder: &str, test: &str) -> Result<PathBuf> {
    let mut programs = binaries::tests(folder, &format!("--test {test}"))?;
    programs.pop().with_context(|| format!("{folder} has no test `{test}`"))
}

struct Suite {
    models: Models,
    seconds: u32,
    output: String,
    failed: Vec<String>,
}

impl Suite {
    fn limited(&self, program: &Path) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=10", &self.seconds.to_string()]).arg(program);
        command
    }

    fn on_card(&self, card: Card, queues: usize, program: &Path) -> Result<Command> {
        let mut command = self.limited(program);
        command.envs(self.models.environment(card)?).env("TENON_IBGDA_QUEUES", queues.to_string());
        command.envs([("TENON_TRANSPORT", "ibgda"), ("TENON_IBGDA_MODE", "direct")]);
        Ok(command)
    }

    /// Runs those of the tests in `names` that contain `filter`, and notes it if one is gone.
    fn run_named(
        &mut self,
        title: &str,
        mut tests: Command,
        names: &[&str],
        filter: &str,
    ) -> Result<()> {
        let names = Vec::from_iter(names.iter().filter(|name| name.contains(filter)));
        if names.is_empty() {
            return Ok(());
        }
        tests.args(["--ignored", "--exact"]).args(&names);
        let all_passed = format!("ok. {} passed", names.len());
        if self.run(title, tests)?.is_some_and(|printed| !printed.contains(&all_passed)) {
            self.failed.push(format!("{title} (one of {names:?} is gone)"));
        }
        Ok(())
    }

    /// Notes a failure of `command`, or a violation even in a rank whose end no test looks at.
    /// Returns what it printed, if it succeeded.
    fn run(&mut self, name: &str, mut command: Command) -> Result<Option<String>> {
        println!("\n-- {name}");
        let report = tempfile::NamedTempFile::new()?;
        command.env("STAND_IN_CARD_REPORT", report.path());
        let printed = process::watch(command);
        match &printed {
            Ok(printed) => self.output += printed,
            Err(error) => self.failed.push(format!("{name} ({error})")),
        }
        let report = fs::read_to_string(report)?;
        let violations = report.lines().filter_map(|line| line.strip_prefix("violation "));
        self.failed.extend(violations.map(|violation| format!("{name}: {violation}")));
        Ok(printed.ok())
    }
}
