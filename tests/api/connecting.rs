//! Choosing transports, and the errors for a config that cannot work.

use tenon::testkit::threads;
use tenon::{Config, ErrorKind, Group, Op, Registry};

use crate::common::{assert_error, with, world_of};

fn failure(config: &str) -> tenon::Error {
    config.parse().and_then(tenon::connect).unwrap_err()
}

#[test]
fn with_no_settings_a_program_is_a_world_of_one() {
    let mut world = tenon::connect(Config::new()).unwrap();
    let mut values = [3.0f32];
    world.all_reduce(&mut values, Op::Average).unwrap();
    assert_eq!((world.rank(), world.size(), values), (0, 1, [3.0]));
}

#[test]
fn a_misspelt_name_is_refused_with_those_that_exist() {
    assert_error(&failure("transport=tpc"), ErrorKind::UnknownTransport, &["tpc", "shm, tcp"]);
    assert_error(&failure("transprot=tcp"), ErrorKind::Config, &["transprot", "transport"]);
    assert_error(&failure("interface=eht0"), ErrorKind::Config, &["eht0", "lo"]);
    assert_error(&failure("algorithm=rign"), ErrorKind::Config, &["rign", "ring"]);
}

#[test]
fn unknown_unbuilt_and_unusable_transports_are_three_errors() {
    let tcp_only = Registry::new().with_rails("tcp", tenon_transport_tcp::TcpDevice::open);
    let error = Group::connect(Config::new().transport("ibgda"), &tcp_only).unwrap_err();
    assert_error(&error, ErrorKind::NotBuiltIn, &["ibgda", "tcp"]);
    let refuses = |_: &_| {
        Err::<tenon_transport_tcp::TcpDevice, _>(tenon::Error::new(
            ErrorKind::Unavailable,
            "no card",
        ))
    };
    let registry: Registry = tenon::registry().with("Pigeon", refuses);
    let error = Group::connect(Config::new().transport("PIGEON"), &registry).unwrap_err();
    assert_error(&error, ErrorKind::Unavailable, &["pigeon", "no card"]);
    let world = Group::connect(Config::new().transport("pigeon,tcp"), &registry).unwrap();
    assert_eq!(world.transport(0), Some("tcp"));
}

#[test]
fn each_pair_takes_the_first_transport_that_reaches() {
    for transport in ["shm,tcp", "auto"] {
        world_of(
            3,
            |rank| format!("transport={transport} node={}", rank / 2),
            |mut world| {
                world.all_to_all(&[0u8; 3], &mut [0; 3]).unwrap();
                let routes: Vec<_> =
                    world.traffic().into_iter().map(|t| (t.peer, t.transport)).collect();
                let due =
                    [[(1, "shm"), (2, "tcp")], [(0, "shm"), (2, "tcp")], [(0, "tcp"), (1, "tcp")]];
                assert_eq!(routes, due[world.rank()].map(|(peer, name)| (peer, name.to_owned())));
            },
        );
    }
}

#[test]
fn one_named_transport_never_falls_back() {
    let connect = |rank, config| {
        tenon::connect(with(config, &format!("transport=shm node={rank}"))).unwrap_err()
    };
    for error in threads(2, &Config::new(), connect) {
        assert_error(&error, ErrorKind::Unavailable, &["rank 0", "cannot reach rank 1", "shm,tcp"]);
    }
}

#[test]
fn ranks_that_cannot_form_a_job_all_hear_why() {
    let cases: [(&str, &[&str]); 4] = [
        ("rank=1", &["rank 1"]),
        ("size=4", &["3", "4"]),
        ("rank=7", &["7", "3"]),
        ("transport=tpc", &["tpc"]),
    ];
    for (oddity, words) in cases {
        let connect = |rank, config| {
            tenon::connect(with(config, if rank == 2 { oddity } else { "" })).unwrap_err()
        };
        for error in threads(3, &Config::new(), connect) {
            assert_ne!(error.kind(), ErrorKind::Timeout, "{error}");
            assert_error(&error, error.kind(), words);
        }
    }
}
