//! The simulated network is a conforming transport, and follows its seed.

use std::io::IoSlice;
use std::time::Duration;

use tenon_testkit::{Injected, Network, Subject, conformance, pattern};
use tenon_transport_core::{Device, PairId, Registry};

conformance!(Subject::new(
    Registry::new().with("simulated", Network::new(1).opener()),
    "transport=simulated"
));

mod with_puts {
    use super::*;

    conformance!(Subject::new(
        Registry::new().with("simulated", Network::new(2).with_puts().opener()),
        "transport=simulated"
    ));
}

/// Rank 0 has three rails, of which the others use two.
mod with_puts_on_rails {
    use super::*;

    fn registry() -> Registry {
        let network = Network::new(3).with_puts();
        Registry::new().with_rails("simulated", move |settings| {
            let rails = if settings.rank() == 0 { 0..3 } else { 0..2 };
            rails.map(|rail| network.device(8 * settings.rank() + rail)).collect()
        })
    }

    conformance!(Subject::new(registry(), "transport=simulated"));
}

/// Moves a message between two devices in this thread, and returns what each read gave, and when.
fn trace(seed: u64) -> (Vec<(Duration, usize)>, Injected) {
    let network = Network::new(seed);
    let mut devices = [0, 1].map(|rank| network.device(rank).unwrap());
    let [mut sender, mut receiver] = [0, 1].map(|rank| devices[rank].pair(PairId(0)).unwrap());
    sender.connect(&receiver.address()).unwrap();
    receiver.connect(&sender.address()).unwrap();

    let message = pattern(0, 100_000);
    let (mut received, mut reads) = (vec![0; message.len()], Vec::new());
    let (mut sent, mut filled) = (0, 0);
    while filled < message.len() {
        assert!(reads.len() < 100_000, "seed {seed} stalled");
        let piece = &message[sent..message.len().min(sent + 1000)];
        sent += sender.try_send(&[IoSlice::new(piece)]).unwrap();
        devices[1].poll(&mut Vec::new()).unwrap();
        let count = receiver.try_recv(&mut received[filled..]).unwrap();
        filled += count;
        reads.push((network.now(), count));
    }
    assert!(received == message, "seed {seed} changed the bytes");
    (reads, network.injected())
}

#[test]
fn the_same_calls_get_the_same_results_from_one_seed_and_others_from_another() {
    for seed in 0..20 {
        assert!(trace(seed) == trace(seed), "seed {seed}");
        assert!(trace(seed) != trace(seed + 1), "seed {seed}");
    }
}

#[test]
fn the_clock_only_goes_forward_and_some_seeds_take_virtual_seconds() {
    let mut longest = Duration::ZERO;
    for seed in 0..100 {
        let (reads, _) = trace(seed);
        assert!(reads.is_sorted_by_key(|&(time, _)| time), "seed {seed}");
        assert!(reads.iter().all(|&(time, count)| count == 0 || time > Duration::ZERO));
        longest = longest.max(reads[reads.len() - 1].0);
    }
    assert!(longest > Duration::from_secs(10), "{longest:?}");
}
