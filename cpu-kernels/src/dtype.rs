//! Element types, as values ([`DType`]) and as Rust types ([`Element`]).

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::format::{self, Format};
use crate::name::{self, UnknownName};

/// A Rust type that tensors can be made of.
///
/// ```
/// use tenon::{DType, Element, bf16};
///
/// assert_eq!(bf16::DTYPE, DType::Bf16);
/// assert_eq!("bf16".parse(), Ok(DType::Bf16));
/// ```
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// This type, as a value.
    const DTYPE: DType;
}

/// The types that models compute in: `f32`, `f16` and `bf16`. Each widens to `f32` exactly.
pub trait Float: Element {
    /// The same number.
    fn to_f32(self) -> f32;

    /// The nearest number, with ties to even.
    fn from_f32(value: f32) -> Self;
}

impl Float for f32 {
    #[inline]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline]
    fn from_f32(value: f32) -> Self {
        value
    }
}

macro_rules! narrow_floats {
    ($($type:ty: $format:ty),*) => {$(
        impl Float for $type {
            #[inline]
            fn to_f32(self) -> f32 {
                <$format>::load(self.to_bits())
            }

            #[inline]
            fn from_f32(value: f32) -> Self {
                Self::from_bits(<$format>::store(value))
            }
        }
    )*};
}

narrow_floats!(f16: format::F16, bf16: format::Bf16);

mod sealed {
    pub trait Sealed {}
}

macro_rules! element_types {
    ($($(#[$doc:meta])* $variant:ident($type:ident),)*) => {
        /// The type of a tensor's elements.
        ///
        /// Discriminants cross the wire, so new types go at the end.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every type, indexed by its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }

            const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($type),)*
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}

            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

element_types! {
    /// IEEE 754 single precision.
    F32(f32),
    /// IEEE 754 double precision.
    F64(f64),
    /// IEEE 754 half precision.
    F16(f16),
    /// Brain floating point: the upper half of an `f32`.
    Bf16(bf16),
    /// A signed integer of 8 bits.
    I8(i8),
    /// A signed integer of 16 bits.
    I16(i16),
    /// A signed integer of 32 bits.
    I32(i32),
    /// A signed integer of 64 bits.
    I64(i64),
    /// An unsigned integer of 8 bits.
    U8(u8),
    /// An unsigned integer of 16 bits.
    U16(u16),
    /// An unsigned integer of 32 bits.
    U32(u32),
    /// An unsigned integer of 64 bits.
    U64(u64),
}

impl sealed::Sealed for usize {}
impl sealed::Sealed for isize {}

/// It counts as the unsigned integer of the same size.
impl Element for usize {
    const DTYPE: DType = if Self::BITS == 64 { DType::U64 } else { DType::U32 };
}

/// It counts as the signed integer of the same size.
impl Element for isize {
    const DTYPE: DType = if Self::BITS == 64 { DType::I64 } else { DType::I32 };
}

const _: () = assert!(usize::DTYPE.size() == size_of::<usize>());

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = UnknownName;

    fn from_str(typed: &str) -> Result<Self, UnknownName> {
        name::find("element type", typed, Self::ALL, Self::name)
    }
}
