//! The transport on a model of a card, which is made to reorder, stall, fail and lack things. The
//! mode is direct unless a test says otherwise. `tools/stand-ins/cards/README.md` describes the
//! variables.

#![cfg(target_os = "linux")]

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "cards/gpu_direct.rs"]
mod gpu_direct;
#[path = "cards/wire.rs"]
mod wire;

use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use common::assert_error;
use common::experts::MODES;
use common::processes::{Job, as_unconnected_rank};
use tenon::ep::{Exchange, Mode, Rows, Settings};
use tenon::gpu::{Channel, Gpu, KernelSource, Launch};
use tenon::transport::ibgda::IbgdaDevice;
use tenon::transport::ibverbs::IbverbsDevice;
use tenon::transport::verbs::{Capacity, CompletionChannel, CompletionQueue, QueuePair};
use tenon::transport::{Device, Memory};
use tenon::{Config, DevicePath, Error, ErrorKind, Group, IbgdaMode, Op, Operation, Result};

const SOURCE: KernelSource =
    KernelSource::new("channel.cu", include_str!("../../gpu-kernels/tests/channel.cu"));

/// The requests after which every card's indices have wrapped.
const WRAP: u64 = 1 << 16;
/// What a ring holds, less the entries that a card wants empty and those that may await a doorbell.
const FULL: u64 = 1024 - 129 - 32;
const PROXY: &str = "ibgda_mode=\"proxy\"";

/// What the cards of a job reported.
struct Report(String);

impl Report {
    /// For each queue, its requests and the most that were in flight at once.
    fn queues(&self) -> impl Iterator<Item = [u64; 2]> {
        let queues = self.0.lines().filter_map(|line| line.strip_prefix("queue ")?.split_once(' '));
        queues.map(|(requests, deepest)| [requests, deepest].map(|count| count.parse().unwrap()))
    }

    #[track_caller]
    fn assert_queues(&self, count: usize, are: impl Fn(u64, u64) -> bool) {
        let found = self.queues().filter(|&[requests, deepest]| are(requests, deepest)).count();
        assert_eq!(found, count, "{}", self.0);
    }
}

/// Runs `rank` in `ranks` processes, with `queues` between each two. The first `steered` processes
/// get the variables in `controls`. Returns the cards' report in the parent, and `None` in a rank.
fn on_cards(
    [ranks, queues, steered]: [usize; 3],
    controls: &[(&str, &str)],
    rank: impl FnOnce(Config),
) -> Option<Report> {
    if let Some((config, _)) = as_unconnected_rank() {
        rank(config);
        return None;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let settings = |_| format!("transport=ibgda ibgda_mode=direct ibgda_queues={queues}");
    let program = |rank| {
        let mut program = Command::new(env::current_exe().unwrap());
        program.env("STAND_IN_CARD_REPORT", file.path()).env("STAND_IN_BRISK", "1");
        program.envs(controls.iter().copied().filter(|_| rank < steered));
        program
    };
    Job::start_with(ranks, "", settings, program).expect_success(0..ranks);
    Some(Report(fs::read_to_string(file).unwrap()))
}

/// A rank that runs `work` on a duplicate of the world, so that the world survives if `work` fails
/// its group.
fn in_group(work: impl FnOnce(&mut Group)) -> impl FnOnce(Config) {
    |config| {
        let mut world = tenon::connect(config).unwrap();
        work(&mut world.duplicate().unwrap());
        world.barrier().unwrap();
    }
}

fn card() -> String {
    env::var("STAND_IN_CARD").expect("a model of a card; run `cargo xtask ibgda`")
}

/// Has the four warps of each of `blocks` send `bytes` to every other rank, a `piece` at a time.
fn flood(group: &mut Group, blocks: u32, [bytes, rounds, piece]: [u64; 3]) -> Result<()> {
    let (ranks, sent_bytes) = (group.size() as u64, u64::from(blocks) * 4 * bytes);
    let gpu = Gpu::open(0)?;
    let channel =
        Channel::new(group, &gpu, ((1 + ranks) * sent_bytes) as usize, 2 * blocks as usize)?;
    let (kernel, stream) = (channel.kernel(&SOURCE, "flood_the_others")?, gpu.stream()?);
    let right = stream.zeros::<u64>(1)?;
    let arguments = [channel.descriptor(), bytes, rounds, right.address(), piece];
    // SAFETY: the kernel takes these five words, and the window has room for what it writes.
    unsafe { kernel.launch(&stream, Launch::new(blocks, 4 * gpu.lanes()), &arguments) }?;
    let right = stream.download(&right)?[0];
    channel.check()?;
    assert_eq!(
        right,
        rounds * (ranks - 1) * sent_bytes / 8,
        "words that were right at their signal"
    );
    Ok(())
}

/// Has each rank's expert take all the tokens of the rank before, 64 KiB a round, and hand them
/// back. No two values of a job are the same.
fn exchange(group: &mut Group, mode: Mode, rounds: usize) -> Result<()> {
    const TOKENS: usize = 16;
    const HIDDEN: usize = 1024;
    let (rank, ranks, stream) = (group.rank(), group.size(), Gpu::open(0)?.stream()?);
    let values = |round: usize, rank: usize| -> Vec<f32> {
        let first = (round * ranks + rank % ranks) * TOKENS * HIDDEN;
        (first..first + TOKENS * HIDDEN).map(|value| value as f32).collect()
    };
    let settings = Settings::new(HIDDEN, ranks, 1, TOKENS).mode(mode);
    let mut exchange = Exchange::<f32, _>::on(group, settings, &stream)?;
    let ids = stream.upload(&[((rank + 1) % ranks) as i32; TOKENS])?;
    let (weights, mut rows) = (stream.upload(&[1.0; TOKENS])?, Rows::<f32, _>::new());
    let (mut tokens, mut output) = (stream.zeros(TOKENS * HIDDEN)?, stream.zeros(TOKENS * HIDDEN)?);
    for round in 0..rounds {
        stream.write(&mut tokens, &values(round, rank))?;
        let handle = exchange.dispatch(&tokens, &ids, &weights, &mut rows)?;
        exchange.combine(&handle, rows.values(), &mut output)?;
        exchange.synchronize()?;
        let arrived = stream.download(rows.values().get(..TOKENS * HIDDEN).unwrap())?;
        assert!(arrived == values(round, rank + ranks - 1), "the rows of round {round}");
        assert!(stream.download(&output)? == values(round, rank), "the output of round {round}");
    }
    Ok(())
}

/// Checks the error that every rank must have once a write from rank 0 has failed.
#[track_caller]
fn assert_names_the_peer(error: &Error, peer: usize) {
    let (card, put) = (format!("{}_0", card()), format!("a put to rank {peer}"));
    assert_error(error, ErrorKind::Transport, &[&card, &put, "remote access error"]);
}

/// Runs `work` on two ranks whose cards let writes pass the one before them.
fn with_late_writes(mode: IbgdaMode, work: impl FnOnce(&mut Group)) {
    let rank = |config: Config| in_group(work)(config.ibgda_mode(mode));
    on_cards([2, 1, 2], &[("STAND_IN_CARD_LATE", "30")], rank);
}

/// Checks that a kernel's puts precede its signals, that of two puts to the same bytes the later
/// one stays, and that a signal ends at its last value.
fn assert_kernels_keep_order(group: &mut Group) {
    flood(group, 1, [1024, 3, 512]).unwrap();

    let gpu = Gpu::open(0).unwrap();
    let (channel, stream) = (Channel::new(group, &gpu, 0, 1).unwrap(), gpu.stream().unwrap());
    let count = stream.zeros::<u64>(1).unwrap();
    for name in ["count_up", "read_the_count"] {
        let arguments = [channel.descriptor(), 0, 3, count.address(), 0];
        let kernel = channel.kernel(&SOURCE, name).unwrap();
        // SAFETY: the kernel takes these five words, and writes at most the count.
        unsafe { kernel.launch(&stream, Launch::new(1, gpu.lanes()), &arguments) }.unwrap();
        stream.synchronize().unwrap();
        group.barrier().unwrap();
    }
    assert_eq!(stream.download(&count).unwrap(), [3], "a signal went back");
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn kernels_keep_their_order_among_late_writes_in_direct_mode() {
    with_late_writes(IbgdaMode::Direct, assert_kernels_keep_order);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn kernels_keep_their_order_among_late_writes_through_the_proxy() {
    with_late_writes(IbgdaMode::Proxy, assert_kernels_keep_order);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_host_windows_signals_follow_late_writes_and_never_go_back() {
    with_late_writes(IbgdaMode::Proxy, |group| {
        let (peer, mut window) = (1 - group.rank(), group.window::<u64>(64, 2).unwrap());
        for round in 1..=4 {
            window.put_signal(peer, 0, &[round; 64], 0, round).unwrap();
            window.wait(peer, 0, round).unwrap();
            let mut arrived = [0; 64];
            window.read(0, &mut arrived).unwrap();
            assert_eq!(arrived, [round; 64]);
            window.flush().and_then(|()| group.barrier()).unwrap();
        }
        (1..=3).for_each(|value| window.signal(peer, 1, value).unwrap());
        window.flush().and_then(|()| group.barrier()).unwrap();
        assert_eq!(window.wait(peer, 1, 0).unwrap(), 3);
    });
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn ibverbs_needs_no_order_among_writes() {
    on_cards([2, 1, 0], &[], |config| {
        let mut world = tenon::connect(common::with(config, "transport=ibverbs")).unwrap();
        let (me, peer) = (world.rank(), 1 - world.rank());
        // Inline, through the ring, and round the ring more than once.
        for len in [1, 5000, 400_000] {
            let values = |rank: usize, round: usize| -> Vec<u32> {
                (0..len).map(|index| (index * 16 + round * 2 + rank) as u32).collect()
            };
            let (mut plain, mut registered) = (vec![0; len], world.alloc::<u32>(2 * len).unwrap());
            let mut window = world.window::<u32>(2 * len, 1).unwrap();
            for round in 1..8 {
                let (mine, theirs) = (values(me, round), values(peer, round));
                world.send_recv(&mine, peer, &mut plain, peer, 0).unwrap();
                assert!(plain == theirs, "a message of {len}");

                let (source, target) = registered.split_at_mut(len);
                source.copy_from_slice(&mine);
                world.send_recv(&*source, peer, target, peer, 0).unwrap();
                assert!(*target == theirs, "a message of {len} in registered memory");

                window.write(len, &mine).unwrap();
                window.put_signal(peer, 0, len..2 * len, 0, round as u64).unwrap();
                window.wait(peer, 0, round as u64).unwrap();
                window.read(0, &mut plain).unwrap();
                assert!(plain == theirs, "a put of {len}");
                window.flush().and_then(|()| world.barrier()).unwrap();
            }
        }
    });
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn many_warps_share_one_queue_past_the_wrap() {
    let work = in_group(|group| flood(group, 8, [16 * 700, 3, 16]).unwrap());
    let Some(report) = on_cards([2, 1, 0], &[], work) else { return };
    report.assert_queues(2, |requests, _| requests > WRAP);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn puts_wait_for_room_in_a_full_ring() {
    let work = in_group(|group| flood(group, 2, [1024 * 400, 1, 1024]).unwrap());
    let Some(report) = on_cards([2, 1, 2], &[("STAND_IN_CARD_STALL", "200")], work) else { return };
    report.assert_queues(2, |requests, deepest| requests > 3 * 1024 && deepest >= FULL);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn dispatch_and_combine_pass_the_wrap() {
    let work = in_group(|group| MODES.iter().for_each(|&mode| exchange(group, mode, 17).unwrap()));
    let Some(report) = on_cards([2, 1, 2], &[("STAND_IN_CARD_PIECE", "32")], work) else { return };
    report.assert_queues(4, |requests, _| requests > WRAP);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn dispatch_and_combine_wait_for_room_in_a_full_ring() {
    let work = in_group(|group| MODES.iter().for_each(|&mode| exchange(group, mode, 1).unwrap()));
    let controls = [("STAND_IN_CARD_PIECE", "48"), ("STAND_IN_CARD_STALL", "200")];
    let Some(report) = on_cards([2, 1, 2], &controls, work) else { return };
    report.assert_queues(4, |requests, deepest| requests > 2 * 1024 && deepest >= FULL);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn an_error_completion_among_puts_names_the_peer_on_every_rank() {
    let work = in_group(|group| {
        assert_names_the_peer(&flood(group, 4, [16 * 200, 3, 16]).unwrap_err(), 1);
    });
    let Some(report) = on_cards([2, 2, 1], &[("STAND_IN_CARD_FAIL", "1500")], work) else { return };
    assert!(report.0.contains("failed"));
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn an_error_completion_in_dispatch_or_combine_names_the_peer_on_every_rank() {
    // Rank 0 sends tokens to rank 1 and results to rank 2. Whichever queue has more requests fails
    // first.
    let work = in_group(|group| {
        for mode in MODES {
            let error = exchange(&mut group.duplicate().unwrap(), mode, 100).unwrap_err();
            assert_names_the_peer(
                &error,
                if error.to_string().contains("to rank 1") { 1 } else { 2 },
            );
        }
    });
    let Some(report) = on_cards([3, 2, 1], &[("STAND_IN_CARD_FAIL", "20")], work) else { return };
    assert!(report.0.contains("failed"));
}

/// Checks that no rank gets a channel if rank 0 has `control`.
fn assert_no_channel(control: (&str, &str), kind: ErrorKind, words: &[&str]) {
    let work = in_group(|group| {
        let error = Channel::new(group, &Gpu::open(0).unwrap(), 64, 1).unwrap_err();
        assert_error(&error, kind, &[words, &[PROXY]].concat());
    });
    on_cards([2, 2, 1], &[control], work);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_damaged_test_write_fails_the_set_up() {
    let words = ["the test write from rank 0 arrived damaged"];
    assert_no_channel(("STAND_IN_CARD_SPOIL", "corrupt"), ErrorKind::Transport, &words);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_lost_test_write_fails_the_set_up() {
    let words = ["the test write from rank 0 did not arrive", "on the path from ", ":1 (fd00::"];
    assert_no_channel(("STAND_IN_CARD_SPOIL", "drop"), ErrorKind::Transport, &words);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_refused_test_write_fails_the_set_up() {
    let words = ["the test write to rank 1 failed", "remote access error"];
    assert_no_channel(("STAND_IN_CARD_FAIL", "1"), ErrorKind::Transport, &words);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_doorbell_that_cannot_be_mapped_is_named() {
    let words = ["cannot map the card's doorbell", "PeerMappingOverride"];
    assert_no_channel(("STAND_IN_NO_IO_MEMORY", "1"), ErrorKind::Unavailable, &words);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_gpu_that_may_reorder_a_cards_writes_gets_its_puts_through_the_engine() {
    let work = |config| {
        let node = format!("node=n{}", env::var("RANK").unwrap());
        let mut group = tenon::connect(common::with(config, &node)).unwrap();
        let stream = Gpu::open(0).unwrap().stream().unwrap();
        let mut numbers = stream.upload(&vec![1u32; 100_000]).unwrap();
        group.enqueue(Operation::all_reduce(stream.on(&mut numbers), Op::Sum)).unwrap();
        assert!(stream.download(&numbers).unwrap() == vec![2; 100_000]);
        assert_eq!(group.device_path(1 - group.rank()), Some(DevicePath::GpuDirect));
    };
    on_cards([2, 1, 1], &[("STAND_IN_UNORDERED", "1")], work);
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn an_rma_channel_has_no_more_queues_than_the_settings_give_and_at_least_one() {
    for mode in ["direct", "proxy"] {
        let config = format!("transport=ibgda ibgda_mode={mode} ibgda_queues=2").parse::<Config>();
        let devices = IbgdaDevice::open(&config.unwrap().settings().unwrap()).unwrap();
        // SAFETY: the block is this test's own, and no RMA channel is connected.
        let rma_provider = unsafe { devices[0].rma_provider() }.unwrap();
        let block = Memory::zeroed(4096).unwrap();
        for queues in [0, 3, usize::MAX] {
            let error = rma_provider.open(&block, &[false, true], queues, None).err().unwrap();
            assert_error(&error, ErrorKind::InvalidArgument, &["1 to 2 queues"]);
        }
    }
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_forked_child_frees_no_part_of_a_queue_pair() {
    // In a process of its own, where no other test holds a lock at the fork.
    on_cards([1, 1, 0], &[], |config| {
        let devices = IbverbsDevice::open(&config.settings().unwrap()).unwrap();
        let (domain, route) = (devices[0].nic().domain(), devices[0].nic().route());
        let capacity = Capacity { sends: 16, receives: 0, inline: 8 };
        let channel = CompletionChannel::new(domain.context()).unwrap();
        // In direct mode this part of a queue pair owns the rings, and unmaps them when dropped.
        let completions = CompletionQueue::new(&channel, 16).unwrap();
        let pair = QueuePair::reliable(domain, &completions, route.port, capacity).unwrap();
        let part = Arc::downgrade(&completions);
        drop(completions);
        // SAFETY: glibc keeps its allocator usable in the child, which needs nothing else.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            drop(pair);
            if child == 0 {
                libc::_exit(i32::from(part.strong_count() == 0));
            }
            libc::waitpid(child, &mut status, 0);
            assert_eq!((status, part.strong_count()), (0, 0));
        }
    });
}

/// Checks that direct mode refuses a card that has `control` set, and that its advice is good.
fn assert_only_the_proxy_works(control: (&str, &str), words: &[&str]) {
    on_cards([2, 1, 2], &[control], |config| {
        let error = tenon::connect(config.clone()).unwrap_err();
        assert_error(&error, ErrorKind::Unavailable, &[words, &[PROXY]].concat());
        let work =
            in_group(|group| drop(Channel::new(group, &Gpu::open(0).unwrap(), 64, 1).unwrap()));
        work(config.ibgda_mode(IbgdaMode::Proxy));
    });
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn only_the_provider_that_libibverbs_loaded_is_used() {
    let work = |group: &mut Group| {
        drop(Channel::new(group, &Gpu::open(0).unwrap(), 64, 1).unwrap());
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_mapped = |end| maps.contains(&format!("/lib{}{end}", card()));
        assert!(is_mapped("-rdmav99.so") && !is_mapped(".so"), "{maps}");
    };
    on_cards([2, 1, 0], &[], in_group(work));
}

#[test]
#[ignore = "needs a model of a card; run `cargo xtask ibgda`"]
fn a_provider_that_lacks_a_call_is_named_though_another_copy_has_it() {
    let symbol = match card().as_str() {
        "mlx5" => "mlx5dv_init_obj",
        "bnxt_re" => "bnxt_re_dv_create_qp",
        _ => "ionic_dv_get_qp",
    };
    let words = format!("/lacks-symbol/lib{}-rdmav99.so, which has no {symbol};", card());
    assert_only_the_proxy_works(("STAND_IN_CARD_LACKS", "symbol"), &[&words]);
}

/// `cargo xtask ibgda` runs these only on Broadcom's model.
mod broadcom {
    use super::*;

    #[test]
    #[ignore = "needs the model of Broadcom's card; run `cargo xtask ibgda`"]
    fn a_card_that_is_not_thor2_is_refused() {
        assert_only_the_proxy_works(("STAND_IN_CARD_PART", "1750"), &["0x1750", "only Thor2"]);
    }

    #[test]
    #[ignore = "needs the model of Broadcom's card; run `cargo xtask ibgda`"]
    fn a_thor2_without_the_table_of_packet_numbers_is_refused() {
        assert_only_the_proxy_works(("STAND_IN_CARD_LACKS", "msn-table"), &["MSN table"]);
    }

    #[test]
    #[ignore = "needs the model of Broadcom's card; run `cargo xtask ibgda`"]
    fn a_thor2_with_requests_of_fixed_size_is_refused() {
        assert_only_the_proxy_works(("STAND_IN_CARD_LACKS", "variable-size"), &["128 bytes"]);
    }
}
