//! The conversions around the inner loops: of rows of `X`, of scales, and of finished sums.
//!
//! They are plain loops, compiled for each [instruction set](crate::isa), and give the same bits in
//! all. Bytes need not be aligned.

use std::slice;

use bytemuck::{Pod, bytes_of, cast_slice, pod_read_unaligned};

use super::code::{Code, E2M1, e8m0};
use super::panel::{PANEL, Words};
use crate::format::{BLOCK, Bf16, Format};
use crate::isa::instruction_sets;
use crate::{E4m3, E4m3Fnuz};

/// Widens the numbers of `code` in `bytes`, times `gain`, until either slice ends.
pub(crate) fn widen(code: Code, bytes: &[u8], gain: f32, to: &mut [f32]) {
    // SAFETY: a table is handed out only if the processor can run it.
    unsafe { (best().widen)(code, bytes, gain, to) }
}

/// Rounds `numbers` to `code`, which is that of a `Float`, until either slice ends.
pub(crate) fn narrow(numbers: &[f32], code: Code, to: &mut [u8]) {
    // SAFETY: a table is handed out only if the processor can run it.
    unsafe { (best().narrow)(numbers, code, to) }
}

/// Rounds the first `count` sums of each of `rows` to `code`, and writes them `stride` bytes apart.
///
/// # Safety
///
/// The caller may write so many numbers to each of those places.
pub(super) unsafe fn store(rows: &[Words], count: usize, code: Code, to: *mut u8, stride: usize) {
    // SAFETY: a table is handed out only if the processor can run it, and the caller vouches for `to`.
    unsafe { (best().store)(rows, count, code, to, stride) }
}

/// Fills `to` with a `Words` for each of the numbers in a panel's `words`: a scale as an `f32`, or a
/// zero point in all four bytes.
pub(super) fn spread(code: Code, words: &[Words], to: &mut [Words]) {
    // SAFETY: a table is handed out only if the processor can run it.
    unsafe { (best().spread)(code, words, to) }
}

pub(super) struct Table {
    widen: unsafe fn(Code, &[u8], f32, &mut [f32]),
    narrow: unsafe fn(&[f32], Code, &mut [u8]),
    store: unsafe fn(&[Words], usize, Code, *mut u8, usize),
    spread: unsafe fn(Code, &[Words], &mut [Words]),
}

/// Evaluates to the table of an instruction set.
macro_rules! compile {
    (f16: $f16:ty, features: [$($feature:tt),*]) => {{
        $(#[target_feature(enable = $feature)])*
        unsafe fn widen(code: Code, bytes: &[u8], gain: f32, to: &mut [f32]) {
            match code {
                Code::F32 => widen_floats::<f32>(bytes, gain, to),
                Code::F16 => widen_floats::<$f16>(bytes, gain, to),
                Code::Bf16 => widen_floats::<Bf16>(bytes, gain, to),
                Code::E4m3 => widen_each(bytes, to, |byte| E4m3(byte).to_f32() * gain),
                Code::E4m3Fnuz => widen_each(bytes, to, |byte| E4m3Fnuz(byte).to_f32() * gain),
                _ => widen_others(code, bytes, gain, to),
            }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn narrow(numbers: &[f32], code: Code, to: &mut [u8]) {
            match code {
                Code::F16 => narrow_floats::<$f16>(numbers, to),
                Code::Bf16 => narrow_floats::<Bf16>(numbers, to),
                _ => narrow_floats::<f32>(numbers, to),
            }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn store(rows: &[Words], count: usize, code: Code, to: *mut u8, stride: usize) {
            // SAFETY: the caller vouches for `to`.
            unsafe {
                match code {
                    Code::F16 => store_rows::<$f16>(rows, count, to, stride),
                    Code::Bf16 => store_rows::<Bf16>(rows, count, to, stride),
                    _ => store_rows::<f32>(rows, count, to, stride),
                }
            }
        }

        $(#[target_feature(enable = $feature)])*
        unsafe fn spread(code: Code, words: &[Words], to: &mut [Words]) {
            match code {
                Code::F16 => spread_each::<2>(words, to, |bits| half(bits).to_bits()),
                Code::Bf16 => spread_each::<2>(words, to, |bits| bits << 16),
                Code::E8m0 => spread_each::<4>(words, to, |bits| e8m0(bits as u8).to_bits()),
                Code::U8 => spread_each::<4>(words, to, |bits| (bits & 0xf) * 0x0101_0101),
                _ => spread_each::<1>(words, to, |bits| bits),
            }
        }

        Table { widen, narrow, store, spread }
    }};
}

instruction_sets!(compile -> Table);

/// The `f16` at the bottom of `bits`, converted by a loop that vectorises in any lanes.
#[inline(always)]
fn half(bits: u32) -> f32 {
    crate::format::F16::load(bits as u16)
}

#[inline(always)]
fn widen_floats<F: Format<Value = f32>>(bytes: &[u8], gain: f32, to: &mut [f32])
where
    [F::Stored; BLOCK]: Pod,
{
    let size = size_of::<F::Stored>();
    let length = to.len().min(bytes.len() / size);
    let done = if F::PREFERS_BLOCKS { length / BLOCK * BLOCK } else { 0 };
    let blocks = to[..done].as_chunks_mut::<BLOCK>().0;
    for (to, block) in blocks.iter_mut().zip(bytes.chunks_exact(BLOCK * size)) {
        let numbers = F::load_block(pod_read_unaligned(block));
        *to = crate::format::each(|index| numbers[index] * gain);
    }
    for (to, stored) in to[done..].iter_mut().zip(bytes[done * size..].chunks_exact(size)) {
        *to = F::load(pod_read_unaligned(stored)) * gain;
    }
}

#[inline(always)]
fn widen_each(bytes: &[u8], to: &mut [f32], value: impl Fn(u8) -> f32) {
    for (to, &byte) in to.iter_mut().zip(bytes) {
        *to = value(byte);
    }
}

/// The codes that no row of `X` has, so that only dequantising waits for them.
#[inline(never)]
fn widen_others(code: Code, bytes: &[u8], gain: f32, to: &mut [f32]) {
    let nibbles: [f32; 16] = match code {
        Code::I8 => return widen_each(bytes, to, |byte| f32::from(byte as i8) * gain),
        Code::E8m0 => return widen_each(bytes, to, |byte| e8m0(byte) * gain),
        Code::U8 => return widen_each(bytes, to, |byte| f32::from(byte & 0xf) * gain),
        Code::E2m1 => std::array::from_fn(|i| E2M1[i % 8] * if i < 8 { gain } else { -gain }),
        _ => std::array::from_fn(|nibble| nibble as f32 * gain),
    };
    for (to, &byte) in to.chunks_mut(2).zip(bytes) {
        for (to, nibble) in to.iter_mut().zip([byte & 0xf, byte >> 4]) {
            *to = nibbles[usize::from(nibble)];
        }
    }
}

#[inline(always)]
fn narrow_floats<F: Format<Value = f32>>(numbers: &[f32], to: &mut [u8])
where
    [F::Stored; BLOCK]: Pod,
{
    let size = size_of::<F::Stored>();
    let length = numbers.len().min(to.len() / size);
    let done = if F::PREFERS_BLOCKS { length / BLOCK * BLOCK } else { 0 };
    for (to, &block) in to.chunks_exact_mut(BLOCK * size).zip(numbers[..done].as_chunks().0) {
        to.copy_from_slice(bytes_of(&F::store_block(block)));
    }
    for (to, &number) in to[done * size..].chunks_exact_mut(size).zip(&numbers[done..]) {
        to.copy_from_slice(bytes_of(&F::store(number)));
    }
}

/// # Safety
///
/// As for [`store`].
#[inline(always)]
unsafe fn store_rows<F: Format<Value = f32>>(
    rows: &[Words],
    count: usize,
    to: *mut u8,
    stride: usize,
) where
    [F::Stored; BLOCK]: Pod,
{
    for (index, row) in rows.iter().enumerate() {
        // SAFETY: the caller's promise.
        let to = unsafe {
            slice::from_raw_parts_mut(to.add(index * stride), count * size_of::<F::Stored>())
        };
        match count {
            // With its length a constant, a whole row takes no loop.
            PANEL => {
                narrow_floats::<F>(cast_slice(&row.0), &mut to[..PANEL * size_of::<F::Stored>()])
            }
            _ => narrow_floats::<F>(cast_slice(&row.0), to),
        }
    }
}

/// `convert` gets a word with the number at its bottom.
#[inline(always)]
fn spread_each<const PER_WORD: usize>(
    words: &[Words],
    to: &mut [Words],
    convert: impl Fn(u32) -> u32,
) {
    for (index, to) in to.iter_mut().enumerate() {
        let (words, shift) = (words[index / PER_WORD], index % PER_WORD * (32 / PER_WORD));
        for (to, word) in to.0.iter_mut().zip(words.0) {
            *to = convert(word >> shift);
        }
        // Keeps the compiler from vectorising this loop too, with gathers.
        std::hint::black_box(to);
    }
}
