//! Replacements that start on other hosts than the job's ranks, and jobs on separate hosts that merge.

use crate::common::healing::played_a_rank;
use crate::common::network::{Family, Network};
use crate::side_by_side;

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn replacements_find_the_job_even_when_no_rank_is_left_on_the_stores_host() {
    if played_a_rank() {
        return;
    }
    side_by_side([(Family::V4, "192.0.2.1"), (Family::V6, "[2001:db8::1]")], |(family, host)| {
        let network = Network::of(&[family; 4]);
        let settings = format!("store=tcp://{host}:5000 secret=s");
        let mut job = network.start(&[0, 1, 2], "", &settings);
        job.expect(0..3, "[0, 1, 2] new []");
        // Rank 0 comes back on the store's host, and each of the others moves to a spare one.
        for victims in [&[1][..], &[0], &[0, 2]] {
            job.cycle(3, victims, |job, rank| {
                job.spawn(rank, "", &settings, network.program(if rank == 0 { 0 } else { 3 }));
            });
        }
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn replacements_of_all_the_first_ranks_start_no_second_job_beside_a_rank_on_another_host() {
    if played_a_rank() {
        return;
    }
    let network = Network::of(&[Family::V4; 2]);
    let settings = "store=tcp://192.0.2.1:5000";
    let mut job = network.start(&[0, 0], "", settings);
    job.expect(0..2, "[0, 1] new []");
    job.spawn(2, "", &format!("{settings} join=on"), network.program(1));
    job.order(&[0, 1], "grow 60000", "[0, 1, 2] new [2]");
    job.expect([2], "[0, 1, 2] new [2]");
    for _ in 0..3 {
        job.cycle(3, &[0, 1], |job, rank| job.spawn(rank, "", settings, network.program(0)));
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_rank_whose_host_is_cut_off_is_replaced_and_stays_out_when_it_returns() {
    if played_a_rank() {
        return;
    }
    let network = Network::of(&[Family::V4; 4]);
    let settings = "store=tcp://192.0.2.1:5000 heartbeat=2s";
    let mut job = network.start(&[0, 1, 2], "", settings);
    job.expect(0..3, "[0, 1, 2] new []");
    network.cut_off(2);
    job.spawn(3, "", &format!("{settings} rank=2"), network.program(3));
    job.order(&[0, 1], "work", "RankFailed");
    job.order(&[0, 1], "shrink", "[0, 1]");
    job.order(&[0, 1], "grow 60000", "[0, 1, 2] new [2]");
    job.expect([3], "[0, 1, 2] new [2]");
    network.heal();
    job.order(&[2], "shrink", "Fenced");
    job.order(&[0, 1, 3], "work", "[0, 1, 2] new [2]");
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn jobs_on_separate_hosts_merge() {
    if played_a_rank() {
        return;
    }
    let network = Network::of(&[Family::V4; 3]);
    let first = network.start(&[0, 1], "", "store=tcp://192.0.2.1:5000");
    let second = network.start(&[2, 2], "", "store=tcp://192.0.2.3:5000");
    let jobs = [(&first, "first"), (&second, "second")];
    jobs.iter().for_each(|(job, _)| job.expect(0..2, "[0, 1] new []"));
    for order in ["merge SIDE store=tcp://192.0.2.1:5001", "work"] {
        for (job, side) in jobs {
            (0..2).for_each(|rank| job.tell(rank, &order.replace("SIDE", side)));
        }
        jobs.iter().for_each(|(job, _)| job.expect(0..2, "[0, 1, 2, 3] new []"));
    }
}
