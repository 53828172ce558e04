//! Cuts products into rectangles of `Y`, and shares them among threads.
//!
//! Every element of `Y` lies in exactly one rectangle, and every rectangle is claimed once. A
//! rectangle covers all of `k`, so no sum is split between threads.

use std::error::Error as _;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::Error;
use super::block::Product;
use super::microkernel::BLOCK_WIDTH;
use super::scratch::{self, ROWS, Scratch};
use super::simd::LINE;

/// The most memory for a thread's packed rows, unless a single strip needs more.
const PACKED_BYTES: usize = 4 << 20;

/// The least [`cost`] that is worth waking a thread for: some tens of microseconds.
const COST_PER_THREAD: usize = 1 << 16;

/// Enough rectangles that threads finish at nearly the same time.
const RECTANGLES_PER_THREAD: usize = 32;

/// Some rows of a product, which are packed together. Its rectangles lie side by side.
struct Band<'a> {
    product: &'a Product<'a>,
    rows: Range<usize>,
    /// The columns in each rectangle.
    width: usize,
    /// The numbers of its rectangles, among those of all bands.
    rectangles: Range<usize>,
}

/// Computes every product, or none if no thread has the memory for it.
pub(super) fn run(products: &[Product<'_>]) -> Result<(), Error> {
    let total = non_empty(products).map(|each| cost(each, each.m)).fold(0, usize::saturating_add);
    // Even asking for the size of rayon's global pool starts it.
    let threads = match total / COST_PER_THREAD {
        0 | 1 => 1,
        useful => useful.min(pool_size()),
    };
    let grain = (total / (threads * RECTANGLES_PER_THREAD)).max(COST_PER_THREAD / 8);
    let (lines, next) = (products.iter().map(scratch_lines).max(), AtomicUsize::new(0));
    let work_here = || {
        scratch::with_own(lines.unwrap_or(0), |scratch| work(cut(products, grain), &next, scratch))
    };
    // Any thread that gets its scratch memory works until nothing is left, so one success is
    // enough.
    let is_done =
        threads > 1 && (0..threads).into_par_iter().filter(|_| work_here().is_ok()).count() > 0;
    if is_done { Ok(()) } else { work_here() }
}

/// Computes every product on this thread, in `scratch`, which has room for each.
pub(super) fn run_in(products: &[Product<'_>], scratch: &mut Scratch) {
    work(cut(products, usize::MAX), &AtomicUsize::new(0), scratch);
}

/// The threads of rayon's current pool, or one if its global pool cannot be started.
fn pool_size() -> usize {
    static HAS_GLOBAL_POOL: OnceLock<bool> = OnceLock::new();
    // Rayon panics if it cannot start the threads of a pool that it builds by itself. Of the errors
    // here, only the one that says the pool has been built already has no source.
    let start =
        || ThreadPoolBuilder::new().build_global().err().is_none_or(|e| e.source().is_none());
    let has_pool = rayon::current_thread_index().is_some() || *HAS_GLOBAL_POOL.get_or_init(start);
    if has_pool { rayon::current_num_threads() } else { 1 }
}

/// The products whose `Y` has any element.
fn non_empty<'a>(products: &'a [Product<'a>]) -> impl Iterator<Item = &'a Product<'a>> {
    products.iter().filter(|product| product.m > 0 && product.format().n > 0)
}

/// The rows in each band of a product that has some, but for the last.
fn height(product: &Product<'_>) -> usize {
    let fit = PACKED_BYTES / LINE / product.packed_lines().max(1);
    let kernel = product.format().kernel;
    let most = (fit - fit % kernel.vector_rows).clamp(kernel.rows, ROWS);
    product.m.div_ceil(product.m.div_ceil(most))
}

/// The lines of scratch memory that a thread needs for `product`.
pub(super) fn scratch_lines(product: &Product<'_>) -> usize {
    if product.m == 0 || product.format().n == 0 {
        return 0;
    }
    height(product).next_multiple_of(product.format().kernel.vector_rows) * product.packed_lines()
}

/// Roughly the time that some rows of a product take, in products of two lines.
fn cost(product: &Product<'_>, rows: usize) -> usize {
    /// Fetching a line of `W` takes about as long as multiplying it by this many rows.
    const FETCH: usize = 8;
    let lines = product.format().n.saturating_mul(product.packed_lines().max(1));
    lines.saturating_mul(rows + FETCH)
}

/// Cuts products into rectangles of about the cost `grain`. Every thread gets the same list.
fn cut<'a>(products: &'a [Product<'a>], grain: usize) -> impl Iterator<Item = Band<'a>> {
    let bands = non_empty(products).flat_map(|product| {
        let (m, height) = (product.m, height(product));
        (0..m).step_by(height).map(move |start| (product, start..m.min(start + height)))
    });
    bands.scan(0, move |count, (product, rows)| {
        let (n, pieces) = (product.format().n, cost(product, rows.len()).div_ceil(grain));
        let width = n.div_ceil(pieces).next_multiple_of(BLOCK_WIDTH);
        let rectangles = *count..*count + n.div_ceil(width);
        *count = rectangles.end;
        Some(Band { product, rows, width, rectangles })
    })
}

/// Claims and computes rectangles until none is left.
fn work<'a>(bands: impl Iterator<Item = Band<'a>>, next: &AtomicUsize, scratch: &mut Scratch) {
    let claim = || next.fetch_add(1, Ordering::Relaxed);
    let mut claimed = claim();
    for Band { product, rows, width, rectangles } in bands {
        if rectangles.contains(&claimed) {
            product.pack(rows.clone(), scratch);
        }
        while rectangles.contains(&claimed) {
            let start = (claimed - rectangles.start) * width;
            let columns = start..product.format().n.min(start + width);
            // SAFETY: no other thread claimed this rectangle, the rows are packed, and `width` is a
            // whole number of panels.
            unsafe { product.compute(rows.clone(), columns, scratch) };
            claimed = claim();
        }
    }
}
