//! Buffers and streams, and what bad input does to them.

use std::sync::Arc;

use tenon_gpu_kernels::{Gpu, GpuBuffer, KernelSource, Stream};
use tenon_transport_core::{ErrorKind, Result};

fn stream() -> Stream {
    Gpu::open(0).unwrap().stream().unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words),
        "{error}"
    );
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn parts_of_buffers_are_copied_in_the_order_of_the_stream() {
    let stream = stream();
    let (from, mut to) = (stream.upload(&[1u16, 2, 3, 4, 5]).unwrap(), stream.zeros(6).unwrap());
    stream.copy(to.get_mut(2..=4).unwrap(), from.get(2..).unwrap()).unwrap();
    stream.write(to.get_mut(..1).unwrap(), &[9]).unwrap();
    assert_eq!(stream.download(&to).unwrap(), [9, 0, 3, 4, 5, 0]);
    assert!(to.get(5..7).is_none() && stream.download(to.get(6..).unwrap()).unwrap().is_empty());
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn another_librarys_memory_is_used_where_it_lies_and_kept_alive() {
    let stream = stream();
    let theirs = Arc::new(stream.zeros::<u32>(4).unwrap());
    // SAFETY: the clone keeps the memory allocated.
    let wrap = |address| unsafe {
        GpuBuffer::<u32>::from_raw_parts(stream.gpu(), address, 2, theirs.clone())
    };
    let mut ours = wrap(theirs.address() + 4).unwrap();
    stream.write(&mut ours, &[7, 8]).unwrap();
    assert_eq!(
        (stream.download(&theirs).unwrap(), Arc::strong_count(&theirs)),
        (vec![0, 7, 8, 0], 2)
    );
    assert_refused(wrap(theirs.address() + 2), "aligned to 4 bytes");
    assert_refused(wrap([0u32; 2].as_ptr() as u64), "not in a GPU's memory");
}

#[test]
#[ignore = "needs a GPU or the stand-in; run `cargo xtask cuda`"]
fn bad_input_is_named_and_leaves_the_gpu_usable() {
    let stream = stream();
    let mut buffer = stream.zeros::<f32>(3).unwrap();
    assert_refused(Gpu::open(99), "there is no GPU 99");
    assert_refused(stream.zeros::<u8>(1 << 50), "out of memory");
    assert_refused(stream.zeros::<u64>(usize::MAX), "no memory holds");
    assert_refused(stream.write(&mut buffer, &[1.0]), "3 elements, but `from` has 1");
    assert_refused(
        stream.gpu().kernel(&KernelSource::new("bad.cu", "no C++"), "f"),
        "cannot compile bad.cu",
    );
    assert_refused(
        stream.gpu().kernel(&KernelSource::new("empty.cu", ""), "absent"),
        "kernel absent",
    );
    if let Ok(other) = Gpu::open(1) {
        assert_refused(
            other.stream().unwrap().download(&buffer),
            "is on GPU 0, but the stream is on GPU 1",
        );
    }
    assert_eq!(stream.download(&buffer).unwrap(), [0.0; 3]);
}
