//! The conformance suite, over both address families.

use tenon::Registry;
use tenon::testkit::Subject;
use tenon::transport::tcp::TcpDevice;

fn on(interface: &str) -> Subject {
    let registry = Registry::new().with_rails("tcp", TcpDevice::open);
    Subject::new(registry, &format!("transport=tcp interface={interface}"))
}

mod ipv4 {
    tenon::conformance!(super::on("127.0.0.1"));
}

mod ipv6 {
    tenon::conformance!(super::on("::1"));
}

mod three_rails {
    tenon::conformance!(super::on("127.0.0.1,::1,127.0.0.2"));
}
