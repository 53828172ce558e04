//! The table of keys. Strings, builder methods and variables all go through it.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::values::{self, Parsed};
use super::{alternatives, invalid, is_invisible, pairs, printable};
use crate::Result;
use crate::store::StoreUrl;

/// The most ranks that a world can have.
pub(super) const MAX_SIZE: usize = 1 << 16;

const MIB: usize = 1 << 20;

/// The value of every key that has been set.
#[derive(Clone, Debug, Default)]
pub(super) struct Values {
    pub transport: Option<Vec<String>>,
    pub interface: Option<Vec<String>>,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    pub store: Option<StoreUrl>,
    pub timeout: Option<Duration>,
    pub heartbeat: Option<Duration>,
    pub node: Option<String>,
    pub secret: Option<Secret>,
    pub ports: Option<RangeInclusive<u16>>,
    pub job: Option<String>,
    pub algorithm: Option<String>,
    pub deterministic: Option<bool>,
    pub accumulate: Option<&'static str>,
    pub eager_limit: Option<usize>,
    pub frame_size: Option<usize>,
    pub segment_size: Option<usize>,
    pub gid_index: Option<u8>,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub ibgda_mode: Option<&'static str>,
    pub ibgda_queues: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

pub(super) struct Key {
    pub name: &'static str,
    store: fn(&mut Values, &str) -> Parsed<()>,
}

/// Pairs each field of [`Values`] with the parser of its text.
macro_rules! keys {
    ($($name:ident: $parse:expr,)*) => {
        &[$(Key {
            name: stringify!($name),
            store: |values, text| $parse(text).map(|value| values.$name = Some(value)),
        }),*]
    };
}

pub(super) const KEYS: &[Key] = keys! {
    transport: |text: &str| values::list(&text.to_lowercase(), "`tcp` or `shm,tcp`"),
    interface: |text| values::list(text, "`eth0`, `10.0.0.7` or `eth0,eth1`"),
    rank: |text| values::integer(text, 0..=MAX_SIZE - 1),
    size: |text| values::integer(text, 1..=MAX_SIZE),
    store: StoreUrl::parse,
    timeout: values::duration,
    heartbeat: values::duration,
    node: values::name,
    secret: |text: &str| Ok(Secret(text.to_owned())),
    ports: values::ports,
    job: values::name,
    algorithm: |text: &str| values::name(&text.to_lowercase()),
    deterministic: values::boolean,
    accumulate: |text| values::one_of(text, &["native", "f32"]),
    eager_limit: |text| values::size_within(text, 0..=MIB),
    frame_size: |text| values::size_within(text, 8..=MIB),
    segment_size: |text| values::size_within(text, 8..=1024 * MIB),
    gid_index: |text| values::byte(text, u8::MAX),
    traffic_class: |text| values::byte(text, u8::MAX),
    service_level: |text| values::byte(text, 15),
    ibgda_mode: |text| values::one_of(text, &["proxy", "direct"]),
    ibgda_queues: |text| values::integer(text, 1..=16),
};

/// Unlike other quotes, these may end a word.
const APOSTROPHES: [char; 2] = ['\'', '’'];

impl Key {
    pub(super) fn apply(&self, values: &mut Values, text: &str) -> Result<()> {
        if text.is_empty() {
            return Err(invalid(format!("`{}` has no value; give one or leave it out", self.name)));
        }
        // A secret is any text. In other values, these would pass as part of a name or a path.
        let bare = if self.name == "secret" { "" } else { text.trim() };
        let closes = |c| pairs::is_quote(c) && !APOSTROPHES.contains(&c);
        let outcome = if bare.starts_with(pairs::is_quote) || bare.ends_with(closes) {
            Err("a quote is part of the value; remove it".into())
        } else if bare.contains(|c: char| is_invisible(c) && !c.is_whitespace()) {
            Err("it holds an invisible character; type it again".into())
        } else {
            (self.store)(values, text)
        };
        outcome.map_err(|hint| invalid(format!("bad {} `{}`: {hint}", self.name, printable(text))))
    }

    pub(super) fn variable(&self) -> String {
        format!("TENON_{}", self.name.to_uppercase())
    }
}

pub(super) fn find(name: &str) -> Result<&'static Key> {
    KEYS.iter().find(|key| key.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names: Vec<_> = KEYS.iter().map(|key| key.name).collect();
        invalid(format!("unknown key `{}`: {}", printable(name), alternatives(name, &names)))
    })
}
