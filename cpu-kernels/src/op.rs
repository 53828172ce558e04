//! The operations that a reduction can apply.

use std::fmt;
use std::str::FromStr;

use crate::name::{self, UnknownName};

/// How two elements become one.
///
/// Discriminants cross the wire, so new operations go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The least. NaN wins over any number, and -0 is less than +0.
    Min,
    /// The greatest. NaN wins over any number, and +0 is greater than -0.
    Max,
    /// The sum divided by the number of ranks. Integers round toward zero.
    Average,
    /// Bitwise and, of integers only.
    BitAnd,
    /// Bitwise or, of integers only.
    BitOr,
    /// Bitwise exclusive or, of integers only.
    BitXor,
}

impl Op {
    /// Every operation, indexed by its discriminant.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Average,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
            Self::BitAnd => "bit-and",
            Self::BitOr => "bit-or",
            Self::BitXor => "bit-xor",
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Op {
    type Err = UnknownName;

    fn from_str(typed: &str) -> Result<Self, UnknownName> {
        match typed.to_ascii_lowercase().as_str() {
            "avg" | "mean" => Ok(Self::Average),
            "prod" => Ok(Self::Product),
            _ => name::find("operation", typed, Self::ALL, Self::name),
        }
    }
}
