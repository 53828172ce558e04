//! Which store a job uses, once the config and the launcher have both been consulted.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::store::{Store, StoreAddress};

/// The store through which the ranks find each other, and who serves it.
#[derive(Clone)]
pub(crate) enum StoreChoice {
    /// A TCP store that rank 0 serves.
    Hosted(StoreAddress),
    /// A TCP store that the launcher serves.
    Launcher(StoreAddress),
    /// A folder that the user named.
    File(PathBuf),
    /// A temporary folder, for ranks on one host.
    TempFolder(PathBuf),
    #[cfg(feature = "redis")]
    Redis(crate::store::RedisUrl),
    /// The user's own.
    Given(Arc<dyn Store>),
}

impl StoreChoice {
    pub(crate) fn address(&self) -> Option<&StoreAddress> {
        match self {
            Self::Hosted(address) | Self::Launcher(address) => Some(address),
            #[cfg(feature = "redis")]
            Self::Redis(url) => Some(&url.address),
            Self::File(_) | Self::TempFolder(_) | Self::Given(_) => None,
        }
    }
}

impl fmt::Debug for StoreChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hosted(address) => write!(f, "the store at {address}"),
            Self::Launcher(address) => write!(f, "the launcher's store at {address}"),
            Self::File(folder) | Self::TempFolder(folder) => {
                write!(f, "the store at file://{}", folder.display())
            }
            #[cfg(feature = "redis")]
            Self::Redis(url) => write!(f, "the store at {url}"),
            Self::Given(_) => f.write_str("the given store"),
        }
    }
}
