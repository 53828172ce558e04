//! Property tests of the protocol, and its answers to a peer that breaks it.

use std::mem::take;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tenon_transport_core::Error;

use super::side::{EAGER_LIMIT, PROOF, UNEXPECTED_LIMIT, frame};
use super::*;
use crate::protocol::MAX_WAITING;
use crate::wire::{GroupId, HEADER, Header, Kind, MAX_PAYLOAD, RankSet, Stamp};

const SMALL: Message = Message { tag: 0, collective: false, len: 64 };
const LARGE: Message = Message { tag: 0, collective: true, len: 300 };
/// Reads in the longest pieces.
const QUICKLY: u64 = 6;

/// Lets two sides talk until both are quiet, and returns what the sender said.
fn exchange(sender: &mut Side, receiver: &mut Side) -> Vec<u8> {
    let mut record = Vec::new();
    loop {
        sender.feed(&take(&mut receiver.pair.outgoing)).unwrap();
        record.extend(&sender.pair.outgoing);
        receiver.feed(&take(&mut sender.pair.outgoing)).unwrap();
        if receiver.pair.outgoing.is_empty() {
            return record;
        }
    }
}

#[track_caller]
fn refused(mut side: Side, stream: &[u8], complaint: &str) {
    let error = side.feed(stream).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Protocol && error.to_string().contains(complaint),
        "{error}"
    );
}

#[test]
fn a_stream_must_open_with_one_valid_hello() {
    let hello = |proof: &[u8]| frame(Header::new(Kind::Hello), proof);
    refused(Side::new(0), &frame(Header::new(Kind::Nop), &[]), "Nop out of turn");
    refused(Side::new(0), &hello(&[0; 32]), "no valid proof");
    refused(Side::new(0), &hello(&PROOF[..31]), "no valid proof");
    refused(Side::authenticated(0), &hello(&PROOF), "Hello out of turn");
}

#[test]
fn an_oversized_frame_is_refused_before_its_payload() {
    for kind in [Kind::Eager, Kind::Data, Kind::Put, Kind::Share, Kind::Rts] {
        let mut header = Message { len: MAX_PAYLOAD + 1, ..SMALL }.header(kind);
        header.payload = header.len as u32;
        refused(Side::authenticated(0), bytemuck::bytes_of(&header), "with 1048577 bytes");
    }
}

#[test]
fn what_awaits_a_match_is_kept_up_to_its_limit_and_no_further() {
    let eager = frame(SMALL.header(Kind::Eager), &SMALL.bytes());
    for (frame, limit, complaint) in [
        (eager, UNEXPECTED_LIMIT / (HEADER + SMALL.len), "without credit"),
        (frame(LARGE.header(Kind::Rts), &[]), MAX_WAITING, "unmatched requests to send"),
        (frame(LARGE.header(Kind::Cts), &[]), MAX_WAITING, "CTS frames for messages not sent"),
    ] {
        let mut side = Side::authenticated(QUICKLY);
        side.feed(&frame.repeat(limit)).unwrap();
        refused(side, &frame, complaint);
    }
}

#[test]
fn credit_that_was_never_paid_cannot_be_given_back() {
    let mut header = Header::new(Kind::Nop);
    header.credit = 1;
    refused(Side::authenticated(0), &frame(header, &[]), "more credit");
}

#[test]
fn a_piece_must_fit_its_message_and_split_no_element() {
    for lens in [&[0][..], &[13], &[296, 8]] {
        let mut side = Side::authenticated(0);
        side.receive(LARGE);
        let data = Message { tag: 1, ..LARGE }.header(Kind::Data);
        let stream: Vec<_> = lens.iter().flat_map(|&len| frame(data, &vec![0; len])).collect();
        refused(side, &stream, "of a message that lacked");
    }
}

fn any_message() -> impl Strategy<Value = Message> {
    let len = prop_oneof![0..9usize, EAGER_LIMIT - 1..EAGER_LIMIT + 2, 0..700usize];
    (0..4u64, any::<bool>(), len).prop_map(|(tag, collective, len)| Message {
        tag,
        collective,
        len,
    })
}

/// As in a plan, no two messages of a collective share a tag.
fn any_messages() -> impl Strategy<Value = Vec<Message>> {
    vec(any_message(), 1..12).prop_map(|mut messages| {
        let collective = messages.iter_mut().filter(|message| message.collective);
        collective.zip(0..).for_each(|(message, tag)| message.tag = tag);
        messages
    })
}

/// A frame that is well formed, so that it reaches the link's state, but is sent for no reason.
fn any_frame() -> impl Strategy<Value = Vec<u8>> {
    use Kind::*;
    let kind = select(
        &[
            Eager, Rts, Rts, Cts, Cts, Data, Data, Nop, Put, Signal, Placed, WindowKey, Revoke,
            Revoked, Withdraw, Withdrawn,
        ][..],
    );
    let len = || select(&[0, 1, 5, 8, 9, 64, 296, 300][..]);
    (kind, 0..12u64, any::<bool>(), len(), len()).prop_map(|(kind, tag, collective, len, piece)| {
        let payload = match kind {
            Eager | Put | Placed | WindowKey => len,
            Cts => piece.min(64),
            Data => len.min(piece),
            _ => 0,
        };
        frame(Message { tag, collective, len }.header(kind), &vec![1; payload])
    })
}

fn any_control_message() -> impl Strategy<Value = Vec<u8>> {
    let parts = (vec(any::<u8>(), 0..40), "\\PC{0,20}", vec(0..300usize, 0..4), 0..5usize);
    parts.prop_map(|(address, text, ranks, which)| {
        let (group, members) = (GroupId::WORLD, RankSet::of(ranks.clone()));
        let error = Error::new(ErrorKind::Aborted, text).blaming(ranks.clone());
        let messages = [
            ControlMessage::Address { address, nonce: [9; 16] },
            ControlMessage::Stalled {
                group,
                calls: vec![Stamp::default(); ranks.len()],
                device_calls: Some(1),
            },
            ControlMessage::GroupFailed { group, members, error: error.clone() },
            ControlMessage::Abort { error },
            ControlMessage::Leaving,
        ];
        messages[which].encode()
    })
}

fn damage(mut bytes: Vec<u8>, changes: Vec<(Index, u8)>) -> Vec<u8> {
    changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
    bytes
}

proptest! {
    #![proptest_config(tenon_test_support::seeded(2000))]

    #[test]
    fn messages_arrive_intact_however_the_stream_is_split_and_whichever_side_is_first(
        messages in any_messages(),
        turns in vec(any::<(bool, bool)>(), 0..24),
        seeds: (u64, u64),
    ) {
        let (mut sender, mut receiver) = (Side::new(seeds.0), Side::new(seeds.1));
        let (mut sends, mut receives) = (messages.iter(), messages.iter());
        for (sends_next, talk) in turns {
            if sends_next && let Some(&message) = sends.next() {
                sender.send(message);
            } else if let Some(&message) = receives.next() {
                receiver.receive(message);
            }
            if talk {
                exchange(&mut sender, &mut receiver);
            }
        }
        sends.for_each(|&message| _ = sender.send(message));
        receives.for_each(|&message| receiver.receive(message));
        exchange(&mut sender, &mut receiver);
        let sent: Vec<_> = messages.iter().map(|message| message.bytes()).collect();
        prop_assert_eq!(&sender.completed(), &sent);
        prop_assert_eq!(&receiver.completed(), &sent);
    }

    #[test]
    fn a_send_is_either_withdrawn_or_delivered_and_the_others_keep_their_order(
        turns in vec((0..4u8, any::<Index>(), any::<bool>()), 0..60),
        seeds: (u64, u64),
    ) {
        const LONGEST: usize = 400;
        let (mut sender, mut receiver) = (Side::new(seeds.0), Side::new(seeds.1));
        // All share one envelope, and are told apart by their lengths.
        let message = |len| Message { len, ..SMALL };
        let (mut sends, mut asked, mut receives) = (Vec::new(), Vec::new(), 0);
        for (turn, (action, pick, talk)) in turns.into_iter().enumerate() {
            if action < 2 {
                let len = 1 + turn + 300 * usize::from(pick.index(4) > 0);
                sends.push((len, sender.send(message(len))));
            } else if action == 2 {
                receiver.receive(message(LONGEST));
                receives += 1;
            } else if !sends.is_empty() && let &(len, Some(ordinal)) = pick.get(&sends) {
                sender.withdraw(message(len), ordinal);
                asked.push(len);
            }
            if talk {
                exchange(&mut sender, &mut receiver);
            }
        }
        (receives..sends.len()).for_each(|_| receiver.receive(message(LONGEST)));
        exchange(&mut sender, &mut receiver);
        prop_assert_eq!(sender.open_transfers(), 0);
        let (mut sent, received) = (sender.completed(), receiver.completed());
        let is_sent = |len| sent.iter().any(|bytes| bytes.len() == len);
        prop_assert!(sends.iter().all(|&(len, _)| is_sent(len) || asked.contains(&len)));
        sent.iter_mut().for_each(|bytes| bytes.resize(LONGEST, 0));
        prop_assert_eq!(sent, received);
    }

    #[test]
    fn a_damaged_stream_is_read_or_is_a_protocol_error(
        messages in any_messages(),
        changes in vec(any::<(Index, u8)>(), 1..4),
        seed: u64,
    ) {
        let [mut sender, mut receiver, mut victim] = [QUICKLY, QUICKLY, seed].map(Side::new);
        for message in messages {
            sender.send(message);
            receiver.receive(message);
            victim.receive(message);
        }
        if let Err(error) = victim.feed(&damage(exchange(&mut sender, &mut receiver), changes)) {
            prop_assert_eq!(error.kind(), ErrorKind::Protocol);
        }
    }

    #[test]
    fn frames_in_any_order_and_then_noise_are_read_or_are_a_protocol_error(
        seed: [u8; 8],
        stream in vec(any_frame(), 0..24),
        noise in vec(any::<u8>(), 0..200),
    ) {
        frames(&[&seed[..], &stream.concat(), &noise].concat());
    }

    #[test]
    fn a_control_message_is_read_back_only_when_it_is_whole(bytes in any_control_message()) {
        prop_assert!((0..bytes.len()).all(|cut| ControlMessage::decode(&bytes[..cut]).is_none()));
        prop_assert_eq!(ControlMessage::decode(&bytes).unwrap().encode(), bytes);
    }

    #[test]
    fn a_damaged_control_message_is_refused_or_can_be_passed_on(
        bytes in any_control_message(),
        changes in vec(any::<(Index, u8)>(), 1..8),
    ) {
        notice(&damage(bytes, changes));
    }
}
