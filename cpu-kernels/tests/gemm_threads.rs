//! Alone in its process, so that it sees only the threads that it causes.
#![cfg(target_os = "linux")]

use tenon_cpu_kernels::gemm::{self, Layout, Weights};
use tenon_cpu_kernels::threads;

#[test]
fn threads_start_only_when_a_problem_is_worth_them_and_no_more_than_allowed() {
    let started = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let multiply = |size: usize| {
        let (ones, mut y) = (vec![1f32; size * size], vec![0f32; size * size]);
        let weights = Weights::new(&ones, 1, size, size).unwrap();
        gemm::grouped(&ones, weights, Layout::contiguous(&[0, size as u32]), &mut y).unwrap();
        assert!(y.iter().all(|&sum| sum == size as f32));
    };
    let before = started();
    threads::with(3, None, || multiply(32));
    assert_eq!(started(), before);

    if threads::from_environment().is_none() {
        threads::limit_share(1);
        multiply(300);
        assert_eq!(started(), before, "the host's other ranks need the rest");
    }
    threads::with(3, None, || multiply(300));
    assert_eq!(started(), before + 2);
}
