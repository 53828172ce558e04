//! Running the `tenon` command to its end.

use std::env;
use std::process::{Command, Output};

use serde_json::Value;

fn tenon(arguments: &str) -> Output {
    // Tests that have been carried to another host are told where it is now.
    let program = env::var_os("CARGO_BIN_EXE_tenon").unwrap_or(env!("CARGO_BIN_EXE_tenon").into());
    let mut command = Command::new(program);
    // No launcher's variables and no settings reach it, and its sockets stay on loopback.
    command.env_clear().envs([("TENON_INTERFACE", "127.0.0.1"), ("TENON_TIMEOUT", "30s")]);
    // These find the vendor's libraries, the GPU and the cache of kernels.
    let kept = [
        "LD_LIBRARY_PATH",
        "ROCM_PATH",
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "TENON_GPU_RUNTIME",
        "HOME",
        "XDG_CACHE_HOME",
    ];
    command.envs(kept.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
    command.args(arguments.split_whitespace()).output().unwrap()
}

/// The standard output of a command that must succeed.
#[track_caller]
pub(crate) fn text(arguments: &str) -> String {
    let Output { status, stdout, stderr } = tenon(arguments);
    assert!(status.success(), "{arguments}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The objects that it prints with `--json`.
#[track_caller]
pub(crate) fn rows(arguments: &str) -> Vec<Value> {
    let text = text(&format!("{arguments} --json"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
pub(crate) fn assert_fails(arguments: &str, words: &str) {
    let Output { status, stderr, .. } = tenon(arguments);
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(matches!(status.code(), Some(1 | 2)), "{arguments}: {status}: {stderr}");
    assert!(stderr.contains(words) && !stderr.contains("panicked"), "{arguments}: {stderr}");
}
