//! Tenon's declarations agree with those that bindgen made from the real headers.

use std::mem::{MaybeUninit, offset_of};

use tenon_verbs::sys;

macro_rules! same_value {
    ($ours:ident, $theirs:expr) => {
        assert_eq!(i64::from(sys::$ours), $theirs as i64, stringify!($ours))
    };
}

macro_rules! same_layout {
    ($ours:ident $relation:tt $theirs:ident) => {
        let (ours, theirs) = (size_of::<sys::$ours>(), size_of::<rdma_sys::$theirs>());
        assert!(ours $relation theirs, "{} has {ours} bytes, not {theirs}", stringify!($ours));
        assert_eq!(align_of::<sys::$ours>(), align_of::<rdma_sys::$theirs>(), stringify!($ours));
    };
}

macro_rules! same_field {
    ($ours:ident.$field:ident, $theirs:ident.$their_field:ident, $skipped:expr) => {
        let (offset, size) = place!(sys::$ours, $field);
        assert_eq!(
            (offset + $skipped, size),
            place!(rdma_sys::$theirs, $their_field),
            concat!("the offset and size of ", stringify!($ours.$field))
        )
    };
}

macro_rules! place {
    ($type:ty, $field:ident) => {{
        let whole = MaybeUninit::<$type>::uninit();
        // SAFETY: the field lies within `whole`, and is not read.
        let field = unsafe { &raw const (*whole.as_ptr()).$field };
        (offset_of!($type, $field), size_behind(field))
    }};
}

fn size_behind<T>(_: *const T) -> usize {
    size_of::<T>()
}

#[test]
fn every_constant_size_alignment_and_field_is_the_headers() {
    include!(concat!(env!("OUT_DIR"), "/checks.rs"));
}
