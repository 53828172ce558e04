//! The settings of the `ibverbs` transport, which `ibgda` obeys too.

use tenon_transport_core::{Key, keys, parse};

keys! {
    /// The entry of the port's GID table to send from. Without it, one is chosen.
    pub static GID_INDEX: Key<Option<u8>> =
        Key::new("gid_index", None, |text| parse::integer(text, 0..=u8::MAX).map(Some));

    /// The traffic class of packets: on RoCE, four times the DSCP.
    pub static TRAFFIC_CLASS: Key<u8> =
        Key::new("traffic_class", 0, |text| parse::integer(text, 0..=u8::MAX));

    /// The service level of packets.
    pub static SERVICE_LEVEL: Key<u8> =
        Key::new("service_level", 0, |text| parse::integer(text, 0..=15));
}
