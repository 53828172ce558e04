//! Makes the same calls on a GPU and on the host, and compares their bytes.

use bytemuck::{Pod, cast_slice};
use fastrand::Rng;
use tenon::ep::{Encoding, Exchange, Handle, Mode, Rows};
use tenon::{E4m3, E4m3Fnuz, Float, Fp8Format, Group};
use tenon_gpu_kernels::{Gpu, GpuSlice, Stream};

use crate::common::experts::{Case, Input, MODES};
use crate::upload;

/// The same exchange in both spaces.
struct Twins<'a, T> {
    case: &'a Case,
    stream: &'a Stream,
    host: Exchange<T>,
    gpu: Exchange<T, Stream>,
}

impl<'a, T: Float> Twins<'a, T> {
    fn new(world: &mut Group, stream: &'a Stream, case: &'a Case, mode: Mode) -> Self {
        let gpu = Exchange::on(world, case.settings(mode), stream).unwrap();
        Self { case, stream, host: case.exchange(world, mode), gpu }
    }

    fn reset_load(&mut self) {
        self.gpu.reset_load();
        self.host.reset_load();
    }

    #[track_caller]
    fn assert_starts_with<E: Pod>(&self, what: &str, got: &GpuSlice<E>, due: &[E]) {
        let got = self.stream.download(got.get(..due.len()).unwrap()).unwrap();
        let mut pairs = cast_slice::<_, u8>(&got).iter().zip(cast_slice::<_, u8>(due));
        let (wrong, mode) = (pairs.position(|(got, due)| got != due), self.gpu.mode());
        assert_eq!(wrong, None, "the first wrong byte of {what}, in {mode} mode: {:?}", self.case);
    }

    fn assert_same_rows<R: Pod>(&mut self, got: &Rows<R, Stream>, due: &Rows<R>) {
        self.gpu.synchronize().unwrap();
        assert_eq!(self.stream.download(got.offsets()).unwrap(), due.offsets(), "{:?}", self.case);
        assert_eq!(self.stream.download(got.counts()).unwrap(), due.counts());
        assert_eq!(self.stream.download(self.gpu.load()).unwrap(), self.host.load());
        assert!(self.gpu.mode() == Mode::LowLatency || got.len() == due.len());
        self.assert_starts_with("the values", got.values(), due.values());
        self.assert_starts_with("the scales", got.scales(), due.scales());
        self.assert_starts_with("the weights", got.weights(), due.weights());
    }

    /// Makes every kind of call, with the ids as `i32` and then as `i64`.
    fn compare<R: Encoding<T>>(&mut self, first: &Input<T>, second: &Input<T>) {
        let stream = self.stream;
        let (mut got, mut due) = (Rows::<R, _>::new(), Rows::<R>::new());
        let (tokens, ids, weights) = upload(stream, first);
        let earlier = (
            self.gpu.dispatch(&tokens, &ids, &weights, &mut got).unwrap(),
            self.host.dispatch(&first.tokens, &first.ids, &first.weights, &mut due).unwrap(),
        );
        self.assert_same_rows(&got, &due);
        self.compare_combine(&earlier, false, false);

        self.reset_load();
        let (mut tokens, _, mut weights) = upload(stream, second);
        let ids: Vec<i64> = second.ids.iter().map(|&id| id.into()).collect();
        let mut ids = stream.upload(&ids).unwrap();
        let mut sent = self.gpu.send_dispatch(&tokens, &ids, &weights).unwrap();
        // The caller has its memory back at once.
        stream.write(&mut tokens, &first.tokens).unwrap();
        stream.write(&mut ids, &vec![0; second.ids.len()]).unwrap();
        stream.write(&mut weights, &vec![0.0; second.ids.len()]).unwrap();
        assert!(sent.test().unwrap());
        let handle = sent.receive(&mut got);
        let twin = self.host.dispatch(&second.tokens, &second.ids, &second.weights, &mut due);
        self.assert_same_rows(&got, &due);
        self.compare_combine(&(handle.unwrap(), twin.unwrap()), true, false);

        stream.write(&mut tokens, &second.tokens).unwrap();
        self.gpu.dispatch_again(&earlier.0, &tokens, &mut got).unwrap();
        self.host.dispatch_again(&earlier.1, &second.tokens, &mut due).unwrap();
        self.assert_same_rows(&got, &due);
        self.compare_combine(&earlier, false, true);
    }

    fn compare_combine(&mut self, handles: &(Handle<Stream>, Handle), halves: bool, plain: bool) {
        let ((handle, twin), stream, hidden) = (handles, self.stream, self.case.hidden);
        let mut rng = Rng::with_seed(self.case.seed ^ twin.rows() as u64);
        let used = twin.rows() * hidden;
        let mut results: Vec<_> = (0..used).map(|_| T::from_f32(rng.f32() - 0.5)).collect();
        plant_oddities(&mut results);
        results.resize(handle.rows() * hidden, T::from_f32(f32::NAN));
        let mut due = self.case.blank::<T>(twin);
        let (mut theirs, mut got) =
            (stream.upload(&results).unwrap(), stream.upload(&due).unwrap());
        if plain {
            self.gpu.combine_unweighted(handle, &theirs, &mut got).unwrap();
            self.host.combine_unweighted(twin, &results[..used], &mut due).unwrap();
        } else {
            if halves {
                let sent = self.gpu.send_combine(handle, &theirs).unwrap();
                stream.write(&mut theirs, &vec![T::zeroed(); results.len()]).unwrap();
                sent.receive(&mut got).unwrap();
            } else {
                self.gpu.combine(handle, &theirs, &mut got).unwrap();
            }
            self.host.combine(twin, &results[..used], &mut due).unwrap();
        }
        self.gpu.synchronize().unwrap();
        self.assert_starts_with("the output", &got, &due);
    }
}

fn plant_oddities<T: Float>(values: &mut [T]) {
    let oddities = [-0.0, 1e-3, -f32::NAN, 1e-40, f32::INFINITY, 6e4, -2e-5];
    for (value, &odd) in values.iter_mut().step_by(211).zip(oddities.iter().cycle()) {
        *value = T::from_f32(odd);
    }
}

/// Compares every kind of call, in both modes.
pub(crate) fn compare<T: Float>(world: &mut Group, gpu: &Gpu, case: &Case) {
    compare_on::<T>(world, &gpu.stream().unwrap(), case, &MODES);
}

pub(crate) fn compare_on<T: Float>(
    world: &mut Group,
    stream: &Stream,
    case: &Case,
    modes: &[Mode],
) {
    let [mut first, second] = [0, 1].map(|n| case.with_seed(case.seed ^ n).input(world.rank()));
    plant_oddities(&mut first.tokens);
    for &mode in modes {
        let mut twins = Twins::<T>::new(world, stream, case, mode);
        match case.fp8 {
            true => twins.compare::<E4m3>(&first, &second),
            false => twins.compare::<T>(&first, &second),
        }
        if case.fp8 && twins.gpu.fp8_format() == Fp8Format::E4m3Fnuz {
            twins.reset_load();
            twins.compare::<E4m3Fnuz>(&first, &second);
        }
    }
}
