//! Dispatch and combine, checked against a plain sequential program.
//!
//! Every rank draws the inputs of all ranks from one seed, and so knows what it must end with.

use bytemuck::cast_slice;
use fastrand::Rng;
use tenon::ep::{Exchange, Handle, Mode, Placement, Rows, Settings};
use tenon::{DType, E4m3, Float, Group, Op};

pub(crate) const MODES: [Mode; 2] = [Mode::Throughput, Mode::LowLatency];
const SCALE_BLOCK: usize = 128;

/// A layer's shape, and the calls made to it.
#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) hidden: usize,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    /// How many each rank has. The list repeats if there are more ranks.
    pub(crate) tokens: Vec<usize>,
    /// The expert in one place of a token's top-k, given a random one.
    pub(crate) route: fn(token: usize, random: i32) -> i32,
    pub(crate) alignment: usize,
    pub(crate) chunk: Option<usize>,
    pub(crate) placement: Option<Placement>,
    pub(crate) fp8: bool,
    pub(crate) power_of_two: bool,
    pub(crate) seed: u64,
}

impl Default for Case {
    fn default() -> Self {
        Self {
            hidden: 40,
            experts: 12,
            top_k: 3,
            tokens: vec![23, 17, 30],
            route: |_, random| random,
            alignment: 1,
            chunk: None,
            placement: None,
            fp8: false,
            power_of_two: false,
            seed: 0,
        }
    }
}

/// What a rank passes to dispatch.
pub(crate) struct Input<T> {
    pub(crate) tokens: Vec<T>,
    pub(crate) ids: Vec<i32>,
    pub(crate) weights: Vec<f32>,
}

/// A row as it reaches an expert.
#[derive(Debug, PartialEq)]
struct Row {
    bytes: Vec<u8>,
    scales: Vec<f32>,
    weight: f32,
}

/// What a dispatch left in its [`Rows`], whatever their type.
#[derive(Debug, PartialEq)]
pub(crate) struct Arrived {
    rows: Vec<Row>,
    pub(crate) offsets: Vec<u32>,
    pub(crate) counts: Vec<u32>,
}

/// The buffers of both kinds of dispatch.
pub(crate) struct Buffers<T: Float> {
    pub(crate) plain: Rows<T>,
    pub(crate) fp8: Rows<E4m3>,
}

impl<T: Float> Buffers<T> {
    pub(crate) fn new() -> Self {
        Self { plain: Rows::new(), fp8: Rows::new() }
    }
}

impl Case {
    /// Any shape at all, but a small one.
    pub(crate) fn draw(rng: &mut Rng, ranks: usize) -> Self {
        let routes: [fn(usize, i32) -> i32; 4] = [
            |_, random| random,
            |_, random| random - 1,
            |_, random| random / 4,
            |token, random| if token % 3 == 0 { -1 } else { random },
        ];
        let experts = rng.usize(1..20);
        let mut homes = vec![Vec::new(); ranks];
        for expert in 0..experts as u32 {
            let first = rng.usize(..ranks);
            let replicas = [1, 1, 2, ranks][rng.usize(..4)].min(ranks);
            (first..first + replicas).for_each(|rank| homes[rank % ranks].push(expert));
        }
        homes.iter_mut().for_each(|experts| rng.shuffle(experts));
        Self {
            hidden: [rng.usize(1..9), rng.usize(1..300), 256][rng.usize(..3)],
            experts,
            top_k: rng.usize(1..10),
            tokens: (0..ranks).map(|_| rng.usize(..50).saturating_sub(10)).collect(),
            route: routes[rng.usize(..routes.len())],
            alignment: [1, 1, 3, 16][rng.usize(..4)],
            chunk: rng.bool().then(|| rng.usize(1..6)),
            placement: rng.bool().then(|| Placement::new(homes)),
            fp8: rng.bool(),
            power_of_two: rng.bool(),
            seed: rng.u64(..),
        }
    }

    pub(crate) fn with_seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }

    pub(crate) fn settings(&self, mode: Mode) -> Settings {
        let most = self.tokens.iter().copied().fold(1, usize::max);
        let mut settings = Settings::new(self.hidden, self.experts, self.top_k, most)
            .mode(mode)
            .alignment(self.alignment)
            .power_of_two_scales(self.power_of_two);
        if let Some(chunk) = self.chunk {
            settings = settings.chunk(chunk);
        }
        if let Some(placement) = self.placement.clone() {
            settings = settings.placement(placement);
        }
        settings
    }

    pub(crate) fn exchange<T: Float>(&self, world: &mut Group, mode: Mode) -> Exchange<T> {
        Exchange::new(world, self.settings(mode)).unwrap()
    }

    pub(crate) fn input<T: Float>(&self, rank: usize) -> Input<T> {
        let count = self.tokens[rank % self.tokens.len()];
        let mut rng = Rng::with_seed(self.seed ^ (rank as u64) << 40);
        let places = 0..count * self.top_k;
        let id = |place| (self.route)(place / self.top_k, rng.i32(0..self.experts as i32));
        let ids = places.clone().map(id).collect();
        let weights = places.map(|_| rng.f32() - 0.25).collect();
        let tokens = (0..count * self.hidden).map(|_| T::from_f32(8.0 * rng.f32() - 4.0)).collect();
        Input { tokens, ids, weights }
    }

    fn inputs<T: Float>(&self, world: &Group) -> Vec<Input<T>> {
        (0..world.size()).map(|rank| self.input(rank)).collect()
    }

    /// What the token in `place` of the top-k turns into on its way.
    fn row<T: Float>(&self, input: &Input<T>, place: usize) -> Row {
        let token = &input.tokens[place / self.top_k * self.hidden..][..self.hidden];
        let mut row = Row { bytes: Vec::new(), scales: Vec::new(), weight: input.weights[place] };
        if !self.fp8 {
            return Row { bytes: cast_slice(token).to_vec(), ..row };
        }
        for block in token.chunks(SCALE_BLOCK) {
            let exact = block.iter().map(|value| value.to_f32().abs()).fold(1e-4, f32::max) / 448.0;
            let power = f64::from(exact).log2().ceil().exp2() as f32;
            let scale = if self.power_of_two { power } else { exact };
            row.bytes.extend(block.iter().map(|value| E4m3::from_f32(value.to_f32() / scale).0));
            row.scales.push(scale);
        }
        row
    }

    /// Stands for an expert's work. It uses the weight, so that two rows of one token differ.
    fn expert<T: Float>(&self, id: u32, row: &Row) -> Vec<T> {
        let value = |index: usize| match self.fp8 {
            true => E4m3(row.bytes[index]).to_f32() * row.scales[index / SCALE_BLOCK],
            false => {
                let bytes = &row.bytes[index * size_of::<T>()..][..size_of::<T>()];
                bytemuck::pod_read_unaligned::<T>(bytes).to_f32()
            }
        };
        let gain = 1.0 + id as f32 / 8.0;
        (0..self.hidden).map(|index| T::from_f32(value(index) * gain + row.weight)).collect()
    }

    pub(crate) fn dispatch<T: Float>(
        &self,
        exchange: &mut Exchange<T>,
        rank: usize,
        buffers: &mut Buffers<T>,
    ) -> tenon::Result<Handle> {
        let Input { tokens, ids, weights } = self.input::<T>(rank);
        match self.fp8 {
            true => exchange.dispatch(&tokens, &ids, &weights, &mut buffers.fp8),
            false => exchange.dispatch(&tokens, &ids, &weights, &mut buffers.plain),
        }
    }

    pub(crate) fn arrived<T: Float>(&self, buffers: &Buffers<T>) -> Arrived {
        macro_rules! read {
            ($rows:expr, $scales:expr) => {{
                let (rows, scales) = ($rows, $scales);
                let lengths = [rows.values().len(), rows.scales().len(), rows.weights().len()];
                assert_eq!(lengths, [self.hidden, scales, 1].map(|each| each * rows.len()));
                let row = |index: usize| Row {
                    bytes: cast_slice(&rows.values()[index * self.hidden..][..self.hidden])
                        .to_vec(),
                    scales: rows.scales()[index * scales..][..scales].to_vec(),
                    weight: rows.weights()[index],
                };
                let (offsets, counts) = (rows.offsets().to_vec(), rows.counts().to_vec());
                Arrived { rows: (0..rows.len()).map(row).collect(), offsets, counts }
            }};
        }
        match self.fp8 {
            true => read!(&buffers.fp8, self.hidden.div_ceil(SCALE_BLOCK)),
            false => read!(&buffers.plain, 0),
        }
    }

    /// Checks every rank's rows against the case's own inputs. It is collective.
    pub(crate) fn check_rows<T: Float>(&self, world: &mut Group, local: &[u32], arrived: &Arrived) {
        self.check_rows_from(&self.inputs::<T>(world), world, local, arrived);
    }

    pub(crate) fn check_rows_from<T: Float>(
        &self,
        inputs: &[Input<T>],
        world: &mut Group,
        local: &[u32],
        arrived: &Arrived,
    ) {
        let even = Placement::even(self.experts, world.size());
        assert_eq!(local, self.placement.as_ref().unwrap_or(&even).experts_of(world.rank()));
        let due = |expert: u32| {
            inputs.iter().flat_map(move |input| {
                let places = (0..input.ids.len()).filter(move |&at| input.ids[at] == expert as i32);
                places.map(move |place| (input, place))
            })
        };

        assert_eq!(arrived.counts.len(), local.len());
        let (mut offsets, mut totals) = (vec![0], vec![0; self.experts]);
        for (slot, (&expert, &count)) in local.iter().zip(&arrived.counts).enumerate() {
            let (start, count) = (offsets[slot] as usize, count as usize);
            let end = (start + count).next_multiple_of(self.alignment);
            let (rows, padding) = arrived.rows[start..end].split_at(count);
            // A replica gets only some of the rows, but in their order. The totals show the rest.
            let mut due = due(expert).map(|(input, place)| self.row(input, place));
            for (index, row) in rows.iter().enumerate() {
                assert!(due.any(|due| due == *row), "row {index} of expert {expert}, in {self:?}");
            }
            for Row { bytes, scales, weight } in padding {
                let zeros = bytes.iter().all(|&byte| byte == 0);
                assert!(zeros && *weight == 0.0 && scales.iter().all(|scale| scale.is_finite()));
            }
            offsets.push(end as u32);
            totals[expert as usize] = count as u64;
        }
        assert_eq!(arrived.offsets, offsets, "{self:?}");
        assert_eq!(arrived.rows.len(), offsets[local.len()] as usize);
        world.all_reduce(&mut totals, Op::Sum).unwrap();
        let due: Vec<_> = (0..self.experts as u32).map(|id| due(id).count() as u64).collect();
        assert_eq!(totals, due, "{self:?}");
    }

    /// The experts' results. Padding is NaN, which would show in any sum that it got into.
    pub(crate) fn results<T: Float>(&self, local: &[u32], arrived: &Arrived) -> Vec<T> {
        let mut results = Vec::new();
        for (slot, &expert) in local.iter().enumerate() {
            let rows =
                &arrived.rows[arrived.offsets[slot] as usize..][..arrived.counts[slot] as usize];
            results.extend(rows.iter().flat_map(|row| self.expert::<T>(expert, row)));
            results.resize(arrived.offsets[slot + 1] as usize * self.hidden, T::from_f32(f32::NAN));
        }
        results
    }

    /// An output that shows any value that is left unwritten.
    pub(crate) fn blank<T: Float>(&self, handle: &Handle) -> Vec<T> {
        vec![T::from_f32(f32::NAN); handle.tokens() * self.hidden]
    }

    pub(crate) fn check_output<T: Float>(&self, rank: usize, output: &[T]) {
        self.check_sums(&self.input(rank), output, |weight| weight);
    }

    /// Checks that `output` is within one rounding to `T` of a sum that was made in `f32`.
    pub(crate) fn check_sums<T: Float>(
        &self,
        input: &Input<T>,
        output: &[T],
        weigh: fn(f32) -> f32,
    ) {
        let (relative, absolute) = match T::DTYPE {
            DType::Bf16 => (2f64.powi(-8), 0.0),
            DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            _ => (0.0, 0.0),
        };
        assert_eq!(output.len(), input.tokens.len());
        for (token, output) in output.chunks(self.hidden).enumerate() {
            let places = token * self.top_k..(token + 1) * self.top_k;
            let results: Vec<_> = places
                .filter_map(|place| {
                    Some((u32::try_from(input.ids[place]).ok()?, self.row(input, place)))
                })
                .map(|(id, row)| (self.expert::<T>(id, &row), f64::from(weigh(row.weight))))
                .collect();
            for (index, got) in output.iter().map(|got| f64::from(got.to_f32())).enumerate() {
                let terms =
                    results.iter().map(|(row, weight)| f64::from(row[index].to_f32()) * weight);
                let (due, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
                let summing = size * self.top_k as f64 * f64::from(f32::EPSILON);
                assert!(
                    (got - due).abs() <= summing + due.abs() * relative + absolute,
                    "value {index} of token {token} is {got}, not {due}, in {self:?}"
                );
            }
        }
    }

    /// Dispatches and combines, checks both, and returns what they gave.
    pub(crate) fn round<T: Float>(
        &self,
        world: &mut Group,
        exchange: &mut Exchange<T>,
        buffers: &mut Buffers<T>,
    ) -> (Arrived, Vec<T>) {
        let handle = self.dispatch(exchange, world.rank(), buffers).unwrap();
        let arrived = self.arrived(buffers);
        self.check_rows::<T>(world, exchange.local_experts(), &arrived);
        assert_eq!(handle.rows(), arrived.rows.len());

        let mut output = self.blank(&handle);
        let results = self.results(exchange.local_experts(), &arrived);
        exchange.combine(&handle, &results, &mut output).unwrap();
        self.check_output(world.rank(), &output);
        (arrived, output)
    }

    /// Several rounds in each mode, so that slots and buffers are used again.
    pub(crate) fn check<T: Float>(&self, world: &mut Group) {
        for mode in MODES {
            let (mut exchange, mut buffers) = (self.exchange::<T>(world, mode), Buffers::new());
            for round in 0..3 {
                self.with_seed(self.seed ^ round).round(world, &mut exchange, &mut buffers);
            }
        }
    }
}
