use proptest::prelude::*;

use super::*;
use crate::store::MemoryStore;

const TORCHRUN: [(&str, &str); 4] =
    [("RANK", "1"), ("WORLD_SIZE", "4"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", "29500")];

fn resolve(text: &str, env: &[(&str, &str)]) -> Result<JobSettings, Unresolved> {
    text.parse::<Config>().unwrap().resolve(&env.iter().copied().collect())
}

fn complaint(text: &str) -> String {
    let error = text.parse::<Config>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    error.to_string()
}

#[test]
fn nothing_set_is_a_world_of_one_with_the_defaults() {
    let settings = resolve("", &[("RANK", ""), ("TENON_SIZE", ""), ("TENON_LOG", "info")]).unwrap();
    assert_eq!((settings.rank(), settings.size()), (0, 1));
    assert_eq!(settings.transports(), ["shm", "tcp"]);
    assert_eq!((settings.timeout().as_secs(), settings.heartbeat().as_secs()), (600, 60));
    assert!(settings.store().is_none() && settings.ip_interface().addresses()[0].is_loopback());
}

#[test]
fn quotes_spaces_and_letter_case_are_forgiven() {
    let text = "  TRANSPORT = \"SHM, Tcp\"\n node='Rack 7' timeout =1.5m Algorithm= Ring ";
    let settings = resolve(text, &[]).unwrap();
    assert_eq!(settings.transports(), ["shm", "tcp"]);
    assert_eq!((settings.node(), settings.algorithm()), (Some("Rack 7"), Some("ring")));
    assert_eq!(settings.timeout(), Duration::from_secs(90));
}

#[test]
fn text_from_editors_and_windows_means_the_same() {
    let read = |text, env: &[_]| {
        let settings = resolve(text, env).unwrap();
        format!("{settings:?} {:?}", settings.secret())
    };
    let plain = read("transport=shm,tcp job='a b' timeout=5s secret=s", &[]);
    for text in [
        "\u{feff}transport=shm,tcp\r\n\r\njob='a b'\r\ntimeout=5s\r\nsecret=s\r\n",
        "transport=“shm,tcp” job=‘a b’ timeout=”5s” secret=„s“",
        "transport=shm,tcp\u{a0}job\t=\t'a b' timeout='5\u{a0}s' secret=s",
        "transport=tcp job='a b' timeout=5s secret=s transport=shm,tcp",
    ] {
        assert_eq!(read(text, &[]), plain, "{text}");
    }
    let env =
        [("TENON_TRANSPORT", "shm, tcp\r"), ("TENON_JOB", "a b\r"), ("TENON_TIMEOUT", "5s\r")];
    assert_eq!(read("secret=s", &env), plain);
}

#[test]
fn marks_that_belong_to_a_value_are_kept() {
    for job in ["students'", "a\u{200c}b"] {
        assert_eq!(resolve("", &[("TENON_JOB", job)]).unwrap().job(), Some(job));
    }
    let listed = |list| format!("{:?}", resolve("", &[("TENON_TRANSPORT", list)]).unwrap());
    assert_eq!(listed("shm,\n\ttcp"), listed("shm,tcp"));
}

#[test]
fn stray_marks_never_become_part_of_a_value() {
    for (text, part) in [
        ("job=a, node=b", "only spaces between pairs"),
        ("secret=a; node=b", "only spaces between pairs"),
        ("store=file:///a,rank=0", "only spaces between pairs"),
        ("transport=shm, tcp", "unless it is quoted"),
        ("job=a”", "a quote"),
        ("job=“a\"", "closing"),
        ("store=file:///a\u{200b}", r"`file:///a\u{200b}`: it holds an invisible"),
        ("job=a \u{feff}node=b", r"`\u{feff}node`: did you mean `node`?"),
    ] {
        assert!(complaint(text).contains(part), "{}", complaint(text));
    }
    // As from a file of variables that no shell has read.
    let error = resolve("", &[("TENON_JOB", "\"a\"")]).unwrap_err().error;
    assert!(error.to_string().contains("TENON_JOB: bad job `\"a\"`: a quote"), "{error}");
    assert_eq!(resolve("job='a,'", &[]).unwrap().job(), Some("a,"));
}

#[test]
fn every_key_has_a_builder_method_that_means_the_same_as_its_text() {
    let built = (Config::new().transport("tcp").interface("127.0.0.1").rank(1).size(2))
        .store("tcp://[::1]:5000")
        .timeout(Duration::from_millis(1500))
        .heartbeat(Duration::from_millis(250))
        .node("a")
        .secret("s")
        .ports(5000..=5100)
        .job("j")
        .join(false)
        .trace("/a")
        .algorithm("auto")
        .deterministic(true)
        .accumulate("f32")
        .eager_limit(0)
        .frame_size(1 << 20)
        .segment_size(1 << 30)
        .gpu_peer_stores(false)
        .global_rank(9)
        .cards("^=mlx5_1")
        .near_gpu("1b:00.0")
        .gpudirect_level("PHB")
        .dma_buf(false)
        .gid_index(3)
        .traffic_class(106)
        .service_level(15)
        .pkey(0x8001)
        .link_timeout(Duration::from_secs(45))
        .queue_pairs(2)
        .adaptive_routing(true)
        .ibgda_mode(IbgdaMode::Direct)
        .ibgda_queues(4);
    let text = "transport=tcp interface=127.0.0.1 rank=1 size=2 store=tcp://[::1]:5000 \
                timeout=1.5s heartbeat=250ms node=a secret=s ports=5000-5100 job=j algorithm=auto \
                deterministic=on accumulate=F32 eager_limit=0 frame_size=1M segment_size=1GiB \
                gpu_peer_stores=off global_rank=9 join=off trace=/a \
                cards=^=mlx5_1 near_gpu=1b:00.0 gpudirect_level=PHB dma_buf=false \
                gid_index=3 traffic_class=106 service_level=15 ibgda_mode=direct ibgda_queues=4 \
                pkey=0x8001 link_timeout=45s queue_pairs=2 adaptive_routing=true";
    assert_eq!(built.values.len(), keys::all().count());
    let built = built.resolve(&Environment::default()).unwrap();
    assert_eq!(format!("{built:?}"), format!("{:?}", resolve(text, &[]).unwrap()));
    assert!(built.algorithm().is_none() && built.deterministic() && built.accumulate_f32());
}

#[test]
fn code_wins_over_variables_and_variables_over_the_launcher() {
    let env = [&TORCHRUN[..], &[("TENON_RANK", "2"), ("TENON_TIMEOUT", "junk")]].concat();
    let settings = resolve("timeout=5s", &env).unwrap();
    assert_eq!((settings.rank(), settings.size()), (2, 4));
    assert_eq!([settings.timeout(), settings.heartbeat()], [Duration::from_secs(5); 2]);
    assert_eq!(resolve("timeout=5s rank=3", &env).unwrap().rank(), 3);
}

#[test]
fn rank_0_serves_the_store_unless_torchruns_agent_does() {
    let store = |text, env: &[_]| resolve(text, env).unwrap().store().cloned();
    let agent = [&TORCHRUN[..], &[("TORCHELASTIC_USE_AGENT_STORE", "True")]].concat();
    assert!(matches!(store("", &TORCHRUN), Some(StoreChoice::Hosted(_))));
    assert!(matches!(store("", &agent), Some(StoreChoice::Launcher(_))));
    assert!(matches!(store("store=tcp://127.0.0.1:9", &agent), Some(StoreChoice::Hosted(_))));
}

#[test]
fn an_in_process_store_means_loopback() {
    let config = Config::new().rank(0).size(2).with_store(Arc::new(MemoryStore::new()));
    let settings = config.resolve(&Environment::default()).unwrap();
    assert!(settings.ip_interface().addresses().iter().all(|ip| ip.is_loopback()));
}

#[test]
fn partial_settings_say_what_to_set() {
    for (text, env, remedy) in [
        ("rank=0", &[][..], "WORLD_SIZE"),
        ("size=2", &[], "set `rank`"),
        ("store=tcp://127.0.0.1:9", &[], "`rank` and `size`"),
        ("rank=0 size=2", &[], "store=tcp://host:port"),
        ("", &TORCHRUN[..3], "set MASTER_PORT"),
        ("", &[("RANK", "-1")], "bad RANK `-1`"),
    ] {
        let Unresolved { error, fallback } = resolve(text, env).unwrap_err();
        assert!(error.to_string().contains(remedy) && fallback.is_none(), "{error}");
    }
}

#[test]
fn a_rank_with_a_bad_setting_can_still_find_the_others() {
    for (variable, part) in [
        (("TENON_TRANSPROT", "tcp"), "did you mean `TENON_TRANSPORT`?"),
        (("TENON_FRAME_SIZE", "2M"), "TENON_FRAME_SIZE: bad frame_size `2M`"),
        (("TENON_INTERFACE", "nope0"), "127.0.0.1 (lo"),
        (("TENON_RANK", "4"), "outside a world of size 4"),
    ] {
        let failure = resolve("", &[&TORCHRUN[..], &[variable]].concat()).unwrap_err();
        assert!(failure.error.to_string().contains(part), "{}", failure.error);
        assert_eq!(failure.fallback.unwrap().size(), 4);
    }
}

#[test]
fn only_a_near_miss_of_a_key_is_an_unknown_variable() {
    for name in [
        "TENON_PORT",
        "TENON_RNAK",
        "TENON_timeout",
        "TENON_EAGERLIMT",
        "TENON_LOGS",
        "TENON_GPU_RUNTIM",
    ] {
        let error = resolve("", &[(name, "5000")]).unwrap_err().error;
        assert!(error.to_string().contains(&format!("variable {name}: did you mean")), "{error}");
    }
    for name in ["TENON_HOME", "TENON_ROOT", "TENON_VERSION", "TENON_SOCKET", "TENON_SERVICE_NAME"]
    {
        resolve("", &[(name, "x")]).unwrap();
    }
}

#[test]
fn what_kubernetes_sets_for_a_service_is_ignored() {
    let link = "tcp://127.0.0.1:80";
    let injected = [
        ("SERVICE_HOST", "127.0.0.1"),
        ("SERVICE_PORT", "80"),
        ("SERVICE_PORT_HTTP", "80"),
        ("PORT", link),
        ("PORT", "udp://[::1]:80"),
        ("PORT_80_TCP", link),
        ("PORT_80_TCP_PROTO", "tcp"),
        ("PORT_80_TCP_PORT", "80"),
        ("PORT_80_TCP_ADDR", "127.0.0.1"),
    ];
    let named_as_keys = keys::all().map(|key| key.variable());
    for service in named_as_keys.chain(["TENON", "TENON_MASTER", "TENON_TRANS"].map(String::from)) {
        for (suffix, value) in injected {
            assert_eq!(resolve("", &[(&format!("{service}_{suffix}"), value)]).unwrap().size(), 1);
        }
    }
}

#[test]
fn a_given_tcp_store_says_where_its_server_is() {
    let store = crate::store::TcpStore::client("tcp://[::1]:5000").unwrap();
    assert_eq!(store.server(), Some(("::1".into(), 5000)));
}

#[test]
fn a_bad_key_or_value_is_named_with_what_would_do() {
    for (text, part) in [
        ("tiemout=1s", "did you mean `timeout`? choose from transport, interface"),
        ("accumulate=f23", "did you mean `f32`?"),
        ("timeout=30", "with a unit"),
        ("timeout=0s", "above zero"),
        ("size=65537", "from 1 to 65536"),
        ("frame_size=7", "from 8 to 1M"),
        ("service_level=16", "from 0 to 15"),
        ("ibgda_mode=dirct", "did you mean `direct`?"),
        ("ports=9-8", "5000-5100"),
        ("store=tcp://::1:80", "in brackets"),
        ("transport=tcp,", "comma list"),
        ("node= rank=1", "`node` has no value"),
        ("node='a", "closing '"),
        ("tcp", "key=value"),
    ] {
        assert!(complaint(text).contains(part), "{}", complaint(text));
    }
}

#[test]
fn the_longest_timeout_can_be_added_to_an_instant() {
    let settings = Config::new().timeout(Duration::MAX).resolve(&Environment::default()).unwrap();
    assert!(std::time::Instant::now().checked_add(settings.timeout() * 2).is_some());
}

#[test]
fn sizes_are_powers_of_1024_and_do_not_overflow() {
    let sizes = ["0", "8B", "4k", "3MiB", "2G"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [0, 8, 4096, 3 << 20, 2 << 30]);
    for text in ["", "K", "-1", "1.5K", "1iB", "1T", "99999999999999G"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn no_slip_shows_the_secret() {
    for text in [
        "secret=my hunter2",
        "secret=my hunter2=x",
        "secret='hunter2",
        "secret hunter2",
        "secret:hunter2",
        "secrte=hunter2",
        "node= secret=hunter2",
        "transport=tcp,secret=hunter2",
        "node='a secret=hunter2'",
        "store=redis://:hunter2@host:0",
        "store=redis://:hunter2/x@host",
    ] {
        assert!(!complaint(text).contains("hunter2"), "{}", complaint(text));
    }
    let config = Config::new().secret("hunter2");
    let shown = format!("{config:?} {:?}", config.resolve(&Environment::default()).unwrap());
    assert!(!shown.contains("hunter2"), "{shown}");
}

proptest! {
    #![proptest_config(tenon_test_support::seeded(2000))]

    #[test]
    fn any_text_parses_or_is_a_config_error(
        pairs in prop::collection::vec(
            (0..keys::all().count(), "[ =]{0,2}", r#"((tcp|file|redis)://)?[0-9a-zKMGé@:.,'"= \[\]-]{0,8}|\PC{0,4}"#),
            0..4,
        ),
    ) {
        let spell = |(key, equals, value): &(usize, String, String)| {
            format!("{}{equals}{value}", keys::names()[*key])
        };
        fuzz::settings(&pairs.iter().map(spell).collect::<Vec<_>>().join(" "));
    }

    #[test]
    fn a_quoted_secret_is_kept_exactly(secret in r#"[^"]{1,20}"#) {
        let settings = resolve(&format!(r#"secret = "{secret}" job=j"#), &[]).unwrap();
        prop_assert_eq!(settings.secret(), secret.as_bytes());
    }
}
