//! Tests that hold the source to the layout that `docs/architecture.md` describes.

mod crates;
mod imports;
mod modules;
