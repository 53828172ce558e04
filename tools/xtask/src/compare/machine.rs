//! What the machine is, for the captions of tables.

use std::{env, fs, thread};

/// Such as `2 CPUs (AMD EPYC, family 26, AVX-512)`. A virtual machine's model name alone may not
/// tell one generation from the next.
pub(crate) fn describe() -> String {
    format!("{} CPUs ({})", cpus(), model(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()))
}

/// How many CPUs this program and its children may use.
pub(crate) fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn model(cpuinfo: &str) -> String {
    let field = |name| {
        cpuinfo.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
    };
    let has = |flag| field("flags").is_some_and(|flags| flags.split(' ').any(|one| one == flag));
    let vectors = [("avx512f", "AVX-512"), ("avx2", "AVX2")].into_iter().find(|set| has(set.0));
    let mut parts = vec![field("model name").unwrap_or(env::consts::ARCH).to_owned()];
    parts.extend(field("cpu family").map(|family| format!("family {family}")));
    parts.extend(vectors.map(|(_, name)| name.to_owned()));
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_is_named_with_its_family_and_its_widest_vectors() {
        let cpuinfo = "cpu family\t: 26\nmodel name\t: AMD EPYC\nflags\t: fpu avx2 avx512f\n";
        assert_eq!(model(cpuinfo), "AMD EPYC, family 26, AVX-512");
        assert_eq!(model(""), env::consts::ARCH);
    }
}
