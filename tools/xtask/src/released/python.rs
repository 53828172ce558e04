//! Runs the release's Python examples, and the Python blocks of its docs, on today's wheel.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::plan::{self, Check, Plan};
use super::release::Release;
use super::shell::{self, Shell};
use super::tables::PYTHON_PROGRAMS;

const EXAMPLES: &str = "python/examples";

/// Failures are left in `shell`.
pub(super) fn run(release: &Release, plan: &Plan, shell: &Shell) -> Result<()> {
    let examples = Vec::from_iter(release.files.iter().filter(|file| file.starts_with(EXAMPLES)));
    ensure!(!examples.is_empty(), "the release has nothing in {EXAMPLES}");
    for file in examples {
        let text = release.read(file)?;
        let usage = text.find("torchrun ").and_then(|start| text[start..].lines().next());
        let line = usage.with_context(|| format!("{file} does not say how it is run"))?;
        let mut bash = shell.bash(line);
        shell.step(line, || shell::output(bash.current_dir(release.path(EXAMPLES))).map(drop));
    }

    for &(place, file, line) in PYTHON_PROGRAMS {
        release.write(file, plan.text(place).with_context(|| format!("no block at {place}"))?)?;
        shell.step(line, || shell::output(&mut shell.bash(line)).map(drop));
    }

    let fragments = plan.all(Check::Fragment).filter(|block| block.language == "python");
    let fragments = BTreeMap::from_iter(fragments.map(|block| (&block.place, &block.text)));
    release.write("fragments.json", &serde_json::to_string(&fragments)?)?;
    release.write("fragments.py", &plan::wrapper("fragments.py")?)?;
    let line = "tenon run -n 2 -- python fragments.py fragments.json";
    shell.step(line, || shell::output(&mut shell.bash(line)).map(drop));
    Ok(())
}
