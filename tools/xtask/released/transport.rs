// Tests the fragments of the released `docs/transports.md`. `host.rs` says how they get here. The
// page's imaginary transport is played by the one of the released example.

released("examples/custom_transport.rs");

mod conformance {
    use super::UnixDevice as PigeonDevice;

    fn registry() -> tenon::Registry {
        tenon::registry().with("pigeon", PigeonDevice::open)
    }

    released("docs/transports.md:32");
}

mod fragments {
    use tenon::testkit;

    use super::UnixDevice as PigeonDevice;

    #[test]
    fn a_registered_transport_can_be_named() -> anyhow::Result<()> {
        released("docs/transports.md:21");
        assert_eq!(world.size(), 1);
        Ok(())
    }

    #[test]
    fn ranks_run_on_the_simulated_network() -> anyhow::Result<()> {
        let seed = 7;
        let train = |mut world: tenon::Group| {
            let mut ranks = [1u32];
            world.all_reduce(&mut ranks, tenon::Op::Sum).unwrap();
            assert_eq!(ranks, [4]);
        };
        released("docs/transports.md:42");
        Ok(())
    }
}
