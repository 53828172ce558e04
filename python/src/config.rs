//! Makes a config of a string and keywords.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyList, PyString, PyTuple};
use tenon::{Config, Error, ErrorKind, Result};

use crate::argument::Parse;
use crate::mutex::lock;
use crate::store::ObjectStore;

/// Calls `join` with the config that a string and keywords make. An exception that interrupted the
/// config's store takes the place of the result.
pub(crate) fn with_config<T>(
    config: &str,
    settings: Option<&Bound<'_, PyDict>>,
    join: impl FnOnce(Result<Config>) -> PyResult<T>,
) -> PyResult<T> {
    let mut store = None;
    let mut settings = settings.into_iter().flatten().filter(|(_, value)| !value.is_none());
    let config = config.parse().and_then(|config| {
        settings.try_fold(config, |config: Config, (key, value)| {
            let key = key.to_string().to_lowercase();
            if key == "store" && !value.is_instance_of::<PyString>() {
                return Ok(
                    config.with_store(store.insert(Arc::new(ObjectStore::new(&value)?)).clone())
                );
            }
            config.set(&key, text(&key, &value)?)
        })
    });
    let joined = join(config);
    store.and_then(|store| lock(&store.interrupt).take()).map_or(joined, Err)
}

/// A value as a config string would spell it.
fn text(key: &str, value: &Bound<'_, PyAny>) -> Result<String> {
    let bad = |problem: String| Error::new(ErrorKind::Config, format!("bad {key}: {problem}"));
    if let "timeout" | "heartbeat" = key {
        return Ok(format!("{}s", Duration::parse(value).map_err(bad)?.as_secs_f64()));
    }
    // `str` would make "b'…'" of these, which is a valid secret or name, but not the one meant.
    if value.is_instance_of::<PyBytes>() || value.is_instance_of::<PyByteArray>() {
        return Err(bad("expected a string, not bytes; decode them, or use `.hex()`".into()));
    }
    let spell = |value: &Bound<'_, PyAny>| value.str()?.extract::<String>();
    let spelt = if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        let items = value.try_iter().and_then(|items| items.map(|item| spell(&item?)).collect());
        items.map(|items: Vec<_>| items.join(","))
    } else {
        spell(value)
    };
    spelt.map_err(|error| bad(error.to_string()))
}
