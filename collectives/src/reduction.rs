//! How elements are combined: by a built-in operation, or by the user's own function.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use tenon_cpu_kernels::{DType, Element, Op, Reducer};
use tenon_engine::run_user_code;

/// Gives operand number `n`, or `None` where that is the destination itself.
pub(crate) type Operands<'a> = &'a dyn Fn(usize) -> Option<&'a [u8]>;
/// Reduces the given number of operands, in order, into a destination.
type Function = Arc<dyn for<'a> Fn(&mut [u8], usize, Operands<'a>) + Send + Sync>;

/// A user's function sees this many bytes of each operand at a time, which stay in cache.
const TILE: usize = 8 << 10;

/// How to combine elements of type `T`. An [`Op`] converts into one.
///
/// An [`Op`] accumulates `f16` and `bf16` in `f32`, unless the setting `accumulate` is `native`.
pub struct Reduction<T> {
    pub(crate) reduce_op: ReduceOp,
    element: PhantomData<fn(T) -> T>,
}

/// A [`Reduction`] without its element type.
#[derive(Clone)]
pub(crate) enum ReduceOp {
    BuiltIn(DType, Op),
    Custom(Function),
}

/// A reduction that has been checked against its element type, and is ready to run.
#[derive(Clone, Default)]
pub(crate) enum Kernel {
    #[default]
    None,
    BuiltIn(Reducer),
    Custom(Function),
}

impl<T: Pod> Reduction<T> {
    /// Combines elements with `function`, from rank 0 upwards: `function(function(a0, a1), a2)`.
    /// It need be neither commutative nor associative.
    ///
    /// It may run on any thread. If it panics this rank aborts, and if it calls Tenon it gets an
    /// error. All ranks must pass the same function, which Tenon cannot check.
    ///
    /// ```
    /// # use tenon::Reduction;
    /// // The largest value, and where it is.
    /// let arg_max = Reduction::custom(|a: [u32; 2], b: [u32; 2]| if b[0] > a[0] { b } else { a });
    /// ```
    pub fn custom(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let fold: Function = Arc::new(move |into, count, operands| {
            run_user_code(|| fold(&function, into, count, operands));
        });
        Self { reduce_op: ReduceOp::Custom(fold), element: PhantomData }
    }
}

fn fold<T: Pod>(
    function: &impl Fn(T, T) -> T,
    into: &mut [u8],
    count: usize,
    operands: Operands<'_>,
) {
    let size = size_of::<T>().max(1);
    let tile = TILE.next_multiple_of(size);
    let mut partial: Vec<T> = Vec::new();
    for (start, into) in (0..).step_by(tile).zip(into.chunks_mut(tile)) {
        let elements = |operand| {
            let bytes = operands(operand).map_or(&*into, |bytes| &bytes[start..][..into.len()]);
            bytes.chunks_exact(size).map(bytemuck::pod_read_unaligned::<T>)
        };
        partial.clear();
        partial.extend(elements(0));
        for operand in 1..count {
            for (left, right) in partial.iter_mut().zip(elements(operand)) {
                *left = function(*left, right);
            }
        }
        into.copy_from_slice(bytemuck::cast_slice(&partial));
    }
}

impl<T: Element> From<Op> for Reduction<T> {
    fn from(op: Op) -> Self {
        Self { reduce_op: ReduceOp::BuiltIn(T::DTYPE, op), element: PhantomData }
    }
}

impl<T> Clone for Reduction<T> {
    fn clone(&self) -> Self {
        Self { reduce_op: self.reduce_op.clone(), element: PhantomData }
    }
}

impl<T> fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reduce_op {
            ReduceOp::BuiltIn(_, op) => write!(f, "Reduction({op})"),
            ReduceOp::Custom(_) => f.write_str("Reduction(custom)"),
        }
    }
}

impl Kernel {
    /// The built-in kernels, if this is not a user's function. Only they can reduce a few operands
    /// at a time, in any order.
    #[inline]
    pub(crate) fn pairwise(&self) -> Option<&Reducer> {
        match self {
            Self::BuiltIn(reducer) => Some(reducer),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn fold<'a>(
        &self,
        into: &mut [u8],
        count: usize,
        operand: impl Fn(usize) -> Option<&'a [u8]>,
    ) {
        match self {
            Self::BuiltIn(reducer) => reducer.fold(into, count, operand),
            Self::Custom(function) => function(into, count, &|index| operand(index)),
            Self::None => {}
        }
    }
}
