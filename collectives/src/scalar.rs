//! Element types that are known only at run time, for the bindings of other languages.

use std::fmt;

use tenon_cpu_kernels::{DType, Op};
use tenon_transport_core::Result;

use crate::error::invalid;
use crate::reduction::ReduceOp;

/// Types that can be moved but not reduced, with their sizes. Their indices cross the wire.
const OPAQUE: [(&str, usize); 9] = [
    ("float8_e4m3fn", 1),
    ("float8_e4m3fnuz", 1),
    ("float8_e5m2", 1),
    ("float8_e5m2fnuz", 1),
    ("float8_e8m0fnu", 1),
    ("float4_e2m1fn_x2", 1),
    ("longdouble", 16),
    ("clongdouble", 32),
    ("char", 1),
];

/// The type of the elements in a buffer of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    /// An integer or floating-point type that Rust programs can also reduce.
    Real(DType),
    /// A complex number, whose two parts have this type.
    Complex(DType),
    /// A byte that is 0 or 1.
    Bool,
    /// A type that can be moved but not reduced, such as FP8.
    Opaque(Opaque),
}

/// Identifies a type that can be moved but not reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opaque(u8);

impl Scalar {
    /// Every type.
    pub fn all() -> impl Iterator<Item = Self> {
        let real = DType::ALL.iter().copied().map(Self::Real);
        let complex = [DType::F16, DType::F32, DType::F64].map(Self::Complex);
        let opaque = (0..OPAQUE.len() as u8).map(|index| Self::Opaque(Opaque(index)));
        real.chain(complex).chain([Self::Bool]).chain(opaque)
    }

    /// The type that NumPy and PyTorch call `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|scalar| scalar.name() == name)
    }

    /// What NumPy and PyTorch call it.
    pub fn name(self) -> &'static str {
        const REAL: [&str; DType::ALL.len()] = [
            "float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64",
            "uint8", "uint16", "uint32", "uint64",
        ];
        match self {
            Self::Real(dtype) => REAL[dtype as usize],
            Self::Complex(DType::F16) => "complex32",
            Self::Complex(DType::F32) => "complex64",
            Self::Complex(_) => "complex128",
            Self::Bool => "bool",
            Self::Opaque(Opaque(index)) => OPAQUE[usize::from(index)].0,
        }
    }

    /// The size of one element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::Real(dtype) => dtype.size(),
            Self::Complex(dtype) => 2 * dtype.size(),
            Self::Bool => 1,
            Self::Opaque(Opaque(index)) => OPAQUE[usize::from(index)].1,
        }
    }

    /// The alignment of an element in bytes.
    #[inline]
    pub fn alignment(self) -> usize {
        match self {
            Self::Real(dtype) | Self::Complex(dtype) => dtype.size(),
            Self::Bool | Self::Opaque(_) => 1,
        }
    }

    /// Its code in a call's descriptor. A real type has the same code as in a Rust program, so
    /// ranks in different languages can share a job.
    #[inline]
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Real(dtype) => dtype as u8,
            Self::Complex(dtype) => 64 + dtype as u8,
            Self::Bool => 128,
            Self::Opaque(Opaque(index)) => 129 + index,
        }
    }

    /// How `op` combines elements of this type.
    #[inline]
    pub(crate) fn reduce_op(self, op: Op) -> Result<ReduceOp> {
        let (dtype, op) = match (self, op) {
            (Self::Real(dtype), _) | (Self::Complex(dtype), Op::Sum | Op::Average) => (dtype, op),
            // A sum of bytes would wrap, and leave values that are no bool.
            (Self::Bool, Op::Sum | Op::Max | Op::BitOr) => (DType::U8, Op::Max),
            (Self::Bool, Op::Product | Op::Min | Op::BitAnd) => (DType::U8, Op::Min),
            (Self::Bool, Op::BitXor) => (DType::U8, op),
            _ => {
                let remedy = match self {
                    Self::Complex(_) => "use sum or average",
                    _ => "convert it to another type first",
                };
                return Err(invalid(format!("`op`: there is no {op} of {self}; {remedy}")));
            }
        };
        Ok(ReduceOp::BuiltIn(dtype, op))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
