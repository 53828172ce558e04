//! The form in which kernels read weights.
//!
//! A *panel* is [`PANEL`] rows of `W`, which give as many columns of `Y`. Kernels take it as a list
//! of [`Words`]: the first 32 bits of each of its rows, then the next 32 bits of each, and so on.
//! So a vector's lanes are columns of `Y`, and no sum is spread over lanes. The form is the same for
//! every instruction set, and making it needs no knowledge of what the words hold.

use bytemuck::{Pod, Zeroable};

/// The rows of `W` in a panel.
pub(super) const PANEL: usize = 32;

/// The stretch of `k` that is multiplied at a time. Half a panel of it in `f32` takes half of a
/// first-level cache.
pub(super) const DEPTH: usize = 256;

/// Rows of `X` and `W` are padded with zeros to a multiple of this many numbers, which is a word of
/// the narrowest code.
pub(super) const PADDING: usize = 8;

/// A word for each row of a panel: some of its weights, or a scale, or a sum.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Words(pub(super) [u32; PANEL]);

impl Words {
    pub(super) const fn splat(word: u32) -> Self {
        Self([word; PANEL])
    }
}
