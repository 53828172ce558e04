//! Reductions of `f16` and `bf16` in stages, with partial results that pass between ranks.
//!
//! The loop keeps a run of partial results in registers while it takes in each operand, so it
//! passes over memory once. Like [the others](super::loops), it is always inlined.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

use super::Reducer;
use super::packing::Packing;
use super::vector::Vector;
use crate::format::BLOCK;
use crate::{DType, Op};

/// How an operand or the result of a [merge](Reducer::merge) is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Form {
    /// As the element type: one rank's input, or the finished result.
    #[default]
    Element,
    /// A partial result as `f32`, in twice the bytes.
    Wide,
    /// The partial result of so many ranks, rounded to 16 bits in a way that cannot overflow.
    Packed(u32),
}

impl Form {
    /// Its size, as a multiple of the element type's.
    #[inline]
    pub fn width(self) -> usize {
        if self == Self::Wide { 2 } else { 1 }
    }
}

/// Bytes and their form. `None` stands for what the destination holds on entry.
pub(super) type Operand<'a> = (Option<&'a [u8]>, Form);

impl Reducer {
    /// Whether this reducer is [widened](Self::widened) and that changes its results, as for
    /// sums, products and averages of `f16` and `bf16`. Only then can it [`merge`](Self::merge).
    #[inline]
    pub fn merges(&self) -> bool {
        self.fold.merge.is_some()
    }

    /// Whether its partial results may be [packed](Form::Packed). Part of a product of `f16` may
    /// not, since it can lie far outside that type's range, on either side.
    #[inline]
    pub fn packs(&self) -> bool {
        self.merges() && (self.dtype, self.op) != (DType::F16, Op::Product)
    }

    /// Reduces `operands` from left to right in `f32`, and stores the result in `form`. As
    /// [`Form::Element`] it is first [finished](Self::finish) for `ranks`.
    ///
    /// An operand of `None` stands for what `into` holds on entry. Nothing happens with no
    /// operands, or unless the reducer [`merges`](Self::merges).
    #[inline]
    pub fn merge(
        &self,
        (into, form): (&mut [u8], Form),
        operands: &[(Option<&[u8]>, Form)],
        ranks: usize,
    ) {
        if let Some(merge) = self.fold.merge {
            merge.run(into, form, operands, ranks as u32);
        }
    }
}

/// The blocks in a run: enough to pay for the branch on each operand's form.
const RUN: usize = 4;

/// The loop of [`Reducer::merge`], which multiplies or adds.
#[inline(always)]
pub(super) fn merge<V: Vector, P: Packing, const MULTIPLIES: bool>(
    into: &mut [u8],
    form: Form,
    operands: &[Operand<'_>],
    ranks: u32,
) {
    let Some((first, rest)) = operands.split_first() else { return };
    let held = |&(bytes, form): &Operand<'_>| bytes.unwrap_or(into).len() / (2 * form.width());
    let count = operands.iter().map(held).fold(held(&(None, form)), usize::min);

    // All lengths but the last are constants, which makes their loads and stores plain ones.
    let (runs, blocks) = (count - count % (RUN * BLOCK), count - count % BLOCK);
    for start in (0..runs).step_by(RUN * BLOCK) {
        run::<V, P, MULTIPLIES, RUN>((into, form), first, rest, ranks, start, RUN * BLOCK);
    }
    for start in (runs..blocks).step_by(BLOCK) {
        run::<V, P, MULTIPLIES, 1>((into, form), first, rest, ranks, start, BLOCK);
    }
    if blocks < count {
        run::<V, P, MULTIPLIES, 1>((into, form), first, rest, ranks, blocks, count - blocks);
    }
}

/// Merges the `len` elements from number `start` on, which fit `N` blocks.
#[inline(always)]
fn run<V: Vector, P: Packing, const MULTIPLIES: bool, const N: usize>(
    (into, form): (&mut [u8], Form),
    first: &Operand<'_>,
    rest: &[Operand<'_>],
    ranks: u32,
    start: usize,
    len: usize,
) {
    let mut partials = load::<V, P, N>(first.0.unwrap_or(into), first.1, start, len);
    for &(bytes, form) in rest {
        let values = load::<V, P, N>(bytes.unwrap_or(into), form, start, len);
        for (partial, value) in partials.iter_mut().zip(values) {
            *partial = if MULTIPLIES { partial.times(value) } else { partial.plus(value) };
        }
    }
    match form {
        Form::Element => {
            let into = &mut into[2 * start..][..2 * len];
            for (block, &total) in partials.iter().enumerate() {
                write(into, block, len, P::finish(total, ranks));
            }
        }
        Form::Wide => {
            let into = &mut into[4 * start..][..4 * len];
            for (block, partial) in partials.iter().enumerate() {
                write::<f32>(into, block, len, cast(partial.canonical()));
            }
        }
        Form::Packed(ranks) => {
            let into = &mut into[2 * start..][..2 * len];
            for (block, &partial) in partials.iter().enumerate() {
                write(into, block, len, P::pack(partial, ranks));
            }
        }
    }
}

/// The values of the `len` elements from number `start` on, and zeros after them.
#[inline(always)]
fn load<V: Vector, P: Packing, const N: usize>(
    bytes: &[u8],
    form: Form,
    start: usize,
    len: usize,
) -> [V; N] {
    let mut values = [V::zeroed(); N];
    match form {
        Form::Element => {
            let bytes = &bytes[2 * start..][..2 * len];
            for (block, value) in values.iter_mut().enumerate() {
                *value = P::widen(read(bytes, block, len));
            }
        }
        Form::Wide => {
            let bytes = &bytes[4 * start..][..4 * len];
            for (block, value) in values.iter_mut().enumerate() {
                *value = cast(read::<f32>(bytes, block, len));
            }
        }
        Form::Packed(ranks) => {
            let bytes = &bytes[2 * start..][..2 * len];
            for (block, value) in values.iter_mut().enumerate() {
                *value = P::unpack(read(bytes, block, len), ranks);
            }
        }
    }
    values
}

/// One block of the `len` items in `bytes`, filled up with zeros.
#[inline(always)]
fn read<T: Pod>(bytes: &[u8], block: usize, len: usize) -> [T; BLOCK] {
    let (mut items, size) = ([T::zeroed(); BLOCK], size_of::<T>() * len.min(BLOCK));
    cast_slice_mut(&mut items)[..size].copy_from_slice(&bytes[block * size..][..size]);
    items
}

/// Writes one block of the `len` items in `bytes`.
#[inline(always)]
fn write<T: Pod>(bytes: &mut [u8], block: usize, len: usize, items: [T; BLOCK]) {
    let size = size_of::<T>() * len.min(BLOCK);
    bytes[block * size..][..size].copy_from_slice(&cast_slice(&items)[..size]);
}
