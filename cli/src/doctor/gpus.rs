//! The GPUs that this process would use, and their vendor's libraries. If there is no usable GPU,
//! the libraries of both vendors are listed.

use serde_json::json;
use tenon::ErrorKind;
use tenon::gpu::{Gpu, Vendor};
use tenon_gpu_kernels::runtime::{Library, check_compiler};

use super::report::{Finding, Section};

pub(super) fn section() -> Section {
    let vendor = Vendor::of_process().ok();
    let is_wanted = |library: &Library| vendor.is_none_or(|vendor| vendor == library.vendor());
    let mut findings = Vec::from_iter(Library::ALL.into_iter().filter(is_wanted).map(library));
    let has_no_runtime = || Library::Driver.version().is_err() && Library::Hip.version().is_err();
    match Gpu::count() {
        Ok(count) => findings.extend((0..count).map(gpu)),
        // The findings for those two libraries already report that.
        Err(error) if error.kind() == ErrorKind::Unavailable && has_no_runtime() => {}
        Err(error) => {
            let none = Finding::new("gpu", "GPUs", "none".into(), json!({"usable": false}));
            findings.push(none.with_problem(Some(&error)));
        }
    }
    Section::new("GPUs", findings)
}

fn library(library: Library) -> Finding {
    let (name, version) = (library.name(), library.version().map(|(a, b)| format!("{a}.{b}")));
    let (vendor, file) =
        (library.vendor(), library.file().ok().map(|file| file.display().to_string()));
    // comgr numbers its own versions.
    let product = if library == Library::Comgr { "version" } else { vendor.runtime() };
    let text = match (&version, &file) {
        (Ok(version), Some(file)) => format!("{product} {version}, {file}"),
        _ => "not found".into(),
    };
    let fields = json!({
        "name": name,
        "vendor": vendor.to_string(),
        "version": version.as_ref().ok(),
        "file": file,
    });
    Finding::new("gpu_library", name, text, fields).with_problem(version.as_ref().err())
}

fn gpu(ordinal: usize) -> Finding {
    let label = format!("GPU {ordinal}");
    match Gpu::open(ordinal).and_then(|gpu| Ok((gpu.memory()?, gpu))) {
        Ok(((free, total), gpu)) => {
            let (name, architecture) = (gpu.name(), gpu.architecture().to_string());
            let text =
                format!("{name}, {architecture}, {} of {} MiB free", free >> 20, total >> 20);
            let fields = json!({
                "ordinal": ordinal,
                "usable": true,
                "name": name,
                "vendor": gpu.vendor().to_string(),
                "architecture": architecture,
                "free_bytes": free,
                "total_bytes": total,
            });
            Finding::new("gpu", &label, text, fields)
                .with_problem(check_compiler(&gpu).err().as_ref())
        }
        Err(error) => {
            let fields = json!({"ordinal": ordinal, "usable": false});
            Finding::new("gpu", &label, "not usable".into(), fields).with_problem(Some(&error))
        }
    }
}
