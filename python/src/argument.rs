//! Converts arguments other than buffers, without raising.
//!
//! A bad argument on one rank must also fail the call on its peers, so the error is kept until the
//! method can report it to them.

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::time::Duration;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tenon::{Op, Result, Source};
use tenon_transport_core::parse::{self, LONGEST};

use crate::error::invalid;

/// An argument, or what is wrong with it. PyO3's own conversions would raise before the method
/// runs.
pub(crate) struct Arg<T>(Result<T, String>);

impl<T> Arg<T> {
    pub(crate) const fn of(value: T) -> Self {
        Self(Ok(value))
    }

    /// The value, or an error that calls the argument `name`.
    #[inline]
    pub(crate) fn named(self, name: &str) -> Result<T> {
        self.0.map_err(|problem| invalid(format!("`{name}`: {problem}")))
    }
}

impl<T: Parse> FromPyObject<'_, '_> for Arg<T> {
    type Error = Infallible;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self, Infallible> {
        Ok(Self(T::parse(&object)))
    }
}

/// A type that an [`Arg`] can hold. An error says what was expected.
pub(crate) trait Parse: Sized {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String>;
}

#[cold]
pub(crate) fn expected(what: &str, object: &Bound<'_, PyAny>) -> String {
    format!("expected {what}, not {:.80}", format!("{object:?}"))
}

impl Parse for usize {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.extract().map_err(|_| expected("an integer from 0 up", object))
    }
}

impl Parse for u32 {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.extract().map_err(|_| expected("an integer from 0 to 2**32 - 1", object))
    }
}

impl Parse for NonZeroU32 {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.extract().map_err(|_| expected("an integer from 1 up", object))
    }
}

impl Parse for u64 {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.extract().map_err(|_| expected("an integer from 0 to 2**64 - 1", object))
    }
}

impl Parse for f32 {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.extract().map_err(|_| expected("a number", object))
    }
}

impl Parse for bool {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.is_truthy().map_err(|_| expected("True or False", object))
    }
}

impl Parse for String {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        object.extract().map_err(|_| expected("a string", object))
    }
}

impl Parse for Op {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        let name: &str = object.extract().map_err(|_| expected("a name such as 'sum'", object))?;
        // Parsing allocates, which the usual operation can do without.
        if name == "sum" { Ok(Self::Sum) } else { name.parse().map_err(|why| format!("{why}")) }
    }
}

impl Parse for Source {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        Ok(Option::parse(object)?.map_or(Self::Any, Self::Rank))
    }
}

impl Parse for Duration {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        if object.is_instance_of::<PyString>() {
            return parse::duration(&String::parse(object)?);
        }
        let seconds = object.extract::<f64>().or_else(|_| {
            object.call_method0(intern!(object.py(), "total_seconds"))?.extract::<f64>()
        });
        match seconds {
            Ok(seconds @ 0.0..) => Ok(Self::from_secs_f64(seconds.min(LONGEST.as_secs_f64()))),
            _ => Err(expected("seconds from 0 up, a timedelta or a time such as '30s'", object)),
        }
    }
}

impl<T: Parse> Parse for Vec<T> {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        /// More than any group has ranks, so that an endless iterator is an error too.
        const MOST: usize = 1 << 20;
        let unfit = |_| expected("a sequence of integers", object);
        let items = object.try_iter().map_err(unfit)?.take(MOST);
        items.map(|item| T::parse(&item.map_err(unfit)?)).collect()
    }
}

impl<T: Parse> Parse for Option<T> {
    fn parse(object: &Bound<'_, PyAny>) -> Result<Self, String> {
        if object.is_none() { Ok(None) } else { T::parse(object).map(Some) }
    }
}
