//! The conformance suite.

#![cfg(target_os = "linux")]

use tenon::testkit::Subject;
use tenon::transport::shm::ShmDevice;
use tenon::{Registry, conformance};

conformance!(Subject::new(Registry::new().with("shm", ShmDevice::open), "transport=shm"));
