//! The conformance suite.

#![cfg(target_os = "linux")]

use tenon::conformance;
use tenon::testkit::Subject;
use tenon_transport_core::Registry;
use tenon_transport_shm::ShmDevice;

conformance!(Subject::new(Registry::new().with("shm", ShmDevice::open), "transport=shm"));
