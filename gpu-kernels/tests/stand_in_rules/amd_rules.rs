//! Where the stand-in for HIP differs from the one for CUDA.

use std::sync::atomic::Ordering::SeqCst;

use crate::driver::{Kernels, SUCCESS, alone, new_stream, words};

const UNCACHED: u64 = 3;
const FAULT: &str = "hipErrorIllegalAddress";

/// How a kernel ends that reads a flag at `address`, on the current GPU.
fn read_flag(address: u64) -> &'static str {
    let stream = new_stream();
    call!(hipMemsetAsync(address, 1, 8, stream));
    assert_eq!(Kernels::load().launch(c"await_word", [1, 1], stream, &[address, 0, 0, 0]), SUCCESS);
    status!(hipStreamSynchronize(stream))
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_a_flag_that_another_process_may_map_must_be_uncached() {
    alone(&[], || {
        let (cached, uncached) = (get!(hipMalloc(8)), get!(hipExtMallocWithFlags(8, UNCACHED)));
        assert_eq!(read_flag(cached), SUCCESS);
        let mut handle = [0u64; 8];
        call!(hipIpcGetMemHandle(&raw mut handle, cached));
        call!(hipIpcGetMemHandle(&raw mut handle, uncached));
        assert_eq!([uncached, cached].map(read_flag), [SUCCESS, FAULT]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_a_flag_on_another_gpu_must_be_uncached() {
    alone(&[], || {
        let (cached, uncached) = (get!(hipMalloc(8)), get!(hipExtMallocWithFlags(8, UNCACHED)));
        call!(hipSetDevice(1));
        call!(hipDeviceEnablePeerAccess(0, 0));
        assert_eq!([uncached, cached].map(read_flag), [SUCCESS, FAULT]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_a_lane_that_leaves_a_loop_waits_for_the_rest_of_its_wave() {
    alone(&[], || {
        let (kernels, stream) = (Kernels::load(), new_stream());
        let lanes_that_gave_up = |passes_after_the_loop| {
            let words = words::<3>();
            let parameters = [words.as_ptr() as u64, passes_after_the_loop, 0, 0];
            assert_eq!(kernels.launch(c"take_turns", [1, 64], stream, &parameters), SUCCESS);
            call!(hipStreamSynchronize(stream));
            words[1].load(SeqCst)
        };
        assert_eq!([0, 1].map(lanes_that_gave_up), [0, 63]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_a_block_has_64_kib_of_shared_memory_less_what_is_static() {
    const STATIC: u64 = 1;
    alone(&[], || {
        let (kernels, [word]) = (Kernels::load(), words());
        let [plain, other] = [c"append_digit", c"use_static_shared"].map(|it| kernels.function(it));
        assert_eq!([plain, other].map(|it| get!(hipFuncGetAttribute(STATIC, it))), [0, 100]);
        let parameters = [word.as_ptr() as u64, 0, 0, 0];
        let list = [parameters.as_ptr()];
        let launch = |function: u64, bytes: u32| {
            status!(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, bytes, 0, list.as_ptr(), 0))
        };
        assert_eq!([launch(plain, 64 << 10), launch(other, (64 << 10) - 100)], [SUCCESS; 2]);
        let refused = [launch(plain, (64 << 10) + 1), launch(other, 64 << 10)];
        assert_eq!(refused, ["hipErrorInvalidValue"; 2]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_code_for_another_chip_is_refused_and_the_error_is_kept_until_it_is_read() {
    alone(&[], || {
        let (code, mut module) = (Kernels::code("gfx90a"), 0u64);
        let refusal = status!(hipModuleLoadData(&raw mut module, code.as_ptr()));
        assert_eq!(refusal, "hipErrorNoBinaryForGpu");
        call!(hipDeviceSynchronize());
        assert_eq!([status!(hipGetLastError()), status!(hipGetLastError())], [refusal, SUCCESS]);
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask hip`"]
fn on_the_stand_in_asking_after_an_earlier_event_of_a_captured_stream_spoils_the_capture() {
    const RELAXED: u64 = 2;
    const DISABLE_TIMING: u64 = 2;
    alone(&[], || {
        let (stream, event) = (new_stream(), get!(hipEventCreateWithFlags(DISABLE_TIMING)));
        call!(hipEventRecord(event, stream));
        call!(hipStreamBeginCapture(stream, RELAXED));
        assert_eq!(status!(hipEventQuery(event)), "hipErrorCapturedEvent");
        assert_eq!(status!(hipStreamEndCapture(stream, 0)), "hipErrorStreamCaptureInvalidated");
        assert_eq!(status!(hipStreamQuery(stream)), "hipErrorStreamCaptureUnsupported");
        call!(hipStreamBeginCapture(stream, RELAXED));
        call!(hipStreamEndCapture(stream, 0));
        call!(hipEventSynchronize(event));
    });
}
