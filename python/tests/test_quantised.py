"""Quantised weights, against float64 products with weights that this file dequantises itself."""

import numpy as np
import pytest
import tenon
import torch
from tenon import gemm
from tenon.gemm import QuantisedWeights

RANDOM = np.random.default_rng(0)
GROUPS, OFFSETS = 3, [0, 1, 1, 20]
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def e4m3(codes):
    sign, exponent, fraction = (
        1 - 2.0 * (codes >> 7),
        (codes >> 3 & 15).astype(int),
        (codes & 7) / 8,
    )
    return sign * np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)


def as_numpy(array):
    if not isinstance(array, torch.Tensor):
        return array
    if array.dtype == torch.float8_e4m3fn:
        return array.view(torch.uint8).numpy()
    return (array.double() if array.is_floating_point() else array).numpy()


def dequantised(weights):
    groups, n, k = weights.shape
    values, scales = as_numpy(weights.values), as_numpy(weights.scales).astype(float)
    if weights.format == "fp8":
        return e4m3(values) * scales.repeat(128, 1).repeat(128, 2)[:, :n, :k]
    if weights.format == "int8":
        return values * scales.reshape(groups, n, 1)
    nibbles = np.stack([values & 15, values >> 4], -1).reshape(groups, n, -1)[..., :k]
    if weights.format == "mxfp4":
        return E2M1[nibbles] * (2.0 ** (scales - 127)).repeat(32, 2)[..., :k]
    size = k // scales.shape[2]
    zeros = 8 if weights.zero_points is None else as_numpy(weights.zero_points).repeat(size, 2)
    return (nibbles.astype(float) - zeros) * scales.repeat(size, 2)


def product(x, weights):
    return np.concatenate([x[:1] @ weights[0].T, x[1:] @ weights[2].T])


def assert_near(found, expected, error):
    assert np.abs(as_numpy(found) - expected).max() <= error * np.abs(expected).max()


def codes(*shape, low=0, high=256):
    return RANDOM.integers(low, high, (GROUPS, *shape)).astype(np.uint8)


def factors(*shape):
    return RANDOM.uniform(0.5, 2, (GROUPS, *shape)).astype(np.float32)


def finite_e4m3(codes):
    return np.where(codes & 127 == 127, 0, codes).astype(np.uint8)


FP8 = torch.tensor(finite_e4m3(codes(131, 257))).view(torch.float8_e4m3fn)
CHECKPOINTS = {
    "fp8": QuantisedWeights.fp8(FP8, torch.tensor(factors(2, 3))),
    "fp8 as bytes": QuantisedWeights.fp8(finite_e4m3(codes(5, 7)), factors(1, 1)),
    "int8": QuantisedWeights.int8(codes(19, 71).view(np.int8), factors(19).astype(np.float16)),
    "int8 with a column of scales": QuantisedWeights.int8(
        torch.tensor(codes(19, 64).view(np.int8)), torch.tensor(factors(19, 1)).bfloat16()
    ),
    "int4": QuantisedWeights.int4(codes(19, 48), factors(19, 3)),
    "int4 with zero points": QuantisedWeights.int4(
        codes(19, 128), factors(19, 2), codes(19, 2, high=16)
    ),
    "int4 with an odd k": QuantisedWeights.int4(codes(19, 36), factors(19, 1), k=71),
    "mxfp4 in blocks": QuantisedWeights.mxfp4(codes(19, 3, 16), codes(19, 3, low=120, high=130)),
    "mxfp4 with an odd k": QuantisedWeights.mxfp4(
        codes(19, 36), codes(19, 3, low=120, high=130), k=71
    ),
}


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_each_format_matches_the_reference_packed_or_not(name, dtype, error):
    weights = CHECKPOINTS[name]
    _, n, k = weights.shape
    plain, x = dequantised(weights), torch.tensor(RANDOM.standard_normal((20, k))).to(dtype)
    assert_near(weights.dequantise(), plain, 1e-6)
    y = gemm.grouped(x, weights, offsets=OFFSETS, out=torch.empty(20, n))
    assert_near(y, product(as_numpy(x), plain), error)
    packed = gemm.PackedWeights(weights, dtype)
    assert torch.equal(gemm.grouped(x, packed, offsets=OFFSETS, out=torch.empty(20, n)), y)
    assert torch.equal(gemm.grouped(x[7:8], weights, offsets=[0, 0, 0, 1]), y[7:8].to(dtype))


def test_a_checkpoints_arrays_are_not_copied():
    values, scales = np.ones((1, 1, 4), np.int8), np.ones((1, 1), np.float32)
    weights = QuantisedWeights.int8(values, scales)
    values[0, 0, 0], scales[0, 0] = 5, 2
    assert gemm.grouped(np.ones((1, 4), np.float32), weights, offsets=[0, 1]) == 16


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("format", "options", "error"),
    [
        ("fp8", {}, 0.03),
        ("int8", {}, 0.01),
        ("int4", {}, 0.09),
        ("int4", {"group_size": 64, "zero_points": False}, 0.12),
        ("mxfp4", {}, 0.13),
    ],
)
def test_the_quantisers_round_to_their_formats_precision(format, options, error, library):
    plain = RANDOM.standard_normal((GROUPS, 131, 192), np.float32)
    weights = gemm.quantise(library(plain), format, **options)
    assert (weights.format, weights.shape) == (format, plain.shape)
    assert type(weights.values) is type(weights.dequantise()) is type(library(plain))
    assert (weights.zero_points is not None) == (format == "int4" and not options)
    assert np.linalg.norm(dequantised(weights) - plain) < error * np.linalg.norm(plain)

    # The arrays can be saved and given back.
    arrays = [weights.values, weights.scales, weights.zero_points]
    again = getattr(QuantisedWeights, format)(*(array for array in arrays if array is not None))
    assert_near(again.dequantise(), dequantised(weights), 1e-6)


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "mxfp4"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 32), (3, 0, 32), (3, 4, 0)])
def test_any_size_may_be_zero(format, m, n, k):
    weights = gemm.quantise(torch.ones(1, n, k), format)
    assert torch.equal(gemm.grouped(torch.ones(m, k), weights, offsets=[0, m]), torch.zeros(m, n))


@pytest.mark.parametrize("library", [np.asarray, torch.tensor])
@pytest.mark.parametrize("format", [None, "fp8", "mxfp4"])
def test_fp8_rows_go_from_dispatch_into_the_product(format, library):
    tokens = RANDOM.standard_normal((20, 200), np.float32)
    plain = RANDOM.standard_normal((GROUPS, 19, 200), np.float32)
    weights = gemm.quantise(library(plain), format) if format else library(plain)
    ids = np.array([[0]] + 19 * [[2]])
    with tenon.connect() as world:
        exchange = tenon.ep.Exchange(
            world, hidden=200, experts=GROUPS, top_k=1, max_tokens=20, dtype="float32"
        )
        rows, _ = exchange.dispatch(library(tokens), ids, np.ones((20, 1), np.float32), fp8=True)
    y = gemm.grouped(rows.values, weights, offsets=rows.offsets, scales=rows.scales)
    x = e4m3(as_numpy(rows.values)) * as_numpy(rows.scales).repeat(128, 1)[:, :200]
    error = 1e-2 if y.dtype == torch.bfloat16 else 1e-5
    assert_near(y, product(x, dequantised(weights) if format else plain), error)


def words(nibbles, order=range(8)):
    """Packs the last axis into int32, whose nibble i from the low end is element `order[i]`."""
    eights = nibbles.reshape(*nibbles.shape[:-1], -1, 8)[..., list(order)].astype(np.uint32)
    packed = (eights << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return np.ascontiguousarray(packed).view(np.int32)


def swapped(array):
    return np.ascontiguousarray(array.swapaxes(1, 2))


NIBBLES, ZEROS, SCALES = codes(24, 64, high=16), codes(24, 2, low=1, high=16), factors(24, 2)
INT4 = (NIBBLES - ZEROS.repeat(32, 2).astype(float)) * SCALES.repeat(32, 2)
GPTQ = swapped(words(NIBBLES)), swapped(SCALES), words(swapped(ZEROS - 1))
IN_ORDER = np.tile(np.arange(64) // 32, (GROUPS, 1))


def test_gptq_and_awq_are_read():
    awq = [words(swapped(part), [0, 2, 4, 6, 1, 3, 5, 7]) for part in (NIBBLES, ZEROS)]
    for weights in (
        QuantisedWeights.from_gptq(*GPTQ, IN_ORDER),
        QuantisedWeights.from_gptq(*GPTQ[:2], words(swapped(ZEROS)), v2=True),
        QuantisedWeights.from_awq(awq[0], swapped(SCALES), awq[1]),
    ):
        assert_near(weights.dequantise(), INT4, 1e-6)


@pytest.mark.parametrize("n", [24, 19])
def test_what_compressed_tensors_packs_is_read(n):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    values, zeros = (torch.tensor(part[:, :n].astype(np.int8) - 8) for part in (NIBBLES, ZEROS))
    packed, scales = pack_to_int32(values, 4), torch.tensor(SCALES[:, :n].copy())
    weights = QuantisedWeights.from_compressed_tensors(packed, scales, pack_to_int32(zeros, 4, 0))
    assert_near(weights.dequantise(), INT4[:, :n], 1e-6)
    symmetric = QuantisedWeights.from_compressed_tensors(packed, scales)
    assert_near(symmetric.dequantise(), as_numpy(values * scales.repeat_interleave(32, 2)), 1e-6)


ONES = np.ones((GROUPS, 4, 96), np.float32)
BAD_CALLS = [
    (lambda: QuantisedWeights.fp8(FP8, factors(2, 2)), "`scales` has shape"),
    (lambda: QuantisedWeights.fp8(ONES, factors(1, 1)), "`values` holds float32"),
    (lambda: QuantisedWeights.int8(codes(4, 8), factors(4)), "`values` holds uint8"),
    (lambda: QuantisedWeights.int8(ONES.astype(np.int8), factors(4, 2)), "`scales` has shape"),
    (lambda: QuantisedWeights.int8(ONES.astype(np.int8), codes(4)), "`scales` holds uint8"),
    (lambda: QuantisedWeights.int4(codes(4, 48), factors(4, 5)), "`scales` .* group size"),
    (lambda: QuantisedWeights.int4(codes(4, 48), factors(4, 4)), r"group.size"),
    (lambda: QuantisedWeights.int4(codes(4, 48), factors(4, 3), codes(4, 1)), "`zero_points`"),
    (lambda: QuantisedWeights.int4(codes(4, 48), factors(4, 1), k=90), "`k`"),
    (lambda: QuantisedWeights.mxfp4(codes(4, 3, 8), codes(4, 3)), "`values` has shape"),
    (lambda: QuantisedWeights.mxfp4(codes(4, 3, 16), factors(4, 3)), "`scales` holds float32"),
    (lambda: QuantisedWeights.from_gptq(*GPTQ, IN_ORDER[:, ::-1]), "`g_idx` reorders"),
    (lambda: QuantisedWeights.from_awq(*GPTQ), "`scales` has shape"),
    (lambda: QuantisedWeights(ONES), "class methods"),
    (lambda: gemm.quantise(ONES, "int3"), "`format`"),
    (lambda: gemm.quantise(ONES, "int4", group_size=64), "group_size"),
    (lambda: gemm.quantise(ONES, "int4", group_size=0), "group_size"),
    (lambda: gemm.quantise(ONES, "int4", group_size=-8), "`group_size`"),
    (lambda: gemm.quantise(ONES, "int8", group_size=32), "`group_size` .* for int4"),
    (lambda: gemm.quantise(ONES * np.nan, "fp8"), "NaN|finite"),
    (lambda: gemm.quantise(ONES, "fp8").dequantise("bfloat16"), "`dtype`"),
    (lambda: gemm.PackedWeights(ONES, "float16"), "`dtype`"),
    (lambda: gemm.grouped(FP8[0], CHECKPOINTS["fp8"], offsets=[0, 0, 0, 131]), "`scales`"),
    (
        lambda: gemm.grouped(
            FP8[0], CHECKPOINTS["fp8"], offsets=[0, 0, 0, 131], scales=torch.ones(131, 2)
        ),
        "`scales` has shape",
    ),
    (
        lambda: gemm.grouped(
            torch.ones(20, 257), gemm.PackedWeights(CHECKPOINTS["fp8"]), offsets=OFFSETS
        ),
        "`x` holds float32, but `weights` is for bfloat16",
    ),
]


@pytest.mark.parametrize(("call", "words"), BAD_CALLS)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        call()
