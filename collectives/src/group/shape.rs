//! Checks a collective's buffers against its counts, and says where its blocks lie.

use tenon_cpu_kernels::DType;
use tenon_engine::mix;
use tenon_plans::Collective;
use tenon_plans::Collective::*;
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::executor::{Layout, Side, Span};
use crate::operation::{Action, Spec, View};

/// The sizes and layout of a call whose buffers have been checked.
pub(super) struct Shape {
    pub(super) layout: Layout,
    /// The number of elements: in each block if they are even, and otherwise in all.
    pub(super) count: usize,
    /// Zero if the blocks are even.
    pub(super) counts_hash: u32,
    /// The size of all blocks together.
    pub(super) bytes: usize,
}

/// How many of the blocks a buffer holds.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Holds {
    Nothing,
    Own,
    All,
}

/// This rank, the group's size, and the call's root.
#[derive(Clone, Copy)]
pub(super) struct Ranks {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) root: usize,
}

#[inline]
pub(super) fn check_rank(argument: &str, rank: usize, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(invalid(format!(
        "`{argument}` names rank {rank}, but the group has {size} ranks, counted from 0"
    )))
}

/// Checks that buffers of bytes hold a whole number of the elements that they stand for.
#[inline]
pub(super) fn check_whole_elements(spec: &Spec, view: View) -> Result<()> {
    if !spec.is_retyped {
        return Ok(());
    }
    let (input, output) = match (view.input, spec.action) {
        (None, _) | (_, Action::Message { from: None, .. }) => ("buffer", "buffer"),
        _ => ("input", "output"),
    };
    let buffers = [(input, view.input.unwrap_or_default().len()), (output, view.output.len())];
    let size = spec.element_size;
    let Some((name, len)) = buffers.into_iter().find(|(_, len)| len % size != 0) else {
        return Ok(());
    };
    let dtype = DType::ALL.get(usize::from(spec.dtype)).map_or("elements".into(), DType::to_string);
    Err(invalid(format!(
        "`{name}` has {len} bytes, which is no whole number of {dtype}; pass a multiple of {size} \
         bytes, or another `dtype`"
    )))
}

/// What the input and the output hold.
fn holds(collective: Collective, is_root: bool) -> (Holds, Holds) {
    let on_root = if is_root { Holds::All } else { Holds::Nothing };
    match collective {
        AllReduce | Barrier | AllToAll => (Holds::All, Holds::All),
        Reduce => (Holds::All, on_root),
        Broadcast => (on_root, Holds::All),
        AllGather => (Holds::Own, Holds::All),
        ReduceScatter => (Holds::All, Holds::Own),
        Gather => (Holds::Own, on_root),
        Scatter => (on_root, Holds::Own),
    }
}

/// One of the caller's buffers, under the name that errors give it.
#[derive(Clone, Copy)]
struct Argument {
    name: &'static str,
    span: Span,
    holds: Holds,
}

/// Checks the lengths of a collective's buffers, and works out its shape.
#[inline]
pub(super) fn of(collective: Collective, spec: &Spec, view: View, ranks: Ranks) -> Result<Shape> {
    let (reads, writes) = holds(collective, ranks.rank == ranks.root);
    let argument = |name, span, holds| Argument { name, span, holds };
    let (input, output) = match view.input {
        Some(input) => (argument("input", input, reads), argument("output", view.output, writes)),
        None => {
            let holds = if reads > writes { reads } else { writes };
            (
                argument("input", Span::default(), Holds::Nothing),
                argument("buffer", view.output, holds),
            )
        }
    };
    let element = spec.element_size.max(1);
    if spec.input_counts.is_some() && collective != AllToAll {
        return Err(invalid("only all_to_all takes `input_counts`; use `counts`"));
    }
    if spec.counts.is_some() || spec.input_counts.is_some() {
        return uneven(collective, spec, input, output, ranks);
    }

    // The buffer that holds less sets the count.
    let blocks = if collective.has_block_per_rank() { ranks.size } else { 1 };
    let leads = output.holds == Holds::Nothing
        || (input.holds != Holds::Nothing && input.holds <= output.holds);
    let (first, second) = if leads { (input, output) } else { (output, input) };
    let len = if first.holds == Holds::All && blocks > 1 {
        first.span.len() / blocks
    } else {
        first.span.len()
    };
    let count = if element.is_power_of_two() { len >> element.ilog2() } else { len / element };
    if first.holds == Holds::All && count * element * blocks != first.span.len() {
        let (name, has) = (first.name, first.span.len() / element);
        return Err(invalid(format!(
            "`{name}` has {has} elements, which do not divide among {blocks} ranks; pass `counts`"
        )));
    }
    let needed = len.saturating_mul(if second.holds == Holds::All { blocks } else { 1 });
    if second.holds != Holds::Nothing && second.span.len() != needed {
        let (has, basis) = (second.span.len() / element, first.span.len() / element);
        return Err(invalid(format!(
            "`{}` has {has} elements, but with {basis} in `{}` and {} ranks it needs {}",
            second.name,
            first.name,
            ranks.size,
            needed / element
        )));
    }
    let side = |argument: Argument| {
        let origin = if argument.holds == Holds::Own { ranks.rank * len } else { 0 };
        Side { span: argument.span, offsets: Vec::new(), origin }
    };
    let layout = Layout::new(side(input), side(output), len);
    Ok(Shape { layout, count, counts_hash: 0, bytes: len.saturating_mul(blocks) })
}

/// Like [`of`], for a call with `counts`.
fn uneven(
    collective: Collective,
    spec: &Spec,
    input: Argument,
    output: Argument,
    ranks: Ranks,
) -> Result<Shape> {
    if !collective.has_block_per_rank() {
        return Err(invalid(format!(
            "{collective} takes no `counts`; it has no block for each rank"
        )));
    }
    let counts =
        spec.counts.as_deref().ok_or_else(|| invalid("`input_counts` needs `counts` too"))?;
    let element = spec.element_size.max(1);
    let input_counts =
        spec.input_counts.as_deref().map_or(("counts", counts), |own| ("input_counts", own));
    let is_in_place = input.holds == Holds::Nothing;
    let (input, output) = (
        side(input, input_counts, element, ranks)?,
        side(output, ("counts", counts), element, ranks)?,
    );
    let len = counts.iter().chain(input_counts.1).max().map_or(0, |most| most * element);
    let bytes = output.offsets[ranks.size];
    let layout = Layout::new(input, output, len);
    if collective != AllToAll {
        let hash = counts.iter().fold(0, |hash, &count| mix(hash, count as u64));
        return Ok(Shape { layout, count: bytes / element, counts_hash: hash as u32 | 1, bytes });
    }
    let (sends, receives) = (input_counts.1[ranks.rank], counts[ranks.rank]);
    if is_in_place {
        Err(invalid("an all_to_all with `counts` cannot work in place; pass an `input`"))
    } else if sends != receives {
        Err(invalid(format!(
            "`input_counts` has this rank send itself {sends} elements, but `counts` says {receives}"
        )))
    } else {
        // The counts differ by rank, so it is each message's length that gets checked.
        Ok(Shape { layout, count: 0, counts_hash: 1, bytes: 0 })
    }
}

/// Checks the length of one buffer against `counts`, and computes the offsets of its blocks.
fn side(
    argument: Argument,
    (name, counts): (&str, &[usize]),
    element: usize,
    ranks: Ranks,
) -> Result<Side> {
    if counts.len() != ranks.size {
        return Err(invalid(format!(
            "`{name}` has {} entries, but the group has {} ranks",
            counts.len(),
            ranks.size
        )));
    }
    let mut offsets = vec![0usize];
    for count in counts {
        let end =
            count.checked_mul(element).and_then(|len| len.checked_add(offsets[offsets.len() - 1]));
        let end = end.filter(|&end| isize::try_from(end).is_ok());
        offsets.push(
            end.ok_or_else(|| invalid(format!("`{name}` adds up to more than memory holds")))?,
        );
    }
    let (origin, needed, basis) = match argument.holds {
        Holds::Nothing => (0, argument.span.len(), ""),
        Holds::Own => (offsets[ranks.rank], counts[ranks.rank] * element, "gives this rank"),
        Holds::All => (0, offsets[ranks.size], "adds up to"),
    };
    if argument.span.len() != needed {
        let (has, needed) = (argument.span.len() / element, needed / element);
        return Err(invalid(format!(
            "`{}` has {has} elements, but `{name}` {basis} {needed}",
            argument.name
        )));
    }
    Ok(Side { span: argument.span, offsets, origin })
}
