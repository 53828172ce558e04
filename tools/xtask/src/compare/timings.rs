//! The times from one run of a benchmark, and how they are read from a driver's output.

use std::collections::BTreeMap;

use super::job::Size;

/// Microseconds for one call at each size, from one run.
pub(crate) type Timings = BTreeMap<Size, f64>;

/// Reads a driver's lines of `size microseconds`, and skips any others, such as libraries' banners.
/// Lines are matched to `sizes` by their order, since a driver may round a size.
pub(crate) fn parse(output: &str, sizes: &[Size]) -> Timings {
    let times = output.lines().filter_map(|line| {
        let (size, time) = line.split_once(' ')?;
        size.parse::<u64>().ok().and(time.parse().ok())
    });
    sizes.iter().copied().zip(times).collect()
}

/// Why none of a driver's times count, if it says so: the library cannot run here, or is wrong.
pub(crate) fn unusable(output: &str) -> Option<&str> {
    output.lines().find_map(|line| line.strip_prefix("unusable: "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_are_skipped_and_sizes_never_reached_are_absent() {
        let output = "[Gloo] Rank 0 is connected\n16 0.5\n2 more processes\n1024 1.25\n";
        let timings = parse(output, &[Size(8), Size(1024), Size(65536)]);
        assert_eq!(timings, Timings::from([(Size(8), 0.5), (Size(1024), 1.25)]));
        assert_eq!(unusable(output), None);
    }

    #[test]
    fn a_driver_may_disown_its_times() {
        assert_eq!(unusable("1 0.5\nunusable: its result is wrong\n"), Some("its result is wrong"));
    }
}
