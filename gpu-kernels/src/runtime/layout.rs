//! Checks that a Rust struct has the same layout as the kernels' struct that it mirrors.
//!
//! Rust's sizes and offsets are appended to a kernel's source as `static_assert`s, so a struct that
//! has changed on only one side fails to compile, and the message names the field.

use crate::Vendor;

/// The [`Layout`] of a `#[repr(C)]` struct, for [`KernelSource::mirroring`](crate::KernelSource).
///
/// ```text
/// static SOURCE: KernelSource = source!("gemm.cu").mirroring(&[
///     layout!(Table as "Table" { to, addresses }),
///     layout!(Words as "tenon::Fault" { found, details as "what" }),
/// ]);
/// ```
///
/// A field has the same name in CUDA unless `as` gives another. Every field must be listed, unless
/// the list ends with `; ..`, which is for padding and for fields that CUDA divides differently.
macro_rules! layout {
    ($type:path as $name:literal { $($field:ident $(as $other:literal)?),* $(,)? $(; $rest:tt)? }) => {{
        use $crate::runtime::layout::{Field, Layout, size_of_field};
        type Mirror = $type;
        let _lists_every_field = |Mirror { $($field: _,)* $($rest)? }: &Mirror| {};
        let fields = const {
            &[$(Field {
                name: [$($other,)? stringify!($field)][0],
                offset: std::mem::offset_of!(Mirror, $field),
                size: size_of_field(|mirror: &Mirror| &mirror.$field),
            }),*]
        };
        Layout { name: $name, size: size_of::<Mirror>(), fields }
    }};
}

/// How Rust lays out its copy of the CUDA struct `name`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub(crate) name: &'static str,
    pub(crate) size: usize,
    pub(crate) fields: &'static [Field],
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Field {
    pub(crate) name: &'static str,
    pub(crate) offset: usize,
    pub(crate) size: usize,
}

pub(crate) const fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

impl Layout {
    /// The assertions, in the C++ of a vendor's compiler.
    pub(super) fn assertions(&self, vendor: Vendor) -> String {
        let Self { name: whole, size, fields } = self;
        let assertion = |holds, claim| format!("static_assert({holds}, \"in Rust, {claim}\");\n");
        let of_field = |Field { name, offset, size }: &Field| {
            let field = format!("(({whole}*)0)->{name}");
            // Neither compiler has the macro `offsetof`. This is how their front ends spell it.
            let actual = match vendor {
                Vendor::Nvidia => format!("__INTADDR__(&{field})"),
                Vendor::Amd => format!("__builtin_offsetof({whole}, {name})"),
            };
            let holds = format!("{actual} == {offset} && sizeof({field}) == {size}");
            assertion(holds, format!("{whole}::{name} has {size} bytes at offset {offset}"))
        };
        let of_whole =
            assertion(format!("sizeof({whole}) == {size}"), format!("{whole} has {size} bytes"));
        [of_whole].into_iter().chain(fields.iter().map(of_field)).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::KernelSource;
    use crate::runtime::compiler::{Target, compile};

    #[repr(C)]
    struct Pair {
        first: u32,
        second: [u64; 2],
    }

    #[test]
    #[ignore = "needs NVRTC; run `cargo xtask cuda`"]
    fn for_nvidia_a_struct_that_differs_from_its_mirror_does_not_compile() {
        check_mirrors(90.into());
    }

    #[test]
    #[ignore = "needs hipRTC; run `cargo xtask hip`"]
    fn for_amd_a_struct_that_differs_from_its_mirror_does_not_compile() {
        check_mirrors("gfx942".into());
    }

    fn check_mirrors(target: Target) {
        static LAYOUTS: &[super::Layout] = &[
            layout!(Pair as "n::Pair" { first, second as "rest" }),
            layout!(Pair as "n::Pair" { first; .. }),
        ];
        let compiled = |fields: &str| {
            let text = format!("namespace n {{ struct Pair {{ {fields} }}; }}").leak();
            compile(&KernelSource::new("pair.cu", text).mirroring(LAYOUTS), target, &[])
        };
        compiled("int first; long rest[2];").unwrap();
        for (fields, complaint) in [
            ("long rest[2]; int first;", "n::Pair::first has 4 bytes at offset 0"),
            ("long first; long rest[2];", "n::Pair::first has 4 bytes at offset 0"),
            ("int first; long rest[2]; int more;", "n::Pair has 24 bytes"),
        ] {
            let error = compiled(fields).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
