//! For `cargo xtask install-check`: cudarc fills memory on its stream, and Tenon reads it there.

mod tables;

use cudarc::driver::{result, sys};
use tenon::gpu::{Gpu, GpuSlice, Stream};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    result::init()?;
    // SAFETY: the context, the stream and the memory are never released.
    let (stream, bytes) = unsafe {
        result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?)?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        let address = result::malloc_sync(4)?;
        sys::cuMemsetD8Async(address, 7, 4, stream).result()?;
        (
            Stream::from_raw(&Gpu::open(0)?, stream.cast()),
            GpuSlice::<u8>::from_raw_parts(address, 4),
        )
    };
    println!("{:?}", stream.download(bytes)?);
    Ok(())
}
