//! The suite that every transport passes. It needs the feature `testkit` of `tenon-ccl`.

mod unix {
    tenon::conformance!(tenon::testkit::Subject::new(crate::registry(), "transport=unix"));
}

mod throttled {
    tenon::conformance!(tenon::testkit::Subject::new(crate::registry(), "transport=throttled"));
}
