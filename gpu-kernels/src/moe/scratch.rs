//! Working memory that grows to what the largest call needs, and never leaves a graph dangling.

use bytemuck::Pod;
use tenon_transport_core::Result;

use crate::{GpuBuffer, GpuSlice, Stream};

pub(super) struct Scratch<T> {
    buffer: Option<GpuBuffer<T>>,
    /// Whether a graph may have the buffer's address.
    is_captured: bool,
    /// Buffers that have been outgrown, but that a graph may still use.
    retired: Vec<GpuBuffer<T>>,
}

impl<T: Pod> Scratch<T> {
    pub(super) fn new() -> Self {
        Self { buffer: None, is_captured: false, retired: Vec::new() }
    }

    /// Makes room for `len` elements, for work that is about to be queued on `stream`. What the
    /// memory held is lost.
    pub(super) fn reserve(&mut self, stream: &Stream, len: usize) -> Result<()> {
        let had = self.buffer.as_ref().map_or(0, |buffer| buffer.len());
        if had < len {
            stream.require_eager("allocating the experts' working memory")?;
            let is_captured = std::mem::take(&mut self.is_captured);
            self.retired.extend(self.buffer.take().filter(|_| is_captured));
            // Freeing waits for the GPU, so memory that has had to grow once gets spare room.
            let spare = if had == 0 { 0 } else { len / 8 };
            self.buffer = Some(GpuBuffer::allocate(stream.gpu(), len.saturating_add(spare))?);
        }
        self.is_captured = self.is_captured || stream.is_capturing()?;
        Ok(())
    }

    /// The first `len` elements, which must have been reserved.
    pub(super) fn first(&mut self, len: usize) -> &mut GpuSlice<T> {
        let first = self.buffer.as_mut().and_then(|buffer| buffer.get_mut(..len));
        // SAFETY: an empty view refers to no memory.
        first.unwrap_or(unsafe { GpuSlice::from_raw_parts_mut(0, 0) })
    }
}
