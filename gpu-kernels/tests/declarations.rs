//! Tenon's declarations of AMD's functions, structs and constants agree with ROCm's own headers and
//! libraries, which are under `ROCM_PATH`.
//!
//! The tables of `src/runtime/sys` are read here with another `table!`, which turns each of their
//! lines into C++ that compiles only if the header says the same.

#![allow(non_camel_case_types, non_snake_case, dead_code, reason = "the tables have C's names")]

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use libloading::Library;

/// What one table declares. Types are the text of Rust's.
struct Table {
    status: &'static str,
    handles: Vec<&'static str>,
    aliases: Vec<(&'static str, &'static str)>,
    structs: Vec<Struct>,
    enums: Vec<&'static str>,
    /// Each with its type, if it is an enum's.
    constants: Vec<(&'static str, Option<&'static str>, i64)>,
    functions: Vec<(&'static str, Vec<&'static str>)>,
}

struct Struct {
    name: &'static str,
    size: usize,
    alignment: usize,
    /// The name, offset and size of each.
    fields: Vec<(&'static str, usize, usize)>,
}

macro_rules! table {
    (
        $library:ident -> $status:ident;
        handles { $($handle:ident),* }
        integers { $($alias:ident = $integer:ty;)* }
        structs { $($structure:ident { $($field:ident: $field_type:ty),* })* }
        flags { $($flag:ident = $bits:literal,)* }
        enums { $($enum:ident { $($variant:ident = $value:literal),* $(,)? })* }
        functions { $($function:ident($($argument:ident: $type:ty),* $(,)?);)* }
    ) => {
        $(#[repr(C)] struct $structure { $($field: $field_type),* })*

        pub(crate) fn table() -> crate::Table {
            crate::Table {
                status: stringify!($status),
                handles: vec![$(stringify!($handle)),*],
                aliases: vec![$((stringify!($alias), stringify!($integer))),*],
                structs: vec![$(crate::Struct {
                    name: stringify!($structure),
                    size: size_of::<$structure>(),
                    alignment: align_of::<$structure>(),
                    fields: vec![$((
                        stringify!($field),
                        std::mem::offset_of!($structure, $field),
                        size_of::<$field_type>(),
                    )),*],
                }),*],
                enums: vec![$(stringify!($enum)),*],
                constants: vec![
                    $((stringify!($flag), None, $bits),)*
                    $($((stringify!($variant), Some(stringify!($enum)), $value),)*)*
                ],
                functions: vec![$((stringify!($function), vec![$(stringify!($type)),*])),*],
            }
        }
    };
}

#[allow(unused_imports, reason = "most of the tables' types are only turned into text")]
#[path = "../src/runtime/sys"]
mod sys {
    pub(crate) mod comgr;
    pub(crate) mod hip;
    pub(crate) mod hiprtc;
    pub(crate) mod hsa;
}

const HIP_HEADER: &str = "hip/hip_runtime_api.h";

/// Each table, with its header and the library through which Tenon finds its symbols.
fn tables() -> [(Table, &'static str, &'static str); 4] {
    [
        (sys::hip::table(), HIP_HEADER, "libamdhip64.so"),
        (sys::hsa::table(), "hsa/hsa_ext_amd.h", "libamdhip64.so"),
        (sys::hiprtc::table(), "hip/hiprtc.h", "libhiprtc.so"),
        (sys::comgr::table(), "amd_comgr/amd_comgr.h", "libamd_comgr.so"),
    ]
}

fn rocm() -> PathBuf {
    std::env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into()).into()
}

/// A Rust type, in C.
fn in_c(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointee) = rust.strip_prefix("*mut") {
        return in_c(pointee) + "*";
    }
    if let Some(pointee) = rust.strip_prefix("*const") {
        return in_c(pointee) + " const*";
    }
    let name = match rust {
        "c_char" => "char",
        "c_int" => "int",
        "c_uint" => "unsigned",
        "c_ulonglong" => "unsigned long long",
        "c_void" => "void",
        "f32" => "float",
        "u64" => "uint64_t",
        "usize" => "size_t",
        own => own,
    };
    name.into()
}

impl Table {
    /// C++ that compiles after the header only if the two agree.
    fn assertions(&self) -> Vec<String> {
        let mut claims = Vec::new();
        claims.extend(self.handles.iter().map(|name| format!("std::is_pointer_v<{name}>")));
        claims.extend(self.enums.iter().map(|name| format!("sizeof({name}) == 4")));
        for (name, integer) in &self.aliases {
            claims.push(format!("std::is_same_v<{name}, {}>", in_c(integer)));
        }
        for Struct { name, size, alignment, fields } in &self.structs {
            claims.push(format!("sizeof({name}) == {size} && alignof({name}) == {alignment}"));
            for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
                claims.push(format!("offsetof({name}, {field}) == {offset}"));
                claims.push(format!("sizeof({name}::{field}) == {size}"));
            }
        }
        for (name, of, value) in &self.constants {
            claims.push(format!("{name} == {value}"));
            claims.extend(of.map(|of| format!("std::is_same_v<decltype({name}), {of}>")));
        }
        let mut lines = Vec::from_iter(claims.iter().map(|it| format!("static_assert({it});")));
        for (name, parameters) in &self.functions {
            // The first line needs the header to have the name. The second conflicts with the
            // header's declaration unless every type is the same.
            let parameters = Vec::from_iter(parameters.iter().map(|it| in_c(it))).join(", ");
            lines.push(format!("namespace declared {{ using ::{name}; }}"));
            lines.push(format!("extern \"C\" {} {name}({parameters});", self.status));
        }
        lines
    }

    /// The C++ compiler's complaints, if the table differs from `header`.
    fn compare_with(&self, header: &str) -> Result<(), String> {
        let mut compiler = Command::new("c++");
        compiler.args([
            "-std=c++17",
            "-fsyntax-only",
            "-D__HIP_PLATFORM_AMD__",
            "-xc++",
            "-",
            "-I",
        ]);
        compiler.arg(rocm().join("include")).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().expect("this test needs a C++ compiler");
        let includes =
            ["cstddef", "cstdint", "type_traits", header].map(|it| format!("#include <{it}>"));
        let source = [&includes[..], &self.assertions()].concat().join("\n");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
#[ignore = "needs ROCm's headers; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_every_declaration_agrees_with_its_header() {
    for (table, header, _) in tables() {
        table.compare_with(header).unwrap_or_else(|complaints| panic!("{header}: {complaints}"));
    }
}

#[test]
#[ignore = "needs ROCm's headers; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_a_wrong_declaration_of_each_kind_is_found() {
    type Mistake = fn(&mut Table);
    let mistakes: [(Mistake, &str); 5] = [
        (|table| table.functions.push(("hipFree", vec!["u64"])), "hipFree"),
        (|table| table.functions.push(("hipNoSuchCall", vec![])), "hipNoSuchCall"),
        (|table| table.constants.push(("hipErrorNotReady", None, 601)), "601"),
        (|table| table.structs[0].fields[1].1 += 4, "1164"),
        (|table| table.structs[1].size = 32, "32"),
    ];
    for (make, clue) in mistakes {
        let mut table = sys::hip::table();
        make(&mut table);
        let complaints = table.compare_with(HIP_HEADER).unwrap_err();
        assert!(complaints.contains(clue), "{complaints}");
    }
}

#[test]
#[ignore = "needs ROCm's libraries; run `cargo xtask hip`"]
fn on_the_stand_in_for_amd_every_function_is_in_the_real_library() {
    for (table, _, file) in tables() {
        // SAFETY: loading AMD's libraries asks nothing of the program, and nothing in them is called.
        let library = unsafe { Library::new(rocm().join("lib").join(file)) }.unwrap();
        // SAFETY: the symbol is only looked up.
        let has = |name: &str| unsafe { library.get::<*mut ()>(name.as_bytes()) }.is_ok();
        assert!(!has("stand_in_count"), "{file} is the stand-in");
        for (name, _) in table.functions {
            assert!(has(name), "{file} has no {name}");
        }
        // They start threads and register destructors, so they must stay loaded.
        std::mem::forget(library);
    }
}
