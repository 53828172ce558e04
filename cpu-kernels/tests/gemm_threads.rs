//! Alone in its process, because rayon's global pool can start only once.

use tenon_cpu_kernels::gemm::{self, Layout, Weights};

#[test]
fn a_tiny_problem_starts_no_thread() {
    let weights = Weights::new(&[1.0f32; 2 * 32 * 32], 2, 32, 32).unwrap();
    let mut y = [0f32; 8 * 32];
    gemm::grouped(&[1.0; 8 * 32], weights, Layout::contiguous(&[0, 3, 8]), &mut y).unwrap();
    assert_eq!(y, [32.0; 8 * 32]);
    rayon::ThreadPoolBuilder::new().build_global().expect("the pool had not started");
}
