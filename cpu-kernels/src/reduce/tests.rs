//! Every instruction set against a scalar reference that shares no code with the kernels.

use bytemuck::{cast_slice, cast_slice_mut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::{Element, bf16, f16};

/// The plainest statement of what each call means for one element.
trait Reference: Element + fmt::Debug {
    fn special() -> Vec<Self>;
    fn step(op: Op, a: Self, b: Self) -> Self;
    fn divide(self, ranks: usize) -> Self;
    /// The fold of two or more, if it is more exact than repeated steps.
    fn exact_fold(op: Op, widened: bool, operands: &[Self]) -> Option<Self>;

    fn finish(self, op: Op, ranks: usize) -> Self {
        if op == Op::Average { self.divide(ranks) } else { self }
    }

    fn fold(op: Op, widened: bool, operands: &[Self]) -> Self {
        let exact = (operands.len() > 1).then(|| Self::exact_fold(op, widened, operands));
        exact.flatten().unwrap_or_else(|| {
            let total = operands.iter().copied().reduce(|a, b| Self::step(op, a, b)).unwrap();
            total.finish(op, operands.len())
        })
    }
}

macro_rules! float_references {
    ($($type:ident in $wide:ident by $round:expr;)*) => {$(
        impl Reference for $type {
            fn special() -> Vec<Self> {
                let ordinary = [0.0, 0.1, 1.0, 3.0, 1000.0].map($round);
                let extreme = [Self::MAX, Self::MIN_POSITIVE, Self::from_bits(1), Self::EPSILON];
                let signalling = Self::from_bits(Self::INFINITY.to_bits() | 1);
                let positive = [&ordinary[..], &extreme, &[Self::INFINITY, Self::NAN, signalling]];
                positive.concat().into_iter().flat_map(|x| [x, -x]).collect()
            }

            fn step(op: Op, a: Self, b: Self) -> Self {
                let (a, b) = ($wide::from(a), $wide::from(b));
                let result = match op {
                    _ if a.is_nan() || b.is_nan() => $wide::NAN,
                    Op::Sum | Op::Average => a + b,
                    Op::Product => a * b,
                    Op::Min => std::cmp::min_by(a, b, $wide::total_cmp),
                    Op::Max => std::cmp::max_by(a, b, $wide::total_cmp),
                    _ => unreachable!("{op} of floats"),
                };
                if result.is_nan() { Self::NAN } else { $round(result) }
            }

            fn divide(self, ranks: usize) -> Self {
                if self.is_nan() { Self::NAN } else { $round($wide::from(self) / ranks as $wide) }
            }

            fn exact_fold(op: Op, widened: bool, operands: &[Self]) -> Option<Self> {
                let wide: Vec<_> = operands.iter().copied().map($wide::from).collect();
                widened.then(|| $round($wide::fold(op, false, &wide)))
            }
        }
    )*};
}

float_references! {
    f32 in f32 by std::convert::identity;
    f64 in f64 by std::convert::identity;
    f16 in f32 by f16::from_f32;
    bf16 in f32 by bf16::from_f32;
}

macro_rules! integer_references {
    ($($type:ty),*) => {$(
        impl Reference for $type {
            fn special() -> Vec<Self> {
                vec![0, 1, !0, Self::MIN, Self::MAX]
            }

            fn step(op: Op, a: Self, b: Self) -> Self {
                match op {
                    Op::Sum | Op::Average => a.wrapping_add(b),
                    Op::Product => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    Op::BitAnd => a & b,
                    Op::BitOr => a | b,
                    Op::BitXor => a ^ b,
                }
            }

            fn divide(self, ranks: usize) -> Self {
                (i128::from(self) / ranks as i128) as Self
            }

            fn exact_fold(op: Op, _: bool, operands: &[Self]) -> Option<Self> {
                let sum: i128 = operands.iter().copied().map(i128::from).sum();
                (op == Op::Average).then(|| (sum / operands.len() as i128) as Self)
            }
        }
    )*};
}

integer_references!(i8, i16, i32, i64, u8, u16, u32, u64);

/// An element of any type, in the first of these bytes.
type Word = [u8; 8];

/// Operands of one length: random bits, mixed with the `special` values where arithmetic goes
/// wrong.
fn operands(size: usize, special: Vec<Word>) -> impl Strategy<Value = Vec<Vec<Word>>> {
    let element = prop_oneof![any::<Word>(), select(special)];
    let length = prop_oneof![0..20usize, 0..300usize, TILE / size..TILE + 300];
    // Short patterns of unrelated periods make long operands that are cheap to generate.
    (vec(vec(element, 1..100), 1..STREAMS + 3), length).prop_map(|(patterns, length)| {
        patterns.into_iter().map(|p| p.into_iter().cycle().take(length).collect()).collect()
    })
}

/// A copy of some elements that starts at a chosen distance from an aligned address.
struct Shifted(Vec<u8>, usize);

impl Shifted {
    fn new<T: Element>(elements: &[T], shift: usize) -> Self {
        Self([&vec![0; shift], cast_slice(elements)].concat(), shift)
    }

    fn bytes(&self) -> &[u8] {
        &self.0[self.1..]
    }

    fn after(mut self, change: impl FnOnce(&mut [u8])) -> Vec<u8> {
        change(&mut self.0[self.1..]);
        self.0.split_off(self.1)
    }
}

fn check_calls<T: Reference>(reducer: Reducer, operands: &[Vec<T>], shift: usize, ranks: usize) {
    let (op, count) = (reducer.op, operands.len());
    let shifted = |i: usize| Shifted::new(&operands[i], (shift + i) % 8);
    let inputs: Vec<_> = (0..count).map(shifted).collect();
    let check = |call: &str, actual: Vec<u8>, expected: &dyn Fn(&[T]) -> T| {
        for (i, actual) in actual.chunks(size_of::<T>()).enumerate() {
            let column: Vec<_> = operands.iter().map(|operand| operand[i]).collect();
            let expected = expected(&column);
            assert_eq!(actual, bytemuck::bytes_of(&expected), "{reducer:?}.{call} of {column:?}");
        }
    };

    let (first, last) = (inputs[0].bytes(), inputs[count - 1].bytes());
    let step = |column: &[T]| T::step(op, column[0], column[count - 1]);
    check("accumulate", shifted(0).after(|into| reducer.accumulate(into, last)), &step);
    check("accumulate", shifted(count - 1).after(|into| reducer.accumulate(into, first)), &step);
    check("combine", shifted(count / 2).after(|into| reducer.combine(into, last, first)), &step);
    let finished = shifted(0).after(|data| reducer.finish(data, ranks));
    check("finish", finished, &|column| column[0].finish(op, ranks));

    // The operand that is `into` itself; at `count`, none is.
    let own = ranks % (count + 1);
    for (reducer, widened) in [(reducer, false), (reducer.widened(), true)] {
        let operand = |i: usize| (i != own).then(|| inputs[i].bytes());
        let folded = shifted(own % count).after(|into| reducer.fold(into, count, operand));
        check("fold", folded, &|column| T::fold(op, widened, column));
    }
    if count > 1 && reducer.widened().merges() {
        check_stages(reducer.widened(), operands, shift);
    }
}

fn check_type<T: Reference>(table: &'static Table) {
    let size = size_of::<T>();
    let word = |value: &T| std::array::from_fn(|i| *bytemuck::bytes_of(value).get(i).unwrap_or(&0));
    let special = T::special().iter().map(word).collect();
    for_each_case(T::DTYPE, special, &|operands, shift, ranks| {
        let element = |word: &Word| bytemuck::pod_read_unaligned::<T>(&word[..size]);
        let operands: Vec<_> =
            operands.iter().map(|words| words.iter().map(element).collect()).collect();
        let reducers = Op::ALL.iter().flat_map(|&op| Reducer::from_table(table, T::DTYPE, op));
        reducers.for_each(|reducer| check_calls(reducer, &operands, shift, ranks));
    });
}

/// Checks some operands, with a shift from aligned addresses and a number of ranks.
type Check<'a> = &'a dyn Fn(&[Vec<Word>], usize, usize);

/// This is not generic, because proptest is slow to compile for each element type.
fn for_each_case(dtype: DType, special: Vec<Word>, check: Check<'_>) {
    let config = Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(dtype as u64),
        failure_persistence: None,
        ..Config::default()
    };
    let cases = (operands(dtype.size(), special), 0..8usize, 1..1000usize);
    let outcome = TestRunner::new(config).run(&cases, |(operands, shift, ranks)| {
        check(&operands, shift, ranks);
        Ok(())
    });
    outcome.unwrap();
}

fn check_table(table: &'static Table) {
    let checks: [fn(_); DType::ALL.len()] = [
        check_type::<f32>,
        check_type::<f64>,
        check_type::<f16>,
        check_type::<bf16>,
        check_type::<i8>,
        check_type::<i16>,
        check_type::<i32>,
        check_type::<i64>,
        check_type::<u8>,
        check_type::<u16>,
        check_type::<u32>,
        check_type::<u64>,
    ];
    checks.iter().for_each(|check| check(table));
    check_packed_sums(table);
}

crate::isa::test_each_set!(check_table);

fn all_reducers() -> impl Iterator<Item = Reducer> {
    DType::ALL.iter().flat_map(|&dtype| Op::ALL.iter().flat_map(move |&op| Reducer::new(dtype, op)))
}

#[test]
fn only_the_whole_elements_that_all_slices_have_are_touched() {
    type Call<'a> = &'a dyn Fn(&mut [u8]);

    for reducer in all_reducers().flat_map(|reducer| [reducer, reducer.widened()]) {
        let (long, short) = ([0x35; 100], [0x3a; 43]);
        let common = short.len() / reducer.dtype.size() * reducer.dtype.size();
        let calls: [Call; 5] = [
            &|into| reducer.accumulate(into, &short),
            &|into| reducer.combine(into, &long, &short),
            &|into| reducer.fold(into, 1, |_| Some(&short)),
            &|into| reducer.fold(into, 2, |i| [Some(&short[..]), None][i]),
            &|into| reducer.fold(into, 3, |i| [Some(&long[..]), None, Some(&short)][i]),
        ];
        for call in calls {
            let (mut ragged, mut trimmed) = ([0x47; 77], [0x47; 77]);
            call(&mut ragged);
            call(&mut trimmed[..common]);
            assert_eq!(ragged, trimmed, "{reducer:?}");
        }
    }
}

#[test]
fn no_operands_and_no_ranks_change_nothing() {
    for reducer in all_reducers() {
        let mut data = [7; 16];
        reducer.fold(&mut data, 0, |_| None);
        reducer.finish(&mut data, 0);
        assert_eq!(data, [7; 16], "{reducer:?}");
    }
}

#[test]
fn the_destination_may_be_several_operands() {
    for count in 2..5 {
        let mut data = [3u8; 5000];
        Reducer::new(DType::U8, Op::Sum).unwrap().fold(&mut data, count, |_| None);
        assert_eq!(data, [3 * count as u8; 5000]);
    }
}

#[test]
fn a_widened_sum_keeps_what_rounding_at_each_step_loses() {
    let sum = |reducer: Reducer| {
        let mut total = [bf16::from_f32(256.0)];
        reducer.fold(cast_slice_mut(&mut total), 5, |i| (i > 0).then(|| cast_slice(&[bf16::ONE])));
        total[0].to_f32()
    };
    let reducer = Reducer::new(DType::Bf16, Op::Sum).unwrap();
    assert_eq!((sum(reducer), sum(reducer.widened())), (256.0, 260.0));
}

#[test]
fn only_integer_averages_need_a_fold_and_only_widened_arithmetic_merges() {
    for reducer @ Reducer { dtype, op, .. } in all_reducers() {
        let half = matches!(dtype, DType::F16 | DType::Bf16);
        let integer_average =
            op == Op::Average && !half && !matches!(dtype, DType::F32 | DType::F64);
        let rounds = half && matches!(op, Op::Sum | Op::Product | Op::Average);
        assert_eq!(reducer.needs_fold(), integer_average, "{reducer:?}");
        assert_eq!(reducer.widened().needs_fold(), integer_average, "{reducer:?}");
        assert_eq!((reducer.merges(), reducer.widened().merges()), (false, rounds), "{reducer:?}");
    }
}

#[test]
fn a_bitwise_operation_on_floats_is_refused_with_what_would_fit() {
    assert_eq!(all_reducers().count(), 8 * 8 + 4 * 5);
    assert_eq!(
        Reducer::new(DType::Bf16, Op::BitXor).unwrap_err().to_string(),
        "bit-xor is not defined on bf16; use an integer type, or one of \
         sum, product, min, max, average"
    );
}

/// The values that come back from being packed for `ranks` ranks and unpacked again.
fn packed_and_back(reducer: Reducer, values: &[f32], ranks: u32) -> Vec<f32> {
    let (mut codes, mut back) = (vec![0; 2 * values.len()], vec![0.0; values.len()]);
    let form = Form::Packed(ranks);
    reducer.merge((&mut codes, form), &[(Some(cast_slice(values)), Form::Wide)], 0);
    reducer.merge((cast_slice_mut(&mut back), Form::Wide), &[(Some(&codes), form)], 0);
    back
}

fn check_packed_sums(table: &'static Table) {
    let reducer = Reducer::from_table(table, DType::F16, Op::Sum).unwrap().widened();
    let all: Vec<_> = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect();
    for (got, due) in packed_and_back(reducer, &all, 8).into_iter().zip(all) {
        assert!(got.to_bits() == due.to_bits() || (got.is_nan() && due.is_nan()), "{due}: {got}");
    }
    for (ranks, digits) in [(2, 10), (3, 10), (4, 9), (15, 9), (16, 8), (250, 8), (60_000, 7)] {
        let most = ranks as f32 * f16::MAX.to_f32();
        let falling = std::iter::successors(Some(most), |sum| Some(sum * -0.9997));
        let sums: Vec<_> = falling.take_while(|sum| sum.abs() > 65_000.0).collect();
        for (got, due) in packed_and_back(reducer, &sums, ranks).into_iter().zip(sums) {
            let most = 2f32.powi(due.abs().log2().floor() as i32 - digits);
            assert!((got - due).abs() <= most, "{due} of {ranks} ranks became {got}");
        }
    }
}

/// A widened fold, which [`check_calls`] holds to the reference, made in two merges.
fn check_stages<T: Reference>(reducer: Reducer, operands: &[Vec<T>], shift: usize) {
    let inputs: Vec<_> = operands.iter().map(|operand| Shifted::new(operand, shift)).collect();
    let (count, len) = (inputs.len(), inputs[0].bytes().len());
    let (mut due, mut wide) = (vec![0; len], vec![0; 2 * len]);
    reducer.fold(&mut due, count, |i| Some(inputs[i].bytes()));
    let mut forms: Vec<_> = inputs.iter().map(|each| (Some(each.bytes()), Form::Element)).collect();
    reducer.merge((&mut wide, Form::Wide), &forms[..count - 1], 0);
    forms = vec![(Some(&wide), Form::Wide), (None, Form::Element)];
    let last = Shifted::new(&operands[count - 1], shift);
    let got = last.after(|into| reducer.merge((into, Form::Element), &forms, count));
    assert!(got == due, "{reducer:?} of {operands:?}");
}

#[test]
fn an_average_of_bytes_does_not_overflow() {
    let mut mine = [200u8, 1];
    let ranks: [Option<&[u8]>; 3] = [Some(&[250, 2]), None, Some(&[240, 2])];
    Reducer::new(DType::U8, Op::Average).unwrap().fold(&mut mine, 3, |rank| ranks[rank]);
    assert_eq!(mine, [230, 1]);
}
