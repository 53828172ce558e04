//! Turns the flags of a command into a [`Config`], which checks the keys and values.

use anyhow::{Context, Result};
use tenon::Config;

/// The flag `--set`.
#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Overrides {
    /// Set any setting, a transport's own included, such as frame_size=64K; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Overrides {
    /// A config of `flags`, which are the keys that have a flag of their own, and then of each
    /// `--set` in order. Of two values for one key, the later wins.
    pub(crate) fn config(&self, flags: &[(&str, Option<&str>)]) -> Result<Config> {
        let mut config = Config::new();
        for &(key, value) in flags {
            if let Some(value) = value {
                config = config.set(key, value)?;
            }
        }
        for text in &self.set {
            // The error does not repeat the text, which may be a secret.
            let (key, value) =
                split(text).context("--set takes KEY=VALUE, as in --set timeout=30s")?;
            config = config.set(key, value)?;
        }
        Ok(config)
    }

    /// Whether some `--set` gives `key` a value.
    pub(crate) fn contains(&self, key: &str) -> bool {
        self.set.iter().filter_map(|text| split(text)).any(|(k, _)| k.eq_ignore_ascii_case(key))
    }
}

fn split(text: &str) -> Option<(&str, &str)> {
    text.split_once('=').map(|(key, value)| (key.trim(), value))
}
