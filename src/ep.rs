//! Expert parallelism: takes tokens to the ranks that hold their experts, and the results home.
//!
//! ```
//! use tenon::ep::{Exchange, Rows, Settings};
//!
//! # fn experts(rows: &mut Rows<f32>) {}
//! # fn example(world: &mut tenon::Group) -> tenon::Result<()> {
//! let (hidden, top_k) = (64, 2);
//! let mut exchange = Exchange::<f32>::new(world, Settings::new(hidden, 8, top_k, 128))?;
//! let mut rows = Rows::<f32>::new();
//!
//! // One token, for experts 3 and 5.
//! let (token, mut output) = (vec![1.0; hidden], vec![0.0; hidden]);
//! let handle = exchange.dispatch(&token, &[3, 5], &[0.75, 0.25], &mut rows)?;
//! experts(&mut rows);
//! exchange.combine(&handle, rows.values(), &mut output)?;
//! # Ok(()) }
//! ```
//!
//! [`Exchange::on`] makes one for another [`Space`], such as a GPU's stream, with the same calls.

pub use tenon_ep::{
    Combining, DetachedCombine, DetachedDispatch, Dispatching, Encoding, Exchange, Footprint,
    Handle, Host, Mode, Placement, Rows, Settings, Space,
};
