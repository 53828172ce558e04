//! Maps the names that users type to the code that opens a device.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::rails::Bond;
use crate::{Device, Error, ErrorKind, Result, Settings};

/// What `transport=auto` stands for, best first.
const AUTO: [&str; 3] = ["shm", "ibverbs", "tcp"];
/// Names that Tenon reserves for its own back ends.
const OWN: [&str; 4] = ["tcp", "shm", "ibverbs", "ibgda"];

type Factory = Arc<dyn Fn(&Settings) -> Result<Box<dyn Device>> + Send + Sync>;

/// The transports that a config may name. An ordinary value: two worlds may use different ones.
#[derive(Clone, Default)]
pub struct Registry {
    factories: BTreeMap<String, Factory>,
}

/// One entry of the config's list, and its device or the reason why there is none.
pub(crate) struct Candidate {
    pub(crate) name: String,
    pub(crate) device: Result<Box<dyn Device>>,
}

impl Registry {
    /// A registry with no transports.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the transport `name`, or replaces it.
    ///
    /// `open` runs once for each world. It should fail with [`ErrorKind::Unavailable`] where the
    /// host lacks what it needs, so that a list of transports goes on to its next entry.
    #[must_use]
    pub fn with<D: Device + 'static>(
        mut self,
        name: &str,
        open: impl Fn(&Settings) -> Result<D> + Send + Sync + 'static,
    ) -> Self {
        let factory: Factory = Arc::new(move |settings| Ok(Box::new(open(settings)?)));
        self.factories.insert(name.to_lowercase(), factory);
        self
    }

    /// Like [`with`](Self::with), for a transport that opens a device on each of up to eight
    /// rails. Two ranks join their rails in order, as many as both have, and stripe over them.
    #[must_use]
    pub fn with_rails<D: Device + 'static>(
        self,
        name: &str,
        open: impl Fn(&Settings) -> Result<Vec<D>> + Send + Sync + 'static,
    ) -> Self {
        self.with(name, move |settings| {
            Bond::new(open(settings)?.into_iter().map(|rail| Box::new(rail) as _).collect())
        })
    }

    /// The names of the transports, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.factories.keys().map(String::as_str)
    }

    /// Opens and closes the transport `name`, and returns what its device says of itself.
    #[doc(hidden)]
    pub fn describe(&self, name: &str, settings: &Settings) -> Result<String> {
        let open = self.factories.get(name).ok_or_else(|| self.missing(name))?;
        Ok(open(settings)?.info().description)
    }

    /// Fails as `connect` would, if the transports that `settings` lists cannot be opened.
    #[doc(hidden)]
    pub fn check(&self, settings: &Settings) -> Result<()> {
        self.open(settings).map(drop)
    }

    /// Opens the transports that `settings` lists. At least one of them has a device.
    pub(crate) fn open(&self, settings: &Settings) -> Result<Vec<Candidate>> {
        let names = settings.transports().iter().flat_map(|name| match name.as_str() {
            "auto" => AUTO.to_vec(),
            name => vec![name],
        });
        let mut candidates = Vec::new();
        for name in names {
            let device = match self.factories.get(name) {
                Some(open) => open(settings).map_err(|e| e.during(format!("transport {name}"))),
                None => Err(self.missing(name)),
            };
            if let Err(error) = &device {
                if !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotBuiltIn) {
                    return Err(error.clone());
                }
                tracing::info!("passing over a transport: {error}");
            }
            candidates.push(Candidate { name: name.to_owned(), device });
        }
        let errors: Option<Vec<_>> = candidates.iter().map(|c| c.device.as_ref().err()).collect();
        match errors.as_deref() {
            Some(all @ [first, ..]) => {
                let reasons: Vec<_> = all.iter().map(ToString::to_string).collect();
                Err(Error::new(first.kind(), reasons.join("; ")))
            }
            _ => Ok(candidates),
        }
    }

    fn missing(&self, name: &str) -> Error {
        let here = self.names().chain(["auto"]).collect::<Vec<_>>().join(", ");
        if OWN.contains(&name) {
            let message = format!("transport {name:?} is not built in; this build has {here}");
            Error::new(ErrorKind::NotBuiltIn, message)
        } else {
            let message = format!("there is no transport {name:?}; choose from {here}");
            Error::new(ErrorKind::UnknownTransport, message)
        }
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}
