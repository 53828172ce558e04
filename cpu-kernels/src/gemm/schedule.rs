//! Cuts products into rectangles of `Y`, and shares them among threads.
//!
//! Every element of `Y` lies in exactly one rectangle, and every rectangle is claimed once. A
//! rectangle covers all of `k`, so no sum is split between threads.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::block::{Product, Scratch};
use super::microkernel::BLOCK_WIDTH;
use super::simd::LINE;

/// The most rows in a rectangle. With this many, reading `W` again costs next to nothing.
const ROWS: usize = 256;

/// The most memory for a thread's packed rows, unless a single strip needs more.
const PACKED_BYTES: usize = 4 << 20;

/// The least [`cost`] that is worth waking a thread for: some tens of microseconds.
const COST_PER_THREAD: usize = 1 << 16;

/// Enough rectangles that threads finish at nearly the same time.
const RECTANGLES_PER_THREAD: usize = 32;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Some rows of a product, which are packed together. Its rectangles lie side by side.
struct Band<'a> {
    product: &'a Product<'a>,
    rows: Range<usize>,
    /// The columns in each rectangle.
    width: usize,
    /// The numbers of its rectangles, among those of all bands.
    rectangles: Range<usize>,
}

/// Computes every product.
pub(super) fn run(products: &[Product<'_>]) {
    let products = products.iter().filter(|product| product.m > 0 && product.format().n > 0);
    let total = products.clone().map(|each| cost(each, each.m)).fold(0, usize::saturating_add);
    // Even asking for the size of rayon's global pool starts it.
    let threads = match total / COST_PER_THREAD {
        0 | 1 => 1,
        useful => useful.min(rayon::current_num_threads()),
    };
    let bands = cut(products, (total / (threads * RECTANGLES_PER_THREAD)).max(COST_PER_THREAD / 8));
    let next = AtomicUsize::new(0);
    let work = || {
        // A thread that is ending has lost its own scratch.
        if SCRATCH.try_with(|scratch| work(&bands, &next, &mut scratch.borrow_mut())).is_err() {
            work(&bands, &next, &mut Scratch::default());
        }
    };
    if threads == 1 { work() } else { (0..threads).into_par_iter().for_each(|_| work()) }
}

/// Roughly the time that some rows of a product take, in products of two lines.
fn cost(product: &Product<'_>, rows: usize) -> usize {
    /// Fetching a line of `W` takes about as long as multiplying it by this many rows.
    const FETCH: usize = 8;
    let lines = product.format().n.saturating_mul(product.packed_lines().max(1));
    lines.saturating_mul(rows + FETCH)
}

/// Cuts products into rectangles of about the cost `grain`.
fn cut<'a>(products: impl Iterator<Item = &'a Product<'a>>, grain: usize) -> Vec<Band<'a>> {
    let mut bands = Vec::new();
    let mut count = 0;
    for product in products {
        let (m, n) = (product.m, product.format().n);
        let fit = PACKED_BYTES / LINE / product.packed_lines().max(1);
        let kernel = product.format().kernel;
        let most = (fit - fit % kernel.vector_rows).clamp(kernel.rows, ROWS);
        let height = m.div_ceil(m.div_ceil(most));
        for start in (0..m).step_by(height) {
            let rows = start..m.min(start + height);
            let pieces = cost(product, rows.len()).div_ceil(grain);
            let width = n.div_ceil(pieces).next_multiple_of(BLOCK_WIDTH);
            let rectangles = count..count + n.div_ceil(width);
            count = rectangles.end;
            bands.push(Band { product, rows, width, rectangles });
        }
    }
    bands
}

/// Claims and computes rectangles until none is left.
fn work(bands: &[Band<'_>], next: &AtomicUsize, scratch: &mut Scratch) {
    let claim = || next.fetch_add(1, Ordering::Relaxed);
    let mut claimed = claim();
    for Band { product, rows, width, rectangles } in bands {
        if rectangles.contains(&claimed) {
            product.pack(rows.clone(), scratch);
        }
        while rectangles.contains(&claimed) {
            let start = (claimed - rectangles.start) * width;
            let columns = start..product.format().n.min(start + width);
            // SAFETY: no other thread drew this number, the rows are packed, and `width` is a
            // whole number of panels.
            unsafe { product.compute(rows.clone(), columns, scratch) };
            claimed = claim();
        }
    }
}
