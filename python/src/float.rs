//! A floating-point type that is known only at run time.

use tenon::{DType, Result};
use tenon_collectives::ext::Scalar;

use crate::argument::Parse;
use crate::buffer::Buffer;
use crate::error::invalid;

/// One of the types that implement [`tenon::Float`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FloatType {
    F32,
    F16,
    Bf16,
}

/// Evaluates `$body` with `$type` as the Rust type that the [`FloatType`] `$float` stands for.
macro_rules! with_float {
    ($float:expr, $type:ident => $body:expr) => {
        with_float!($float, $type => $body; F32 f32, F16 tenon::f16, Bf16 tenon::bf16)
    };
    ($float:expr, $type:ident => $body:expr; $($variant:ident $rust:ty),*) => {
        match $float {
            $($crate::float::FloatType::$variant => {
                type $type = $rust;
                $body
            })*
        }
    };
}
pub(crate) use with_float;

const CHOICES: &str = "float32, float16 or bfloat16";

impl FloatType {
    /// The type of the elements of `buffer`.
    pub(crate) fn of(buffer: &Buffer) -> Result<Self> {
        let (name, scalar) = (buffer.name(), buffer.scalar());
        Self::new(scalar)
            .ok_or_else(|| invalid(format!("`{name}` holds {scalar}, but must hold {CHOICES}")))
    }

    fn new(scalar: Scalar) -> Option<Self> {
        match scalar {
            Scalar::Real(DType::F32) => Some(Self::F32),
            Scalar::Real(DType::F16) => Some(Self::F16),
            Scalar::Real(DType::Bf16) => Some(Self::Bf16),
            _ => None,
        }
    }

    /// What NumPy and PyTorch call it.
    pub(crate) fn name(self) -> &'static str {
        with_float!(self, T => Scalar::Real(<T as tenon::Element>::DTYPE).name())
    }
}

impl Parse for FloatType {
    fn parse(object: &pyo3::Bound<'_, pyo3::PyAny>) -> Result<Self, String> {
        let name = String::parse(object)?;
        Scalar::named(&name).and_then(Self::new).ok_or(format!("expected {CHOICES}, not {name}"))
    }
}
