//! Lets ranks meet through any object that has the methods of PyTorch's `Store`.

use std::sync::Mutex;

use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tenon::store::{Store, async_trait};
use tenon::{Error, ErrorKind, Result};

use crate::error::{describe, type_name};
use crate::mutex::lock;
use crate::shutdown;

pub(crate) struct ObjectStore {
    object: Py<PyAny>,
    /// A `KeyboardInterrupt` or the like that was raised inside a method, for `connect` to raise.
    pub(crate) interrupt: Mutex<Option<PyErr>>,
}

impl ObjectStore {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> Result<Self> {
        let methods = ["set", "get", "add", "check"];
        if let Some(method) = methods.iter().find(|&&method| object.getattr(method).is_err()) {
            let message = format!(
                "bad store: a {} has no method `{method}`; pass a URL, or an object with {}",
                type_name(object),
                methods.join(", ")
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(Self { object: object.clone().unbind(), interrupt: Mutex::default() })
    }

    /// Calls the store with the GIL. The rendezvous retries every error but one of the kind
    /// `Config`, so that is the kind for exceptions which a retry cannot help.
    fn ask<T>(&self, act: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        let answer = shutdown::attach(|py| {
            act(self.object.bind(py)).map_err(|error| {
                let message = format!("the store raised {}", describe(error.value(py)));
                if !error.is_instance_of::<PyException>(py) {
                    let _earlier = lock(&self.interrupt).replace(error);
                } else if !error.is_instance_of::<PyTypeError>(py) {
                    return Error::new(ErrorKind::Rendezvous, message);
                }
                Error::new(ErrorKind::Config, message)
            })
        });
        answer.unwrap_or_else(|| Err(Error::new(ErrorKind::Config, "the interpreter is exiting")))
    }
}

#[async_trait]
impl Store for ObjectStore {
    async fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.ask(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    async fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        // PyTorch's `get` would wait for a missing key.
        self.ask(|store| match store.call_method1("check", ([key],))?.is_truthy()? {
            true => store.call_method1("get", (key,))?.extract().map(Some),
            false => Ok(None),
        })
    }

    async fn add(&self, key: &str, delta: i64) -> Result<i64> {
        self.ask(|store| store.call_method1("add", (key, delta))?.extract())
    }

    fn server(&self) -> Option<(String, u16)> {
        let server = self.ask(|store| {
            // PyTorch wraps its `TCPStore` in several layers of `PrefixStore`.
            let inner = store.getattr_opt("_underlying_non_prefix_store")?;
            let store = inner.as_ref().unwrap_or(store);
            Ok((store.getattr("host")?.extract()?, store.getattr("port")?.extract()?))
        });
        server.ok()
    }
}
