//! Looking up a value by the name that a user typed.

use std::fmt;

/// A string that names no [`DType`](crate::DType) or [`Op`](crate::Op). Its message lists the
/// names that do.
///
/// The `?` operator turns it into a `tenon::Error` of the kind `InvalidArgument`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnknownName {
    message: String,
}

impl fmt::Display for UnknownName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for UnknownName {}

impl From<UnknownName> for tenon_transport_core::Error {
    fn from(error: UnknownName) -> Self {
        Self::invalid_argument(error)
    }
}

/// Finds the one of `all` that is called `typed`, in any letter case and with `_` for `-`.
pub(crate) fn find<T: Copy>(
    kind: &str,
    typed: &str,
    all: &[T],
    name: fn(T) -> &'static str,
) -> Result<T, UnknownName> {
    let spelt = typed.replace('_', "-");
    all.iter().copied().find(|&value| name(value).eq_ignore_ascii_case(&spelt)).ok_or_else(|| {
        let names: Vec<_> = all.iter().copied().map(name).collect();
        UnknownName {
            message: format!("unknown {kind} {typed:?}; use one of {}", names.join(", ")),
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::{DType, Op};

    #[test]
    fn every_name_parses_back_in_any_case() {
        for &dtype in DType::ALL {
            assert_eq!(dtype.to_string().to_uppercase().parse(), Ok(dtype));
        }
        for &op in Op::ALL {
            assert_eq!(op.to_string().to_uppercase().parse(), Ok(op));
        }
    }

    #[test]
    fn other_libraries_names_for_operations_are_accepted() {
        assert_eq!("avg".parse(), Ok(Op::Average));
        assert_eq!("Mean".parse(), Ok(Op::Average));
        assert_eq!("BIT_AND".parse(), Ok(Op::BitAnd));
        assert_eq!("prod".parse(), Ok(Op::Product));
    }

    #[test]
    fn an_unknown_name_is_answered_with_the_known_ones() {
        assert_eq!(
            "float".parse::<DType>().unwrap_err().to_string(),
            "unknown element type \"float\"; use one of \
             f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64"
        );
    }
}
