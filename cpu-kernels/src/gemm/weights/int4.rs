//! Reads the layouts in which checkpoints keep int4 weights. All put eight numbers in an `i32`, and
//! differ in which eight, and in their order.

use std::str::FromStr;

use super::{Format, QuantisedWeights, int4_groups};
use crate::gemm::code::Code;
use crate::gemm::error::{Error, check_length};
use crate::name::{self, UnknownName};
use crate::{Float, threads};

/// How a checkpoint lays out one matrix of int4 weights, with `g` weights in a group. Each `/ 8` is
/// rounded up.
///
/// | Layout | Values | Scales | Zero points |
/// |---|---|---|---|
/// | GPTQ | `qweight`: `k / 8 × n` | `scales`: `k / g × n` | `qzeros`: `k / g × n / 8` |
/// | AWQ | `qweight`: `k × n / 8` | The same | The same |
/// | compressed-tensors | `weight_packed`: `n × k / 8` | `weight_scale`: `n × k / g` | `weight_zero_point`: `n / 8 × k / g` |
///
/// Groups must be consecutive along `k`. A checkpoint that was made with `desc_act` has a `g_idx`
/// that says otherwise, and cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Int4Layout {
    /// `gptq`, whose zero points are stored less one.
    Gptq,
    /// `gptq-v2`, whose zero points are stored as they are.
    GptqV2,
    /// `awq`, in its GEMM version.
    Awq,
    /// `compressed-tensors`, in its `pack-quantized` format.
    CompressedTensors,
}

impl FromStr for Int4Layout {
    type Err = UnknownName;

    fn from_str(typed: &str) -> Result<Self, UnknownName> {
        let all = [Self::Gptq, Self::GptqV2, Self::Awq, Self::CompressedTensors];
        name::find("int4 layout", typed, &all, |layout| match layout {
            Self::Gptq => "gptq",
            Self::GptqV2 => "gptq-v2",
            Self::Awq => "awq",
            Self::CompressedTensors => "compressed-tensors",
        })
    }
}

impl QuantisedWeights {
    /// Copies the int4 tensors of a checkpoint, with those of all groups end to end. `shape` is the
    /// groups, `n` and `k`. The numbers are only rearranged, and stay as they were.
    ///
    /// # Errors
    ///
    /// If `group_size` does not fit `k`, a slice has the wrong length for `layout`, or there is no
    /// memory for the copy.
    pub fn from_int4<S: Float>(
        layout: Int4Layout,
        values: &[i32],
        scales: &[S],
        zero_points: Option<&[i32]>,
        group_size: usize,
        shape: [usize; 3],
    ) -> Result<Self, Error> {
        let scales = (bytemuck::cast_slice(scales), Code::of::<S>());
        read(layout, values, scales, zero_points, group_size, shape)
    }
}

fn read(
    layout: Int4Layout,
    values: &[i32],
    (scales, scale): (&[u8], Code),
    zero_points: Option<&[i32]>,
    group_size: usize,
    shape @ [groups, n, k]: [usize; 3],
) -> Result<QuantisedWeights, Error> {
    let (size, columns) = (scale.bytes(1), int4_groups(group_size, k)?);
    let (all, scales_in_row) = (("groups", groups), ("k / group_size", columns));
    let (n_words, k_words) = (("⌈n / 8⌉", n.div_ceil(8)), ("⌈k / 8⌉", k.div_ceil(8)));
    let words =
        if layout == Int4Layout::Awq { [all, ("k", k), n_words] } else { [all, ("n", n), k_words] };
    check_length("values", values.len(), &words)?;
    check_length("scales", scales.len() / size, &[all, ("n", n), scales_in_row])?;
    if let Some(zero_points) = zero_points {
        check_length("zero_points", zero_points.len(), &[all, n_words, scales_in_row])?;
    }
    let format = Format::Int4 { group_size, zero_points: zero_points.is_some() };
    let mut weights = QuantisedWeights::zeroed(format, scale, shape)?;
    if values.is_empty() {
        return Ok(weights);
    }

    let tensors = Tensors { layout, n, columns, k };
    let [to_values, to_scales, to_zero_points] = &mut weights.planes;
    let matrices =
        to_values.chunks_mut(n * k.div_ceil(2)).zip(values.chunks(values.len() / groups));
    threads::for_each(values.len() >> 15, matrices, |(to, values)| {
        for (row, to) in to.chunks_mut(k.div_ceil(2)).enumerate() {
            let value = |column| if column < k { tensors.value(values, row, column) } else { 0 };
            for (pair, to) in to.iter_mut().enumerate() {
                *to = value(2 * pair) | value(2 * pair + 1) << 4;
            }
        }
    });
    let place = |index: usize| (index / (n * columns), index / columns % n, index % columns);
    for (index, to) in to_scales.chunks_mut(size).enumerate() {
        let (group, row, column) = place(index);
        let from = group * n * columns + tensors.scale_index(row, column);
        to.copy_from_slice(&scales[from * size..][..size]);
    }
    for (index, to) in to_zero_points.iter_mut().enumerate() {
        let (group, row, column) = place(index);
        let words = &zero_points.unwrap_or_default()[group * n.div_ceil(8) * columns..];
        *to = tensors.zero_point(words, row, column);
    }
    Ok(weights)
}

/// Finds the numbers of one matrix in its tensors.
#[derive(Clone, Copy)]
struct Tensors {
    layout: Int4Layout,
    n: usize,
    k: usize,
    /// The scales in a row.
    columns: usize,
}

impl Tensors {
    fn value(self, words: &[i32], row: usize, column: usize) -> u8 {
        match self.layout {
            Int4Layout::Gptq | Int4Layout::GptqV2 => {
                nibble(words[column / 8 * self.n + row], column)
            }
            Int4Layout::Awq => self.along_n(words, row, column),
            Int4Layout::CompressedTensors => {
                nibble(words[row * self.k.div_ceil(8) + column / 8], column)
            }
        }
    }

    fn scale_index(self, row: usize, column: usize) -> usize {
        match self.layout {
            Int4Layout::CompressedTensors => row * self.columns + column,
            _ => column * self.n + row,
        }
    }

    fn zero_point(self, words: &[i32], row: usize, column: usize) -> u8 {
        match self.layout {
            Int4Layout::Gptq => {
                // One was subtracted from all eight at once, so a zero point of 0 has borrowed from
                // the next.
                nibble(words[column * self.n.div_ceil(8) + row / 8].wrapping_add(0x1111_1111), row)
            }
            Int4Layout::GptqV2 | Int4Layout::Awq => self.along_n(words, row, column),
            Int4Layout::CompressedTensors => nibble(words[row / 8 * self.columns + column], row),
        }
    }

    /// A number of a transposed matrix, whose words each hold eight rows.
    fn along_n(self, words: &[i32], row: usize, column: usize) -> u8 {
        // AWQ puts the even rows in the low half of a word, and the odd ones in the high half.
        let place = if self.layout == Int4Layout::Awq { row % 8 / 2 + row % 2 * 4 } else { row };
        nibble(words[column * self.n.div_ceil(8) + row / 8], place)
    }
}

fn nibble(word: i32, index: usize) -> u8 {
    (word >> (4 * (index % 8))) as u8 & 0xf
}
