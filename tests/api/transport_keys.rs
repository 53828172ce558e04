//! A transport's own keys work as Tenon's do.

use std::env;
use std::process::Command;

use tenon::testkit::threads;
use tenon::transport::{Key, keys, parse};
use tenon::{Config, Error, ErrorKind, Result};

use crate::common::processes::{Job, as_unconnected_rank, report};
use crate::common::{assert_error, with};

keys! {
    static FLOCK: Key<u8> =
        Key::new("pigeon_flock", 1, |text| parse::integer(text, 1..=12)).same_on_all_ranks();

    /// Its parser does not trim the text, and ranks may differ in it.
    static LOFT: Key<u32> =
        Key::new("pigeon_loft", 7, |text| text.parse().map_err(|_| "expected a number".into()));

    /// Two transports declare this name, with different ranges.
    static SPEED: Key<u8> = Key::new("bird_speed", 2, |text| parse::integer(text, 1..=5));
    static OTHER_SPEED: Key<u8> = Key::new("bird_speed", 3, |text| parse::integer(text, 2..=9));
}

fn value<T: Clone>(config: Config, key: &Key<T>) -> T {
    config.settings().unwrap().get(key)
}

fn refusal(text: &str) -> Error {
    text.parse::<Config>().unwrap_err()
}

/// Connects one rank for each entry of `settings`.
fn connect(settings: &[&str]) -> Vec<Result<()>> {
    threads(settings.len(), &Config::new(), |rank, config| {
        tenon::connect(with(config, settings[rank])).map(drop)
    })
}

#[test]
fn a_key_is_set_in_a_string_by_name_or_on_the_builder() {
    assert_eq!(value(Config::new(), &FLOCK), 1);
    assert_eq!(value("timeout=5s Pigeon_Flock='3'".parse().unwrap(), &FLOCK), 3);
    assert_eq!(value(Config::new().set("pigeon_flock", "4").unwrap(), &FLOCK), 4);
    assert_eq!(value(Config::new().with_key(&FLOCK, 5), &FLOCK), 5);
}

#[test]
fn the_later_of_two_values_wins() {
    let config: Config = "pigeon_flock=2 pigeon_flock=3".parse().unwrap();
    assert_eq!(value(config.clone(), &FLOCK), 3);
    assert_eq!(value(config.with_key(&FLOCK, 4), &FLOCK), 4);
}

#[test]
fn a_parser_is_given_the_value_without_the_white_space_around_it() {
    assert_eq!(value(Config::new().set("pigeon_loft", " 9\r").unwrap(), &LOFT), 9);
}

#[test]
fn a_variable_wins_over_the_default_and_loses_to_code() {
    if let Some((config, _)) = as_unconnected_rank() {
        return match config.settings() {
            Ok(settings) => report(format_args!("flock {}", settings.get(&FLOCK))),
            Err(error) => report(error),
        };
    }
    for (name, text, code, expected) in [
        ("TENON_PIGEON_FLOCK", "3", "", "flock 3"),
        ("TENON_PIGEON_FLOCK", "", "", "flock 1"),
        ("TENON_PIGEON_FLOCK", "3", "pigeon_flock=4", "flock 4"),
        ("TENON_PIGEON_FLOCK", "13", "pigeon_flock=4", "flock 4"),
        ("TENON_PIGEON_FLOCK", "13", "", "TENON_PIGEON_FLOCK: bad pigeon_flock `13`"),
        ("TENON_PIGEON_FLOK", "3", "", "did you mean `TENON_PIGEON_FLOCK`?"),
        ("TENON_RNAK", "0", "", ", TENON_PIGEON_FLOCK, TENON_PIGEON_LOFT"),
    ] {
        let program = |_| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.env(name, text);
            command
        };
        let line = Job::start_with(1, "settings", |_| code.into(), program).line(0);
        assert!(line.contains(expected), "{name}={text} with {code:?}: {line}");
    }
}

#[test]
fn the_error_for_a_misspelt_key_guesses_and_lists_declared_keys() {
    assert_error(&refusal("pigeon_flok=3"), ErrorKind::Config, &["did you mean `pigeon_flock`?"]);
    let error = refusal("colour=grey");
    assert_error(&error, ErrorKind::Config, &["timeout", "pigeon_flock, pigeon_loft"]);
    assert_eq!(error.to_string().matches("bird_speed").count(), 1, "{error}");
}

#[test]
fn a_bad_value_is_refused_when_it_is_parsed() {
    let words = ["bad pigeon_flock `13`", "from 1 to 12"];
    assert_error(&refusal("pigeon_flock=13"), ErrorKind::Config, &words);
    assert_error(&Config::new().set("pigeon_flock", "13").unwrap_err(), ErrorKind::Config, &words);
}

#[test]
fn a_bad_value_on_the_builder_fails_connect_on_every_rank() {
    threads(2, &Config::new(), |rank, config| {
        let error = tenon::connect(config.with_key(&FLOCK, [1, 13][rank])).unwrap_err();
        assert_error(&error, ErrorKind::Config, &["bad pigeon_flock `13`", "from 1 to 12"]);
    });
}

#[test]
fn a_key_that_was_not_declared_is_refused_and_not_ignored() {
    static FORGOTTEN: Key<bool> = Key::new("pigeon_ringed", false, parse::boolean);
    let error = tenon::connect(Config::new().with_key(&FORGOTTEN, true)).unwrap_err();
    assert_error(&error, ErrorKind::Config, &["`pigeon_ringed` is not declared", "`keys!`"]);
}

#[test]
fn a_name_that_is_declared_twice_takes_only_values_that_suit_both() {
    assert_error(&refusal("bird_speed=1"), ErrorKind::Config, &["from 2 to 9"]);
    assert_error(&refusal("bird_speed=6"), ErrorKind::Config, &["from 1 to 5"]);
    for (text, expected) in [("", [2, 3]), ("bird_speed=4", [4, 4])] {
        let settings = text.parse::<Config>().unwrap().settings().unwrap();
        assert_eq!([settings.get(&SPEED), settings.get(&OTHER_SPEED)], expected);
    }
}

#[test]
fn ranks_that_differ_in_a_shared_key_are_all_shown_both_values() {
    for (settings, values) in [
        (["pigeon_flock=2", "pigeon_flock=2", "pigeon_flock=3"], ["flock=2", "flock=3"]),
        (["", "", "pigeon_flock=3"], ["pigeon_flock=1", "pigeon_flock=3"]),
        (["", "", "ibgda_mode=direct"], ["ibgda_mode=proxy,", "ibgda_mode=direct;"]),
        (["", "", "ibgda_queues=2"], ["ibgda_queues=1,", "ibgda_queues=2;"]),
    ] {
        for error in connect(&settings).into_iter().map(Result::unwrap_err) {
            assert_error(&error, ErrorKind::Rendezvous, &values);
            assert_eq!(error.ranks(), [2]);
        }
    }
}

#[test]
fn ranks_compare_values_and_not_their_spelling() {
    for settings in [
        ["", "pigeon_flock=1"],
        ["pigeon_flock=03", "pigeon_flock=3"],
        ["ibgda_mode=Direct", "ibgda_mode=direct"],
    ] {
        connect(&settings).into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn ranks_may_differ_in_any_other_key() {
    connect(&["pigeon_loft=1 gid_index=1", "pigeon_loft=2"]).into_iter().for_each(Result::unwrap);
}

#[test]
fn the_rdma_keys_are_checked_when_a_string_is_parsed() {
    for (text, hint) in [
        ("gid_index=256", "from 0 to 255"),
        ("traffic_class=256", "from 0 to 255"),
        ("service_level=16", "from 0 to 15"),
        ("ibgda_mode=dirct", "did you mean `direct`?"),
        ("ibgda_queues=0", "from 1 to 16"),
    ] {
        assert_error(&refusal(text), ErrorKind::Config, &[hint]);
    }
    let config: Config = "gid_index=255 service_level=15 ibgda_mode=Direct".parse().unwrap();
    let settings = config.settings().unwrap();
    assert_eq!((settings.gid_index(), settings.service_level()), (Some(255), 15));
}

/// `Config` declares the RDMA transports' keys as well, for builds that leave those transports out.
#[test]
#[cfg(all(feature = "ibgda", target_os = "linux"))]
fn both_declarations_of_each_rdma_key_take_the_same_values() {
    use tenon_transport_core::resolve::Declaration;

    let texts =
        (0..=256).map(|number| number.to_string()).chain(["proxy", "direct"].map(Into::into));
    let texts = Vec::from_iter(texts);
    for name in ["gid_index", "traffic_class", "service_level", "ibgda_mode", "ibgda_queues"] {
        let declared = Vec::from_iter(Declaration::all().filter(|key| key.name() == name));
        let [ours, theirs] = declared[..] else { panic!("{name} is declared as {declared:?}") };
        assert_eq!(ours.shared_value(None), theirs.shared_value(None), "the default of {name}");
        for text in &texts {
            assert_eq!(ours.check(text), theirs.check(text), "{name}={text}");
        }
    }
}
