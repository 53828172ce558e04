//! Writes a check for each item of Tenon's `sys` module, for `tests/layout.rs` to run.
//!
//! The checks come from the module's source, so no item can be forgotten: one whose counterpart
//! cannot be found fails the build.

use std::path::Path;
use std::{env, fs};

use syn::{Field, Ident, Item, Visibility};

const SYS: &str = "../../verbs/src/sys.rs";

/// Where a constant's counterpart is, by the start of its name, which `@` stands for.
const CONSTANTS: &[(&str, &str)] = &[
    ("IBV_ACCESS_", "rdma_sys::ibv_access_flags::@.0"),
    ("IBV_CQ_INIT_ATTR_MASK_", "rdma_sys::ibv_cq_init_attr_mask::@.0"),
    ("IBV_EVENT_", "rdma_sys::ibv_event_type::@"),
    ("IBV_FORK_", "rdma_sys::@"),
    // These belong to an enum with no name, which rdma-sys leaves out.
    ("IBV_LINK_LAYER_", "ibverbs_sys::@"),
    ("IBV_MTU_", "rdma_sys::ibv_mtu::@"),
    ("IBV_PARENT_DOMAIN_", "rdma_sys::ibv_parent_domain_init_attr_mask::@.0"),
    ("IBV_PORT_", "rdma_sys::ibv_port_state::@"),
    ("IBV_QP_", "rdma_sys::ibv_qp_attr_mask::@.0"),
    ("IBV_QPS_", "rdma_sys::ibv_qp_state::@"),
    ("IBV_QPT_", "rdma_sys::ibv_qp_type::@"),
    ("IBV_SEND_", "rdma_sys::ibv_send_flags::@.0"),
    ("IBV_WC_RECV", "rdma_sys::ibv_wc_opcode::@"),
    ("IBV_WC_", "rdma_sys::ibv_wc_status::@"),
    ("IBV_WR_", "rdma_sys::ibv_wr_opcode::@"),
];

/// What rdma-sys calls the types and fields that have no name in C.
const RENAMED: &[(&str, &str)] = &[
    ("ibv_async_event_element", "ibv_async_event_element_t"),
    ("ibv_send_wr_rdma", "rdma_t"),
    ("ibv_send_wr_ud", "ud_t"),
    ("ibv_send_wr_wr", "wr_t"),
    ("imm_data", "imm_data_invalidated_rkey_union"),
];

/// Structs that only the library allocates, and of which Tenon declares only the start.
const PARTIAL: &[&str] = &["ibv_cq", "ibv_qp"];

/// A struct that grows at its start, and of which Tenon declares only the end.
const TAIL: &str = "verbs_context";

fn main() {
    println!("cargo::rerun-if-changed={SYS}");
    let module = syn::parse_file(&fs::read_to_string(SYS).unwrap()).unwrap();
    let checks: String = module.items.iter().map(check).collect();
    let file = Path::new(&env::var_os("OUT_DIR").unwrap()).join("checks.rs");
    fs::write(file, format!("{{\n{checks}}}")).unwrap();
}

fn check(item: &Item) -> String {
    match item {
        Item::Const(item) => constant(&item.ident.to_string()),
        Item::Struct(item) => layout(&item.ident, &item.fields),
        Item::Union(item) => layout(&item.ident, &item.fields.named),
        // An alias is checked as the type of the fields that use it.
        Item::Type(_) | Item::Use(_) => String::new(),
        _ => panic!("{SYS} has a kind of item that build.rs cannot check"),
    }
}

fn constant(name: &str) -> String {
    // Neither crate has the kernel's own constants, so they are read from the installed header.
    if name.starts_with("IB_UVERBS_") {
        let header = fs::read_to_string("/usr/include/infiniband/ib_user_ioctl_verbs.h").unwrap();
        let value =
            header.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(" ="));
        return format!("same_value!({name}, {});\n", value.unwrap().trim_end_matches(','));
    }
    let found = CONSTANTS.iter().find(|(start, _)| name.starts_with(start));
    let (_, theirs) = found.unwrap_or_else(|| panic!("add {name} to CONSTANTS in build.rs"));
    format!("same_value!({name}, {});\n", theirs.replace('@', name))
}

fn layout<'a>(name: &Ident, fields: impl IntoIterator<Item = &'a Field>) -> String {
    let (theirs, is_tail) = (renamed(name), name == TAIL);
    let size = if is_tail || PARTIAL.iter().any(|p| name == p) { "<=" } else { "==" };
    let skipped = match is_tail {
        true => format!("size_of::<rdma_sys::{theirs}>() - size_of::<sys::{name}>()"),
        false => "0".into(),
    };
    let mut checks = format!("same_layout!({name} {size} {theirs});\n");
    // A private field is padding, which shows in the offsets after it and in the size.
    for field in fields.into_iter().filter(|field| matches!(field.vis, Visibility::Public(_))) {
        let field = field.ident.as_ref().unwrap();
        checks +=
            &format!("same_field!({name}.{field}, {theirs}.{}, {skipped});\n", renamed(field));
    }
    checks
}

fn renamed(name: &Ident) -> String {
    let found = RENAMED.iter().find(|(ours, _)| name == ours);
    found.map_or(name.to_string(), |(_, theirs)| theirs.to_string())
}
