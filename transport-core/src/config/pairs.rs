//! Splits a string into `key=value` pairs.

use super::{invalid, keys, printable};
use crate::{Error, Result};

pub(super) fn split(text: &str) -> Result<Vec<(&'static str, &str)>> {
    let mut pairs: Vec<(&str, &str)> = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (key, value, after) = pair(rest).map_err(|error| match pairs.last() {
            // What fails to parse here may be the second word of an unquoted secret.
            Some(("secret", _)) if keys::find(word(rest).0).is_err() => {
                let names: Vec<_> = keys::KEYS.iter().map(|key| key.name).collect();
                invalid(format!(
                    "what follows the secret is not a key; quote a secret that holds spaces, or \
                     choose from {}",
                    names.join(", ")
                ))
            }
            _ => error,
        })?;
        pairs.push((key, value));
        rest = after.trim_start();
    }
    Ok(pairs)
}

/// The first pair of `text`, and what follows it.
fn pair(text: &str) -> Result<(&'static str, &str, &str)> {
    let (name, rest) = word(text);
    let Some(rest) = rest.trim_start().strip_prefix('=').filter(|_| !name.is_empty()) else {
        return Err(not_a_pair(name));
    };
    let key = keys::find(name)?.name;
    let start = rest.trim_start();
    if let Some(quote) = start.chars().next().filter(|c| matches!(c, '"' | '\'')) {
        let (value, rest) = start[1..]
            .split_once(quote)
            .ok_or_else(|| invalid(format!("the value of `{key}` lacks its closing {quote}")))?;
        return Ok((key, value, rest));
    }
    // In `node= rank=1` the value is missing: it is not `rank=1`.
    let (next, after_next) = word(start);
    if start.len() < rest.len() && after_next.starts_with('=') && keys::find(next).is_ok() {
        return Ok((key, "", start));
    }
    let (value, rest) = start.split_once(char::is_whitespace).unwrap_or((start, ""));
    Ok((key, value, rest))
}

fn word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(text.len()))
}

fn not_a_pair(word: &str) -> Error {
    let found = if word.is_empty() { "=".into() } else { printable(word) };
    invalid(format!("expected `key=value`, as in `transport=tcp`, but found `{found}`"))
}
