//! The settings that a transport declares for itself.
//!
//! The linker collects the declarations, and no [`Registry`](crate::Registry) is involved. A string
//! of settings is checked as it is parsed, often by a command-line parser that has no registry at
//! hand, and a misspelt key can be refused there only if every key in the program is known by then.

use std::fmt;

use crate::parse::Parsed;

/// A setting that a transport declares with [`keys!`](crate::keys), and reads with
/// [`Settings::get`](crate::Settings::get).
///
/// Errors and `Debug` output show the values of keys, so do not pass a password in one.
pub struct Key<T> {
    name: &'static str,
    default: T,
    parse: fn(&str) -> Parsed<T>,
    /// Turns a value into the text that ranks compare. `None` if ranks may differ.
    show: Option<fn(&T) -> String>,
}

impl<T> Key<T> {
    /// A key whose value is `default` unless the user gives some text. `parse` reads that text,
    /// with the white space around it removed. The module [`parse`](crate::parse) has parsers for
    /// the usual kinds of value.
    ///
    /// Every transport in a program shares one set of names, so start `name` with the transport's.
    /// If two transports declare the same name, a value must suit both. If `name` is one of Tenon's
    /// own, such as `timeout`, `connect` fails.
    ///
    /// # Panics
    /// Unless `name` consists of lower-case letters, digits and `_`. In a `static`, that is an
    /// error at compile time.
    pub const fn new(name: &'static str, default: T, parse: fn(&str) -> Parsed<T>) -> Self {
        assert!(is_valid(name), "a key's name consists of lower-case letters, digits and `_`");
        Self { name, default, parse, show: None }
    }

    /// Requires that all ranks have the same value, as `Display` shows it; an unset key counts as
    /// its default. If they do not, `connect` fails on every rank with both values. Ranks whose
    /// programs do not declare the key are left out of the comparison.
    #[must_use]
    pub const fn same_on_all_ranks(mut self) -> Self
    where
        T: fmt::Display,
    {
        self.show = Some(T::to_string);
        self
    }

    /// The name that users type.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Parses `text`, or returns the default if there is none. The text has already passed
    /// [`Declaration::check`], so parsing succeeds for every key that `keys!` declared.
    pub(crate) fn value(&self, text: Option<&str>) -> T
    where
        T: Clone,
    {
        text.and_then(|text| (self.parse)(text).ok()).unwrap_or_else(|| self.default.clone())
    }
}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("name", &self.name).finish_non_exhaustive()
    }
}

const fn is_valid(name: &str) -> bool {
    let mut rest = name.as_bytes();
    while let [b'a'..=b'z' | b'0'..=b'9' | b'_', after @ ..] = rest {
        rest = after;
    }
    rest.is_empty() && !name.is_empty()
}

/// Declares a transport's own settings.
///
/// Each [`Key`] then works as Tenon's own do: in a string, on the builder, as a `TENON_*` variable,
/// from `tenon bench --set`, and among the choices that an error lists.
///
/// ```
/// use tenon::Config;
/// use tenon::transport::{Key, keys, parse};
///
/// keys! {
///     /// How many birds carry each message.
///     static FLOCK: Key<u8> =
///         Key::new("pigeon_flock", 1, |text| parse::integer(text, 1..=12)).same_on_all_ranks();
/// }
///
/// let config: Config = "pigeon_flock=3".parse()?;
/// assert_eq!(config.settings()?.get(&FLOCK), 3);
/// assert_eq!(Config::new().with_key(&FLOCK, 4).settings()?.get(&FLOCK), 4);
///
/// let error = "pigeon_flock=13".parse::<Config>().unwrap_err();
/// assert!(error.to_string().contains("from 1 to 12"));
/// # Ok::<(), tenon::Error>(())
/// ```
#[macro_export]
macro_rules! keys {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty = $key:expr;)*) => {$(
        $(#[$attribute])*
        $visibility static $name: $type = $key;
        $crate::__private::submit! { $crate::resolve::Declaration::of(&$name) }
    )*};
}

/// A [`Key`] with the type of its value erased.
trait AnyKey: Sync + fmt::Debug {
    fn name(&self) -> &'static str;
    fn check(&self, text: &str) -> Parsed<()>;
    fn shared_value(&self, text: Option<&str>) -> Option<String>;
}

impl<T: Clone + Sync> AnyKey for Key<T> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn check(&self, text: &str) -> Parsed<()> {
        (self.parse)(text).map(drop)
    }

    fn shared_value(&self, text: Option<&str>) -> Option<String> {
        self.show.map(|show| show(&self.value(text)))
    }
}

/// One key that some transport in this program has declared.
#[derive(Debug)]
pub struct Declaration(&'static dyn AnyKey);

inventory::collect!(Declaration);

impl Declaration {
    /// The declaration of `key`.
    pub const fn of<T: Clone + Sync>(key: &'static Key<T>) -> Self {
        Self(key)
    }

    /// Every declaration in this program, in no particular order. Two may have the same name.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        inventory::iter::<Self>.into_iter()
    }

    /// The name that users type.
    pub fn name(&self) -> &'static str {
        self.0.name()
    }

    /// Parses `text`, and discards the value.
    ///
    /// # Errors
    /// What was expected instead.
    pub fn check(&self, text: &str) -> Parsed<()> {
        self.0.check(text)
    }

    /// The value of `text`, or the default, in the canonical spelling that ranks compare. `None` if
    /// ranks may differ in this key.
    pub fn shared_value(&self, text: Option<&str>) -> Option<String> {
        self.0.shared_value(text)
    }
}
