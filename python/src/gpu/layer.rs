//! An expert layer on a GPU, whose type of token is known only at run time.

use std::any::Any;

use tenon::gpu::moe::Layer;
use tenon::{Float, Result};

/// A place for a layer of any type, which the first call makes.
pub(crate) type LayerSlot = Option<Box<dyn AnyLayer>>;

pub(crate) trait AnyLayer: Any + Send {
    fn check(&self) -> Result<()>;
}

impl<T: Float> AnyLayer for Layer<T> {
    fn check(&self) -> Result<()> {
        Layer::check(self)
    }
}
