//! `STAND_IN_DELAY_STORES`.

use std::sync::atomic::Ordering::SeqCst;

use crate::driver::{Kernels, SUCCESS, alone, becomes, new_stream, words};
use crate::stand_in::DELAY_STORES;

/// The parameters of `pass_a_message`.
#[derive(Clone, Copy)]
enum Writer {
    Signaller = 0,
    InItsWarp = 7,
    InAnotherWarp = 70,
}

#[derive(Clone, Copy)]
enum Step {
    None,
    Shuffle,
    SyncWarp,
    Syncthreads,
}

#[derive(Clone, Copy)]
enum Release {
    None,
    Fence,
    Store,
}

/// Whether another block sees the whole message once it sees the flag. If not, it sees none of it.
fn arrives(kernels: &Kernels, writer: Writer, step: Step, release: Release) -> bool {
    let (stream, words) = (new_stream(), words::<14>());
    let parameters = [words.as_ptr() as u64, writer as u64, step as u64, release as u64];
    assert_eq!(kernels.launch(c"pass_a_message", [2, 128], stream, &parameters), SUCCESS);
    call!(cuStreamSynchronize(stream));
    let [message @ .., seen, read_back, _, _, _, _] = words.each_ref().map(|it| it.load(SeqCst));
    assert_eq!(message, [1 << 32 | 1, 1 << 32 | 1, 1, 1 << 40, 0x3f80 << 48, 1, 1, 1]);
    assert!(read_back == 8 && [0, 8].contains(&seen), "{read_back} and {seen} of 8 words");
    seen == 8
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_release_reveals_only_the_stores_that_are_ordered_before_it() {
    alone(&[DELAY_STORES], || {
        let kernels = Kernels::load();
        let steps = [Step::None, Step::Shuffle, Step::SyncWarp, Step::Syncthreads];
        for (writer, due) in [
            (Writer::Signaller, [true, true, true, true]),
            (Writer::InItsWarp, [false, false, true, true]),
            (Writer::InAnotherWarp, [false, false, false, true]),
        ] {
            let after_each = |release| steps.map(|step| arrives(&kernels, writer, step, release));
            assert_eq!(after_each(Release::Fence), due);
            assert_eq!(after_each(Release::Store), due);
            assert_eq!(after_each(Release::None), [false; 4]);
        }
    });
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_stores_are_delayed_only_in_that_mode() {
    alone(&[], || assert!(arrives(&Kernels::load(), Writer::Signaller, Step::None, Release::None)));
}

#[test]
#[ignore = "needs the stand-in; run `cargo xtask cuda`"]
fn on_the_stand_in_a_plain_flag_reaches_the_host_before_its_message() {
    alone(&[DELAY_STORES], || {
        let (kernels, stream) = (Kernels::load(), new_stream());
        let [flag, answer, message @ ..] = words::<4096>();
        let parameters = [flag.as_ptr() as u64, message.len() as u64, 0, 0];
        assert_eq!(kernels.launch(c"raise_a_plain_flag", [1, 1], stream, &parameters), SUCCESS);
        assert!(becomes(flag, 1));
        assert_eq!(message[0].load(SeqCst), 0);
        answer.store(1, SeqCst);
        call!(cuStreamSynchronize(stream));
        assert!(message.iter().all(|word| word.load(SeqCst) == 1));
    });
}
