//! The conformance suite, on one rail and on two.

#![cfg(target_os = "linux")]

use tenon::testkit::Subject;
use tenon::transport::ibverbs::IbverbsDevice;
use tenon::{Registry, conformance};

fn subject(interface: &str) -> Subject {
    let registry = Registry::new().with_rails("ibverbs", IbverbsDevice::open);
    Subject::new(registry, &format!("transport=ibverbs interface={interface}")).closing_silently()
}

mod one_rail {
    super::conformance!(
        super::subject("mlx5_0"),
        #[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
    );
}

mod two_rails {
    super::conformance!(
        super::subject("mlx5_0,mlx5_1"),
        #[ignore = "needs an RDMA device; run `cargo xtask rdma`"]
    );
}
