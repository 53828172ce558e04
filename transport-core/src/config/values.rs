//! Parsers of single values. An error says what was expected and never repeats the text: the
//! caller knows how much of that is safe to show.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{alternatives, invalid, printable};
use crate::Result;

pub(super) type Parsed<T> = Result<T, String>;

/// For ever in practice, yet far from overflowing an `Instant`.
pub const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

const MAX_NAME: usize = 255;
const SIZE_UNITS: [(&str, usize); 3] = [("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)];

/// Reads a number of bytes. `K`, `M` and `G` are powers of 1024, and may end in `B` or `iB`.
///
/// ```
/// assert_eq!(tenon_transport_core::parse_size("64K")?, 65_536);
/// # Ok::<(), tenon_transport_core::Error>(())
/// ```
///
/// # Errors
/// [`ErrorKind::Config`](crate::ErrorKind::Config) if `text` is not a size that fits a `usize`.
pub fn parse_size(text: &str) -> Result<usize> {
    size(text).ok_or_else(|| {
        invalid(format!("bad size `{}`: expected bytes, as in 512, 64K or 1G", printable(text)))
    })
}

fn size(text: &str) -> Option<usize> {
    let (number, unit) = split_unit(text);
    let unit = unit.to_ascii_uppercase();
    let (prefix, scale) =
        SIZE_UNITS.into_iter().find(|(prefix, _)| unit.starts_with(prefix)).unwrap_or(("", 1));
    match &unit[prefix.len()..] {
        "" | "B" => {}
        "IB" if scale > 1 => {}
        _ => return None,
    }
    number.parse::<usize>().ok()?.checked_mul(scale)
}

pub(super) fn show_size(bytes: usize) -> String {
    match SIZE_UNITS.into_iter().find(|&(_, scale)| bytes > 0 && bytes.is_multiple_of(scale)) {
        Some((unit, scale)) => format!("{}{unit}", bytes / scale),
        None => bytes.to_string(),
    }
}

pub(super) fn size_within(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    size(text).filter(|bytes| range.contains(bytes)).ok_or_else(|| {
        format!("expected bytes, from {} to {}", show_size(*range.start()), show_size(*range.end()))
    })
}

pub(super) fn byte(text: &str, most: u8) -> Parsed<u8> {
    integer(text, 0..=most.into()).map(|number| number as u8)
}

pub(super) fn integer(text: &str, range: RangeInclusive<usize>) -> Parsed<usize> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number
        .ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
}

/// Parses a time such as `30s`, or says what was expected.
pub fn duration(text: &str) -> Parsed<Duration> {
    const UNITS: [(&str, f64); 4] = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let (number, unit) = split_unit(text);
    let scale = UNITS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(unit));
    scale
        .zip(number.parse::<f64>().ok())
        .map(|((_, scale), number)| (number * scale).min(LONGEST.as_secs_f64()))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| {
            "expected a time above zero with a unit, as in 500ms, 30s, 1.5m or 2h".into()
        })
}

fn split_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..digits], text[digits..].trim_start())
}

pub(super) fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(first..=last),
        _ => Err("expected a range within 1-65535, as in 5000-5100".into()),
    }
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    let word = one_of(text, &["true", "false", "1", "0", "on", "off", "yes", "no"])?;
    Ok(matches!(word, "true" | "1" | "on" | "yes"))
}

pub(super) fn one_of(text: &str, words: &[&'static str]) -> Parsed<&'static str> {
    let found = words.iter().find(|word| word.eq_ignore_ascii_case(text.trim()));
    found.copied().ok_or_else(|| alternatives(text, words))
}

/// Names turn up in logs and errors, so one that may have swallowed another pair is refused.
pub(super) fn name(text: &str) -> Parsed<String> {
    let text = text.trim();
    let misfit = |c: char| c == '=' || c.is_control();
    if text.is_empty() || text.len() > MAX_NAME || text.contains(misfit) {
        return Err(format!("expected a name of 1 to {MAX_NAME} bytes with no `=`"));
    }
    Ok(text.to_owned())
}

pub(super) fn list(text: &str, examples: &str) -> Parsed<Vec<String>> {
    let names: Parsed<_> = text.split(',').map(name).collect();
    names.map_err(|_| format!("expected a name or a comma list, as in {examples}"))
}
