//! Large arrays, allocated without a panic and filled on all threads.

use anyhow::{Context, Result};
use bytemuck::Pod;
use fastrand::Rng;
use rayon::prelude::*;
use tenon::Float;

/// Numbers between -1 and 1.
pub(in crate::bench) fn random<T: Float>(name: &str, shape: [usize; 3]) -> Result<Vec<T>> {
    drawn(name, shape, |values, rng| values.fill_with(|| T::from_f32(rng.f32() * 2.0 - 1.0)))
}

/// An array that `draw` fills a chunk at a time. It is the same in every run, and different for
/// every name.
pub(super) fn drawn<T: Pod>(
    name: &str,
    shape: [usize; 3],
    draw: fn(&mut [T], &mut Rng),
) -> Result<Vec<T>> {
    let mut values = filled(name, shape, T::zeroed())?;
    let (bytes, seed) = (bytemuck::cast_slice_mut(&mut values), name.bytes().map(u64::from).sum());
    fill_in_parallel(bytes, size_of::<T>(), seed, &|chunk, rng| {
        draw(bytemuck::cast_slice_mut(chunk), rng);
    });
    Ok(values)
}

/// Calls `fill` on each chunk of 2²⁰ elements, with a generator seeded for that chunk. It takes
/// bytes so that rayon's code is compiled once.
fn fill_in_parallel(
    bytes: &mut [u8],
    element_size: usize,
    seed: u64,
    fill: &(dyn Fn(&mut [u8], &mut Rng) + Sync),
) {
    bytes.par_chunks_mut(element_size << 20).enumerate().for_each(|(index, chunk)| {
        fill(chunk, &mut Rng::with_seed(seed << 32 | index as u64));
    });
}

pub(in crate::bench) fn filled<T: Clone>(
    name: &str,
    [a, b, c]: [usize; 3],
    value: T,
) -> Result<Vec<T>> {
    let length = a.saturating_mul(b).saturating_mul(c);
    let mut values = Vec::new();
    values.try_reserve_exact(length).ok().with_context(|| {
        format!("no memory for {name}, {a} × {b} × {c} elements; choose a smaller shape")
    })?;
    values.resize(length, value);
    Ok(values)
}
