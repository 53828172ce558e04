//! Splits a string into `key=value` pairs.

use tenon_transport_core::{Error, Result};

use super::{invalid, keys, printable};

/// The kinds of quote. A quoted value ends at the next quote of the kind that opened it. Curly ones
/// are included because editors put them in place of straight ones.
const QUOTES: [&str; 4] = ["\"", "'", "“”„", "‘’‚"];
/// What other formats put between pairs.
const SEPARATORS: [char; 2] = [',', ';'];

pub(super) fn split(text: &str) -> Result<Vec<(&'static str, &str)>> {
    let mut pairs: Vec<(&str, &str)> = Vec::new();
    let mut rest = text.trim_start_matches('\u{feff}').trim_start();
    while !rest.is_empty() {
        let (key, value, after) = pair(rest).map_err(|error| match pairs.last() {
            // What fails to parse here may be the second word of an unquoted secret.
            Some(("secret", _)) if keys::find(word(rest).0).is_err() => invalid(format!(
                "what follows the secret is not a key; quote a secret that holds spaces, or \
                     choose from {}",
                keys::names().join(", ")
            )),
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
    if let Some(quote) = start.chars().next()
        && let Some(kind) = QUOTES.iter().find(|kind| kind.contains(quote))
    {
        let (value, rest) = start[quote.len_utf8()..]
            .split_once(|c| kind.contains(c))
            .ok_or_else(|| invalid(format!("the value of `{key}` lacks its closing {quote}")))?;
        return Ok((key, value, rest));
    }
    // In `node= rank=1` the value is missing: it is not `rank=1`.
    let (next, after_next) = word(start);
    if start.len() < rest.len() && after_next.starts_with('=') && keys::find(next).is_ok() {
        return Ok((key, "", start));
    }
    let (value, rest) = start.split_once(char::is_whitespace).unwrap_or((start, ""));
    let is_pair =
        |part: &str| part.split_once('=').is_some_and(|(name, _)| keys::find(name).is_ok());
    if value.ends_with(SEPARATORS) || value.split(SEPARATORS).skip(1).any(is_pair) {
        return Err(invalid(format!(
            "a `,` or `;` follows the value of `{key}`; put only spaces between pairs, and none \
             in a comma list unless it is quoted"
        )));
    }
    Ok((key, value, rest))
}

pub(super) fn is_quote(c: char) -> bool {
    QUOTES.iter().any(|kind| kind.contains(c))
}

fn word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(text.len()))
}

fn not_a_pair(word: &str) -> Error {
    let found = if word.is_empty() { "=".into() } else { printable(word) };
    invalid(format!("expected `key=value`, as in `transport=tcp`, but found `{found}`"))
}
