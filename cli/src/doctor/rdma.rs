//! libibverbs, the locked-memory limit, the RDMA cards, and the rails that a rank would use.

use std::path::Path;

use serde_json::json;
use tenon::Result;
use tenon_transport_core::Settings;
use tenon_transport_ibverbs::survey::{
    Card, Choice, Host, Libibverbs, LinkLayer, Port, Request, Vendor,
};

use super::report::{Finding, Section};

pub(super) fn section(settings: Option<&Settings>) -> Section {
    examine(&Host::here(), settings.map(Request::from).as_ref())
}

/// The same for a host that exists only as files.
pub(super) fn under(root: &Path, interface: Option<&str>) -> Section {
    let entries = interface.into_iter().flat_map(|list| list.split(',')).map(String::from);
    examine(&Host::at(root), Some(&Request { entries: entries.collect(), ..Request::default() }))
}

/// Without a `request` the settings are wrong, and no rails are chosen.
fn examine(host: &Host, request: Option<&Request>) -> Section {
    let libibverbs = host.libibverbs();
    let mut findings = vec![library(&libibverbs), locked_memory(host)];
    for one in host.cards() {
        findings.push(card(host, one, libibverbs.as_ref().ok()));
        let gid_index = request.and_then(|request| request.gid_index);
        findings.extend(one.ports.iter().map(|one| port(one, gid_index)));
    }
    findings.extend(request.map(|request| rails(host, request)));
    Section { title: "RDMA", findings }
}

fn library(found: &Result<Libibverbs>) -> Finding {
    let library = found.as_ref().ok();
    let mut providers: Vec<_> =
        library.into_iter().flat_map(Libibverbs::providers).map(|(name, _)| name).collect();
    providers.sort();
    providers.dedup();
    let text = library.map_or("not found".into(), |library| {
        let abi = library.abi.map_or("unknown".into(), |abi| abi.to_string());
        let providers = if providers.is_empty() { "none".into() } else { providers.join(" ") };
        format!("{}, ABI {abi}, providers: {providers}", library.path)
    });
    let fields = json!({
        "path": library.map(|library| &library.path),
        "abi": library.and_then(|library| library.abi),
        "providers": providers,
    });
    Finding::new("libibverbs", "libibverbs", text, fields).with_problem(found.as_ref().err())
}

fn locked_memory(host: &Host) -> Finding {
    let memory = host.locked_memory();
    let fields = json!({"limit_bytes": memory.limit, "exempt": memory.exempt});
    Finding::new("locked_memory", "locked memory", memory.to_string(), fields)
        .with_problem(memory.check().err().as_ref())
}

fn card(host: &Host, card: &Card, library: Option<&Libibverbs>) -> Finding {
    // A missing library has its own row, and the provider of an unknown driver may well be there.
    let provider = library.filter(|_| card.provider().is_some()).map(|l| l.provider(card));
    let provider = provider.transpose();
    let problem = host.access(card).err().or(provider.clone().err());
    let pci_id = card.pci_id.map(|(vendor, device)| format!("{vendor:04x}:{device:04x}"));
    let text = [
        Some(card.vendor.to_string()),
        pci_id.as_ref().map(|id| format!("PCI {id}")),
        card.driver.as_ref().map(|driver| format!("driver {driver}")),
        card.numa_node.map(|node| format!("NUMA node {node}")),
    ];
    let fields = json!({
        "name": card.name,
        "vendor": match card.vendor {
            Vendor::Nvidia => "nvidia",
            Vendor::Broadcom => "broadcom",
            Vendor::Amd => "amd",
            Vendor::Software => "software",
            Vendor::Other => "other",
        },
        "pci_id": pci_id,
        "driver": card.driver,
        "numa_node": card.numa_node,
        "provider": provider.ok(),
    });
    Finding::new("card", &card.name, list(text), fields).with_problem(problem.as_ref())
}

fn port(port: &Port, gid_index: Option<u8>) -> Finding {
    let found = port.gid(gid_index);
    let gid = found.as_ref().ok();
    let text = [
        Some(port.state.clone()),
        Some(port.link_layer.to_string()),
        Some(format!("{} Gb/s", port.rate)),
        port.mtu.map(|mtu| format!("MTU {mtu}")),
        port.lid.map(|lid| format!("LID {lid}")),
        gid.map(|gid| format!("GID {gid}")),
    ];
    let fields = json!({
        "card": port.card,
        "port": port.number,
        "state": port.state,
        "link_layer": match port.link_layer {
            LinkLayer::InfiniBand => "infiniband",
            LinkLayer::Ethernet => "ethernet",
            LinkLayer::Other => "other",
        },
        "rate_gbit_s": port.rate,
        "mtu": port.mtu,
        "lid": port.lid,
        "interfaces": port.interfaces,
        "gid_index": gid.map(|gid| gid.index),
        "gid": gid.map(|gid| gid.address.to_string()),
    });
    Finding::new("port", &port.to_string(), list(text), fields).with_problem(found.as_ref().err())
}

fn rails(host: &Host, request: &Request) -> Finding {
    let outcome = host.explain(request);
    let (choices, reason) = outcome.clone().ok().unzip();
    let choices = choices.unwrap_or_default();
    let name = |Choice { card, port, gid_index }: &_| format!("{card}:{port} (GID {gid_index})");
    let names: Vec<_> = choices.iter().map(name).collect();
    let text =
        reason.as_ref().map_or("none".into(), |r| format!("{}, because {r}", names.join(", ")));
    let object = |c: &Choice| json!({"card": c.card, "port": c.port, "gid_index": c.gid_index});
    let fields = json!({"rails": Vec::from_iter(choices.iter().map(object)), "reason": reason});
    Finding::new("rails", "rails", text, fields).with_problem(outcome.as_ref().err())
}

fn list(parts: impl IntoIterator<Item = Option<String>>) -> String {
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}
