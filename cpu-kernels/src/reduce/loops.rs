//! The three loops that reductions are made of, written for the compiler to vectorise.
//!
//! Each stops at the end of its shortest slice. Each is always inlined, so that it takes on the
//! instruction set of its caller in [`isa`](super::isa).

use std::num::NonZeroUsize;

use bytemuck::{Pod, Zeroable};

use super::arithmetic::{Number, Operation};
use crate::format::{BLOCK, Format, each};

/// `into = into op other`
#[inline(always)]
pub(super) fn accumulate<Out, In, O>(into: &mut [u8], other: &[u8])
where
    Out: Format,
    In: Format<Value = Out::Value>,
    O: Operation<Out::Value>,
{
    let mut done = 0;
    if Out::PREFERS_BLOCKS || In::PREFERS_BLOCKS {
        for (into, other) in items_mut(into).iter_mut().zip(items(other)) {
            let (a, b) = (Out::load_block(into.0), In::load_block(other.0));
            into.0 = Out::store_block(each(|i| O::apply(a[i], b[i])));
            done += BLOCK;
        }
    }
    for (into, other) in items_mut(into)[done..].iter_mut().zip(&items(other)[done..]) {
        into.0 = Out::store(O::apply(Out::load(into.0), In::load(other.0)));
    }
}

/// `into = left op right`
#[inline(always)]
pub(super) fn combine<Out, In, O>(into: &mut [u8], left: &[u8], right: &[u8])
where
    Out: Format,
    In: Format<Value = Out::Value>,
    O: Operation<Out::Value>,
{
    let mut done = 0;
    if Out::PREFERS_BLOCKS || In::PREFERS_BLOCKS {
        let operands = items(left).iter().zip(items(right));
        for (into, (left, right)) in items_mut(into).iter_mut().zip(operands) {
            let (a, b) = (In::load_block(left.0), In::load_block(right.0));
            into.0 = Out::store_block(each(|i| O::apply(a[i], b[i])));
            done += BLOCK;
        }
    }
    let operands = items(left)[done..].iter().zip(&items(right)[done..]);
    for (into, (left, right)) in items_mut(into)[done..].iter_mut().zip(operands) {
        into.0 = Out::store(O::apply(In::load(left.0), In::load(right.0)));
    }
}

/// `data = data / ranks`
#[inline(always)]
pub(super) fn divide<F: Format<Value: Number>>(data: &mut [u8], ranks: NonZeroUsize) {
    let mut done = 0;
    if F::PREFERS_BLOCKS {
        for block in items_mut(data) {
            let sums = F::load_block(block.0);
            block.0 = F::store_block(each(|i| sums[i].over(ranks)));
            done += BLOCK;
        }
    }
    for element in &mut items_mut(data)[done..] {
        element.0 = F::store(F::load(element.0).over(ranks));
    }
}

/// A `T` at any address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Unaligned<T>(T);

/// The whole items at the start of `bytes`.
#[inline(always)]
fn items<T: Pod>(bytes: &[u8]) -> &[Unaligned<T>] {
    bytemuck::cast_slice(&bytes[..bytes.len() / size_of::<T>() * size_of::<T>()])
}

#[inline(always)]
fn items_mut<T: Pod>(bytes: &mut [u8]) -> &mut [Unaligned<T>] {
    let whole = bytes.len() / size_of::<T>() * size_of::<T>();
    bytemuck::cast_slice_mut(&mut bytes[..whole])
}
