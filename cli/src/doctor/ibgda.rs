//! Which modes of the ibgda transport a card can use, and why.

use serde_json::json;
use tenon::IbgdaMode;
use tenon::transport::verbs::Context;

use super::report::Finding;

pub(super) fn modes(card: &Context) -> [Finding; 2] {
    let found = tenon::transport::ibgda::direct_provider(card);
    let provider = found.as_ref().ok();
    let direct = provider.map_or("not usable".into(), |provider| {
        format!("usable through {provider}, if the GPU can map its doorbell")
    });
    let finding = |mode: IbgdaMode, text: String, usable: bool| {
        let is_direct = mode == IbgdaMode::Direct;
        let fields = json!({
            "card": card.name(),
            "mode": mode.to_string(),
            "usable": usable,
            "experimental": is_direct,
            "provider": provider.filter(|_| is_direct),
        });
        Finding::new("ibgda", card.name(), format!("ibgda_mode={mode}{text}"), fields)
    };
    [
        finding(IbgdaMode::Proxy, ": usable, as on any verbs card".into(), true),
        finding(
            IbgdaMode::Direct,
            format!(" (experimental, not run on hardware): {direct}"),
            found.is_ok(),
        )
        .with_problem(found.as_ref().err()),
    ]
}
