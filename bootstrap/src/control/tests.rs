//! The control plane on real sockets, with ranks as threads.

use std::net::SocketAddr;
use std::sync::MutexGuard;
use std::sync::mpsc::{Receiver, channel};

use super::*;
use crate::config::Config;
use crate::rendezvous::tests::{job, join, stray_connections, together};

const TIMEOUT: Duration = Duration::from_secs(10);
const HEARTBEAT: Duration = Duration::from_millis(800);

struct Rank {
    control: Control,
    woken: Receiver<()>,
    address: SocketAddr,
}

fn world(configs: Vec<Config>) -> Vec<Rank> {
    together(configs, |config| {
        let (rendezvous, (wake, woken)) = (join(config).unwrap(), channel());
        let address = rendezvous.members().get(rendezvous.settings().rank()).unwrap().addresses[0];
        let control =
            rendezvous.into_control(Box::new(move || wake.send(()).unwrap_or(()))).unwrap();
        Rank { control, woken, address }
    })
}

impl Rank {
    /// The next events, of which there are at least `count`. It looks only when it is woken.
    fn hear(&self, count: usize) -> Vec<Event> {
        let mut events = Vec::new();
        while events.len() < count {
            self.woken.recv_timeout(TIMEOUT).unwrap_or_else(|_| panic!("heard only {events:?}"));
            self.control.take_events(&mut events);
        }
        events
    }

    fn heard(&self, count: usize) -> Vec<String> {
        self.hear(count).iter().map(summary).collect()
    }

    fn has_no_news(&self) -> bool {
        let mut events = Vec::new();
        self.control.take_events(&mut events);
        events.is_empty()
    }

    /// Closes every socket with no goodbye, as the kernel does for a process that is killed.
    fn crash(&self) {
        lock(&self.control.shared.state).sockets = None;
    }

    /// Holds the thread still, as a stop signal does.
    fn freeze(&self) -> MutexGuard<'_, State> {
        lock(&self.control.shared.state)
    }
}

pub(super) fn summary(event: &Event) -> String {
    match event {
        Event::Message { from, payload } => format!("{from}: {}", payload.escape_ascii()),
        Event::Left { rank, .. } => format!("{rank} left"),
        Event::Failed { rank, dead, error } => {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankFailed, &[*rank][..]));
            format!("{rank} {}", if *dead { "died" } else { "given up" })
        }
        Event::Fenced { error } => {
            assert_eq!(error.kind(), ErrorKind::Fenced);
            "fenced".into()
        }
    }
}

fn all_but(ranks: &[Rank], absent: usize) -> impl Iterator<Item = &Rank> {
    ranks.iter().enumerate().filter(move |(rank, _)| *rank != absent).map(|(_, rank)| rank)
}

#[test]
fn messages_keep_their_order_when_unlinked_ranks_dial_each_other_at_once() {
    let ranks = world(job(8));
    let payload =
        |number: usize| vec![number as u8; if number.is_multiple_of(2) { MAX_PAYLOAD } else { 1 }];
    together(vec![(&ranks[0].control, 3), (&ranks[3].control, 0)], |(control, to)| {
        (0..200).for_each(|number| control.send(to, &payload(number)));
    });
    for (rank, peer) in [(0, 3), (3, 0)] {
        for (number, event) in ranks[rank].hear(200).into_iter().enumerate() {
            let expected = (peer, payload(number));
            assert!(
                matches!(event, Event::Message { from, payload } if (from, &payload) == (expected.0, &expected.1))
            );
        }
    }
}

#[test]
fn a_message_to_an_unlinked_rank_arrives_though_the_sender_leaves_at_once() {
    let ranks = world(job(8));
    ranks[0].control.send(3, b"bye");
    ranks[0].control.leave();
    ranks[0].control.leave();
    assert_eq!(ranks[3].heard(2), ["0: bye", "0 left"]);
    assert_eq!(ranks[1].heard(1), ["0 left"]);
    assert!(ranks[5].has_no_news());
}

#[test]
fn a_flood_precedes_the_death_of_its_origin_on_every_rank() {
    for victim in [0, 7] {
        let ranks = world(job(12));
        ranks[victim].control.flood(b"last words");
        ranks[victim].crash();
        for rank in all_but(&ranks, victim) {
            assert_eq!(rank.heard(2), [format!("{victim}: last words"), format!("{victim} died")]);
        }
        assert!(all_but(&ranks, victim).all(Rank::has_no_news));
    }
}

#[test]
fn a_death_is_reported_with_the_ranks_host_and_process() {
    let ranks = world(job(2));
    ranks[1].crash();
    let Event::Failed { error, .. } = &ranks[0].hear(1)[0] else { panic!("not a failure") };
    assert!(error.to_string().starts_with("rank 1 (node-1, pid "), "{error}");
}

#[test]
fn an_unlinked_rank_that_has_gone_is_reported_as_left_and_only_to_the_caller() {
    let ranks = world(job(8));
    ranks[3].control.leave();
    ranks[0].control.send(3, b"anyone?");
    assert_eq!(ranks[0].heard(1), ["3 left"]);
    assert!(ranks[6].has_no_news());
}

#[test]
fn a_stopped_rank_is_given_up_and_finds_itself_fenced_when_it_resumes() {
    let ranks = world(job(4).into_iter().map(|config| config.heartbeat(HEARTBEAT)).collect());
    let frozen = ranks[2].freeze();
    for rank in all_but(&ranks, 2) {
        assert_eq!(rank.heard(1), ["2 given up"]);
    }
    drop(frozen);
    assert_eq!(ranks[2].heard(1), ["fenced"]);

    ranks[2].control.flood(b"still here");
    ranks[2].crash();
    ranks[0].control.flood(b"carry on");
    assert_eq!([ranks[1].heard(1), ranks[3].heard(1)], [["0: carry on"]; 2]);
}

#[test]
fn idle_ranks_stay_alive_even_when_their_limits_differ() {
    let mut configs = job(3);
    configs[1] = configs[1].clone().heartbeat(HEARTBEAT);
    let ranks = world(configs);
    thread::sleep(2 * HEARTBEAT);
    assert!(ranks.iter().all(Rank::has_no_news));
}

#[test]
fn leaving_does_not_wait_long_for_a_stopped_rank() {
    let ranks = world(job(2));
    let (frozen, started) = (ranks[1].freeze(), Instant::now());
    ranks[0].control.leave();
    assert!(started.elapsed() < TIMEOUT);
    drop(frozen);
    assert_eq!(ranks[1].heard(1), ["0 left"]);
}

#[test]
fn stray_connections_disturb_nothing() {
    let ranks = world(job(8));
    let _strays = stray_connections(ranks[3].address);
    ranks[0].control.send(3, b"hello");
    assert_eq!(ranks[3].heard(1), ["0: hello"]);
    assert!(ranks.iter().all(Rank::has_no_news));
}
