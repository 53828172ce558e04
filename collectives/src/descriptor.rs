//! The codes in a call's descriptor, and its text in error messages.
//!
//! Ranks compare the descriptors ([`Call`]) of their collectives to detect a mismatch. The codes
//! cross the wire, so they must not change.

use std::any::TypeId;
use std::fmt::Write;

use tenon_cpu_kernels::{Element, Op, bf16, f16};
use tenon_engine::Call;
use tenon_plans::{Algorithm, Collective};

use crate::scalar::Scalar;

/// The `dtype` of any type that is not an [`Element`], and the `op` of a user's function.
pub(crate) const OTHER: u8 = u8::MAX;

/// Set in a call's `algorithm` if its buffers are a GPU's.
pub const ON_DEVICE: u8 = 0x80;

/// The `kind` in the descriptor of a call that is not a [`Collective`]. The codes cross the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum CallKind {
    /// A send, a receive, or both.
    Message = 128,
    /// [`Group::split`](crate::Group::split).
    Split,
    /// [`Group::subgroup`](crate::Group::subgroup).
    Subgroup,
    /// [`Group::duplicate`](crate::Group::duplicate).
    Duplicate,
    /// [`Group::window`](crate::Group::window). Its `root` is the number of signals.
    Window,
    /// [`Group::shrink`](crate::Group::shrink).
    Shrink,
    /// An expert-parallel dispatch. `count` is the number of the earlier dispatch whose handle it
    /// reuses, or zero. `op` is 1 for FP8, and 2 for its FNUZ variant.
    Dispatch,
    /// An expert-parallel combine. `count` is the number of the dispatch that made its handle. `op`
    /// is 1 if it is unweighted, and 2 for scalars.
    Combine,
    /// The making of an expert-parallel exchange.
    Exchange,
    /// [`Group::grow`](crate::Group::grow).
    Grow,
    /// [`Group::merge`](crate::Group::merge).
    Merge,
    /// [`Group::broadcast_bytes`](crate::Group::broadcast_bytes).
    BroadcastBytes,
    /// [`Group::gather_bytes`](crate::Group::gather_bytes).
    GatherBytes,
    /// [`Group::all_gather_bytes`](crate::Group::all_gather_bytes).
    AllGatherBytes,
}

impl CallKind {
    const NAMES: [&str; 14] = [
        "message",
        "split",
        "subgroup",
        "duplicate",
        "window",
        "shrink",
        "dispatch",
        "combine",
        "Exchange::new",
        "grow",
        "merge",
        "broadcast_bytes",
        "gather_bytes",
        "all_gather_bytes",
    ];

    /// The name of the kind whose code is `code`. It may be a peer's, so any code is accepted.
    pub(crate) fn name(code: u8) -> &'static str {
        let index = usize::from(code.wrapping_sub(Self::Message as u8));
        Self::NAMES.get(index).unwrap_or(&"an unknown call")
    }

    /// A descriptor of this kind, with every other field zero.
    #[inline]
    pub fn call(self) -> Call {
        Call { kind: self as u8, ..Call::default() }
    }
}

/// The code of an element type.
#[inline]
pub(crate) fn dtype_of<T: 'static>() -> u8 {
    macro_rules! among {
        ($($element:ty)*) => {
            $(if TypeId::of::<T>() == TypeId::of::<$element>() { <$element>::DTYPE as u8 } else)* { OTHER }
        };
    }
    among!(f32 f64 f16 bf16 i8 i16 i32 i64 u8 u16 u32 u64 isize usize)
}

/// The code of the algorithm that the user asked for, or zero for none.
pub(crate) fn preference(algorithm: Option<Algorithm>) -> u8 {
    algorithm.map_or(0, |algorithm| algorithm as u8 + 1)
}

/// Formats a call, such as `all_reduce(1024 × f32, sum)`. It may be a peer's, so any code is
/// accepted.
pub fn describe(call: &Call) -> String {
    if *call == Call::REFUSED {
        return "a collective with arguments that it does not support".into();
    }
    if call.algorithm & ON_DEVICE != 0 {
        let plain = Call { algorithm: call.algorithm & !ON_DEVICE, ..*call };
        return describe(&plain) + " in GPU memory";
    }
    let element = match Scalar::all().find(|scalar| scalar.code() == call.dtype) {
        Some(Scalar::Real(dtype)) => dtype.to_string(),
        Some(scalar) => scalar.to_string(),
        None => format!("{}-byte elements", call.element_size),
    };
    let Some(&collective) = Collective::ALL.iter().find(|&&known| known as u8 == call.kind) else {
        let name = CallKind::name(call.kind);
        return match call.counts_hash {
            _ if call.kind == CallKind::Message as u8 => format!("{name} of {element}"),
            _ if call.kind == CallKind::Window as u8 => {
                format!("{name}({} × {element}, {} signals)", call.count, call.root)
            }
            _ if call.kind == CallKind::Dispatch as u8 => {
                let form = ["", " in FP8", " in FP8 (e4m3fnuz)"][usize::from(call.op).min(2)];
                match call.count {
                    0 => format!("{name}{form}"),
                    number => format!("dispatch_again(the handle of dispatch #{number}){form}"),
                }
            }
            _ if call.kind == CallKind::Combine as u8 => {
                let form = ["", "_unweighted", "_scalars"][usize::from(call.op).min(2)];
                format!("{name}{form}(the handle of dispatch #{})", call.count)
            }
            _ if [CallKind::BroadcastBytes as u8, CallKind::GatherBytes as u8]
                .contains(&call.kind) =>
            {
                format!("{name}(root {}{})", call.root, with_algorithm(call, ", "))
            }
            0 => format!("{name}{}", with_algorithm(call, " by ")),
            hash => format!("{name}(arguments hashing to {hash:08x})"),
        };
    };
    if collective == Collective::Barrier {
        return format!("{collective}{}", with_algorithm(call, " by "));
    }
    let mut text = match (collective, call.counts_hash) {
        (Collective::AllToAll, 1..) => format!("{collective}(uneven counts of {element}"),
        (_, hash @ 1..) => {
            format!("{collective}({} × {element} in counts hashing to {hash:08x}", call.count)
        }
        _ if collective.has_block_per_rank() => {
            format!("{collective}({} × {element} a block", call.count)
        }
        _ => format!("{collective}({} × {element}", call.count),
    };
    if collective.reduces() {
        let op = Op::ALL.iter().find(|&&op| op as u8 == call.op);
        let _ = write!(text, ", {}", op.map_or("a user's function".into(), Op::to_string));
    }
    if collective.has_root() {
        let _ = write!(text, ", root {}", call.root);
    }
    text + &with_algorithm(call, ", ") + ")"
}

/// Names the algorithm that the caller asked for, if any.
fn with_algorithm(call: &Call, separator: &str) -> String {
    let asked = Algorithm::ALL.iter().find(|&&known| preference(Some(known)) == call.algorithm);
    asked.map(|algorithm| format!("{separator}algorithm {algorithm}")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::fmt::Display;

    use super::*;

    #[track_caller]
    fn assert_codes<N: Display>(codes: impl IntoIterator<Item = (u8, N)>, expected: &str) {
        let codes = Vec::from_iter(codes.into_iter().map(|(code, name)| format!("{code}={name}")));
        let advice = "what crosses the wire has changed: raise WIRE_VERSION, then renew this test";
        assert_eq!(codes.join(" "), expected, "{advice}");
    }

    #[test]
    fn kinds_of_call_keep_their_codes() {
        use CallKind::*;
        assert_codes(
            Collective::ALL.iter().map(|&collective| (collective as u8, collective)),
            "0=all_reduce 1=reduce 2=broadcast 3=barrier 4=all_gather 5=reduce_scatter 6=gather \
             7=scatter 8=all_to_all",
        );
        let kinds: [_; CallKind::NAMES.len()] = [
            Message,
            Split,
            Subgroup,
            Duplicate,
            Window,
            Shrink,
            Dispatch,
            Combine,
            Exchange,
            Grow,
            Merge,
            BroadcastBytes,
            GatherBytes,
            AllGatherBytes,
        ];
        assert_codes(
            kinds.map(|kind| kind.call().kind).into_iter().zip(CallKind::NAMES),
            "128=message 129=split 130=subgroup 131=duplicate 132=window 133=shrink 134=dispatch \
             135=combine 136=Exchange::new 137=grow 138=merge 139=broadcast_bytes \
             140=gather_bytes 141=all_gather_bytes",
        );
        assert_codes([(Call::REFUSED.kind, "refused")], "255=refused");
    }

    #[test]
    fn algorithms_keep_their_codes() {
        assert_codes(
            Algorithm::ALL.iter().map(|&algorithm| (preference(Some(algorithm)), algorithm)),
            "1=direct 2=direct-split 3=recursive-doubling 4=halving-doubling 5=ring 6=tree \
             7=pairwise 8=hierarchical 9=hierarchical-tree",
        );
        assert_codes([(preference(None), "auto"), (ON_DEVICE, "GPU")], "0=auto 128=GPU");
    }

    #[test]
    fn operations_and_element_types_keep_their_codes() {
        assert_codes(
            Op::ALL.iter().map(|&op| (op as u8, op)),
            "0=sum 1=product 2=min 3=max 4=average 5=bit-and 6=bit-or 7=bit-xor",
        );
        let scalars = Scalar::all().map(|scalar| (scalar.code(), scalar.name()));
        assert_codes(
            scalars.chain([(dtype_of::<[u8; 3]>(), "other")]),
            "0=float32 1=float64 2=float16 3=bfloat16 4=int8 5=int16 6=int32 7=int64 8=uint8 \
             9=uint16 10=uint32 11=uint64 66=complex32 64=complex64 65=complex128 128=bool \
             129=float8_e4m3fn 130=float8_e4m3fnuz 131=float8_e5m2 132=float8_e5m2fnuz \
             133=float8_e8m0fnu 134=float4_e2m1fn_x2 135=longdouble 136=clongdouble 137=char \
             255=other",
        );
    }
}
