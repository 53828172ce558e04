//! One binary runs on any host, so it must not need a vendor's library in order to start.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::process::Command;

#[test]
fn the_command_links_no_rdma_or_gpu_library() {
    let output = Command::new("ldd").arg(env!("CARGO_BIN_EXE_tenon")).output().unwrap();
    let listing = String::from_utf8(output.stdout).unwrap();
    let linked: Vec<_> =
        listing.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert!(linked.contains(&"libc.so.6"), "{listing}");
    for library in ["libibverbs", "librdmacm", "libmlx5", "libnl", "libcuda", "libamdhip"] {
        assert!(!linked.iter().any(|name| name.starts_with(library)), "{listing}");
    }
}
