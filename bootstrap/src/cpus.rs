//! Counts the CPUs that the ranks on a machine have between them, which may be fewer than the ranks.
//!
//! No rank can tell by itself: a pinned rank sees one CPU, and a rank under a quota sees them all.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The CPUs that one rank may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cpus {
    /// The same for all ranks under one kernel, whatever their containers or node names.
    pub(crate) machine: String,
    /// Its affinity mask.
    allowed: Vec<u16>,
    /// The cgroup above this rank with the smallest CPU quota, and that quota in CPUs.
    quota: Option<(String, f64)>,
}

impl Cpus {
    pub(crate) fn here() -> Self {
        let host = crate::net::host_name();
        let quota = quota().map(|(group, cpus)| (format!("{host}:{group}"), cpus));
        let machine = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or(host);
        Self { machine, allowed: allowed(), quota }
    }

    /// The whole CPUs that there are for each of the given ranks of one machine. With none, the
    /// machine is oversubscribed.
    pub(crate) fn for_each(ranks: &[&Self]) -> usize {
        let (mut allowed, mut groups, mut time) = (HashSet::new(), Vec::new(), 0.0);
        for rank in ranks {
            allowed.extend(rank.allowed.iter().map(|&cpu| usize::from(cpu)));
            match &rank.quota {
                None => time = f64::INFINITY,
                Some((group, _)) if groups.contains(&group) => {}
                Some((group, cpus)) => {
                    groups.push(group);
                    time += cpus;
                }
            }
        }
        (time.min(allowed.len() as f64) / ranks.len() as f64) as usize
    }
}

fn allowed() -> Vec<u16> {
    #[cfg(target_os = "linux")]
    if let Ok(set) = rustix::thread::sched_getaffinity(None) {
        let all = 0..rustix::thread::CpuSet::MAX_CPU;
        return all.filter(|&cpu| set.is_set(cpu)).map(|cpu| cpu as u16).collect();
    }
    (0..std::thread::available_parallelism().map_or(1, |count| count.get() as u16)).collect()
}

fn quota() -> Option<(String, f64)> {
    let membership = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = membership.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("/");
    let read = |path: String| fs::read_to_string(path).ok();
    let version_1 = || {
        let allowance = read("/sys/fs/cgroup/cpu/cpu.cfs_quota_us".into())?;
        Some(allowance + &read("/sys/fs/cgroup/cpu/cpu.cfs_period_us".into())?)
    };
    Path::new(path)
        .ancestors()
        .filter_map(|group| {
            let group = group.display().to_string();
            let limit = read(format!("/sys/fs/cgroup{group}/cpu.max")).or_else(version_1)?;
            // "max 100000" and "-1 100000" both mean no limit, and neither parses.
            let mut numbers = limit.split_whitespace().map(str::parse::<u64>);
            Some((group, numbers.next()?.ok()? as f64 / numbers.next()?.ok()? as f64))
        })
        .min_by(|a, b| a.1.total_cmp(&b.1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(allowed: &[u16], quota: Option<(&str, f64)>) -> Cpus {
        let quota = quota.map(|(group, cpus)| (group.to_owned(), cpus));
        Cpus { machine: String::new(), allowed: allowed.to_vec(), quota }
    }

    #[test]
    fn ranks_pinned_to_different_cpus_are_not_oversubscribed() {
        assert_eq!(Cpus::for_each(&[&rank(&[0], None), &rank(&[1], None)]), 1);
        assert_eq!(Cpus::for_each(&[&rank(&[0], None), &rank(&[0], None)]), 0);
    }

    #[test]
    fn ranks_that_may_use_the_same_cpus_divide_them() {
        let free = rank(&[0, 1, 2, 3, 4, 5, 6], None);
        assert_eq!(Cpus::for_each(&[&free, &free, &free]), 2);
    }

    #[test]
    fn a_quota_counts_once_for_the_ranks_that_share_it() {
        let (a, b) = (rank(&[0, 1, 2], Some(("a", 1.0))), rank(&[0, 1, 2], Some(("b", 1.0))));
        assert_eq!(Cpus::for_each(&[&a, &a]), 0);
        assert_eq!(Cpus::for_each(&[&a, &b]), 1);
    }
}
