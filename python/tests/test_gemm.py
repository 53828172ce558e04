"""Grouped GEMM against matmul."""

import threading

import numpy as np
import pytest
import tenon
import torch
from tenon import gemm

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((24, 70), np.float32)
WEIGHTS = RANDOM.standard_normal((3, 19, 70), np.float32)
OFFSETS = [0, 5, 5, 24]


def reference(x, weights, spans, fill=0.0):
    y = np.full((len(x), weights.shape[1]), fill)
    for matrix, (start, count) in zip(weights, spans, strict=True):
        y[start : start + count] = x[start : start + count].astype(float) @ matrix.T.astype(float)
    return y


LAYOUTS = [
    ({"offsets": OFFSETS}, [(0, 5), (5, 0), (5, 19)]),
    ({"offsets": np.array([2, 5, 5, 24], np.uint32)}, [(2, 3), (5, 0), (5, 19)]),
    ({"offsets": torch.tensor([0, 8, 8, 24]), "counts": [5, 0, 9]}, [(0, 5), (8, 0), (8, 9)]),
    ({"counts": np.array([8, 0, 3])}, [(0, 8), (8, 0), (16, 3)]),
]


@pytest.mark.parametrize(("layout", "spans"), LAYOUTS)
def test_every_layout_matches_matmul_and_leaves_other_rows_alone(layout, spans):
    shape = (24, -1) if "offsets" in layout else (3, 8, -1)
    x, out = X.reshape(shape), np.full((24, 19), 7, np.float32).reshape(shape)
    y = gemm.grouped(x, WEIGHTS, **layout)
    np.testing.assert_allclose(y, reference(X, WEIGHTS, spans).reshape(shape), atol=1e-4)
    assert gemm.grouped(x, WEIGHTS, **layout, out=out) is out
    np.testing.assert_allclose(out, reference(X, WEIGHTS, spans, 7.0).reshape(shape), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_of_every_type_match_matmul_packed_or_not(dtype):
    x, weights = torch.tensor(X).to(dtype), torch.tensor(WEIGHTS).to(dtype)
    exact = torch.cat(
        [x[:5].double() @ weights[0].double().T, x[5:].double() @ weights[2].double().T]
    )
    wide = gemm.grouped(x, weights, offsets=OFFSETS, out=torch.empty(24, 19))
    torch.testing.assert_close(wide, exact.float(), atol=1e-4, rtol=0)
    packed = gemm.PackedWeights(weights)
    assert packed.shape == (3, 19, 70)
    assert torch.equal(packed.dequantise(dtype), weights)
    transposed = weights.mT.contiguous().mT
    for given in weights, packed, transposed, gemm.PackedWeights(transposed):
        y = gemm.grouped(x, given, offsets=OFFSETS)
        torch.testing.assert_close(y, wide.to(dtype), atol=0, rtol=0)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 4), (3, 0, 4), (3, 4, 0)])
def test_any_size_may_be_zero(m, n, k):
    y = gemm.grouped(torch.ones(m, k), torch.ones(1, n, k), offsets=[0, m])
    assert torch.equal(y, torch.zeros(m, n))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": X[:, :35]}, "k=70"),
        ({"x": np.asfortranarray(X)}, "contiguous"),
        ({"x": X.tolist()}, "array or a tensor"),
        ({"x": X.astype(np.float16)}, "`x`.*f(loat)?16"),
        ({"x": X.astype(float), "weights": WEIGHTS.astype(float)}, "f(loat)?64"),
        ({"x": torch.tensor(X).to_sparse()}, "sparse"),
        ({"weights": WEIGHTS.repeat(2, 1)[:, ::2]}, "`weights` is not contiguous"),
        ({"weights": WEIGHTS[0]}, "groups, n, k"),
        ({"offsets": None}, "`offsets`, `counts` or both"),
        ({"offsets": [0, 9, 5, 24]}, "must not decrease"),
        ({"offsets": [0, -1, 5, 24]}, "`offsets`"),
        ({"offsets": [0, 5, 5, 25]}, "25"),
        ({"offsets": [0, 24]}, "3 groups"),
        ({"counts": [6, 0, 0]}, "room for 5"),
        ({"out": np.zeros((19, 24), np.float32)}, "rows=24, n=19"),
        ({"out": np.zeros((24, 19), np.int32)}, "`out`"),
        ({"out": read_only(np.zeros((24, 19), np.float32))}, "read-only"),
        ({"out": X.reshape(-1)[: 24 * 19].reshape(24, 19)}, "overlap"),
    ],
)
def test_a_bad_argument_is_named(change, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words):
        gemm.grouped(**{"x": X, "weights": WEIGHTS, "offsets": OFFSETS, **change})


def test_other_threads_run_meanwhile():
    x, out = np.ones((512, 1024), np.float32), np.zeros((512, 512), np.float32)
    half_done, stop = threading.Event(), threading.Event()

    def watch():
        while not stop.is_set():
            # One call, so that all of it sees the same moment if the product holds the GIL.
            if len(set(memoryview(out).cast("B").cast("f")[::4099])) > 1:
                half_done.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for turn in range(2, 200):
            x.fill(turn)
            gemm.grouped(x, x[None], offsets=[0, 512], out=out)
            if half_done.is_set():
                break
    finally:
        stop.set()
        watcher.join()
    assert half_done.is_set()


def test_numpy_weights_may_be_transposed():
    transposed = np.ascontiguousarray(WEIGHTS.swapaxes(1, 2)).swapaxes(1, 2)
    found, expected = (gemm.grouped(X, given, offsets=OFFSETS) for given in (transposed, WEIGHTS))
    np.testing.assert_array_equal(found, expected)


def gradients(multiply, *operands):
    """The gradients of `operands`, for a loss that weighs each element differently."""
    operands = [operand.detach().requires_grad_() for operand in operands]
    y = multiply(*operands)
    (y * torch.arange(y.numel()).cos().view(y.shape)).sum().backward()
    return [operand.grad.double() for operand in operands]


def matmul(x, weights, spans):
    rows = x.flatten(0, -2)
    y = rows.new_zeros(len(rows), weights.shape[1])
    for matrix, (start, count) in zip(weights, spans, strict=True):
        y[start : start + count] = rows[start : start + count] @ matrix.T
    return y.view(*x.shape[:-1], -1)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("layout", "spans"), LAYOUTS)
def test_gradients_match_pytorchs(layout, spans, dtype, error, is_transposed):
    x = torch.tensor(X).to(dtype).view((24, 70) if "offsets" in layout else (3, 8, 70))
    weights = torch.tensor(WEIGHTS).to(dtype)
    weights = weights.mT.contiguous().mT if is_transposed else weights
    found = gradients(lambda x, w: gemm.grouped(x, w, **layout), x, weights)
    expected = gradients(lambda x, w: matmul(x, w, spans), x.double(), weights.double())
    torch.testing.assert_close(found, expected, atol=error, rtol=error / 5)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("format", ["fp8", "int8", "mxfp4"])
@pytest.mark.parametrize(("layout", "spans"), LAYOUTS[2:])
def test_constant_weights_still_give_x_its_gradient(layout, spans, format, is_packed):
    x = torch.tensor(X).view((24, 70) if "offsets" in layout else (3, 8, 70))
    weights = gemm.quantise(torch.tensor(WEIGHTS), format)
    plain = weights.dequantise().double()
    weights = gemm.PackedWeights(weights, torch.float32) if is_packed else weights
    found = gradients(lambda x: gemm.grouped(x, weights, **layout), x)
    expected = gradients(lambda x: matmul(x, plain, spans), x.double())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("trained", range(2))
def test_either_operand_trains_alone_and_through_out(trained):
    operands = [torch.tensor(X), torch.tensor(WEIGHTS)]
    spans = LAYOUTS[0][1]
    expected = gradients(lambda x, w: matmul(x, w, spans), *operands)[trained]
    for out in (None, torch.empty(24, 19), torch.empty(48, 19).chunk(2)[1]):

        def multiply(operand, out=out):
            given = [operand if index == trained else operands[index] for index in range(2)]
            y = gemm.grouped(*given, offsets=iter(OFFSETS), out=out)
            # A graph that hung on `out` would grow with each reuse.
            assert out is None or (y.data_ptr() == out.data_ptr() and not out.requires_grad)
            return y

        (found,) = gradients(multiply, operands[trained])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with torch.no_grad():
        assert not gemm.grouped(
            operands[0].requires_grad_(), operands[1], offsets=OFFSETS
        ).requires_grad


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
def test_every_byte_of_fp8_rows_is_read_as_pytorch_reads_it(dtype):
    x = torch.arange(256, dtype=torch.uint8).view(dtype).reshape(256, 1)
    y = gemm.grouped(x, torch.ones(1, 1, 1), offsets=[0, 256], scales=torch.ones(256, 1))
    torch.testing.assert_close(y, x.float(), rtol=0, atol=0, equal_nan=True)


def trained(values):
    return torch.tensor(values, requires_grad=True)


def with_fp8_rows():
    x = torch.tensor(X).to(torch.float8_e4m3fn)
    return gemm.grouped(x, trained(WEIGHTS), offsets=OFFSETS, scales=torch.ones(24, 1))


def with_trained_scales():
    weights = gemm.QuantisedWeights.int8(WEIGHTS.astype(np.int8), trained(WEIGHTS[:, :, 0]))
    return gemm.grouped(torch.tensor(X), weights, offsets=OFFSETS)


def with_numpy_weights():
    return gemm.grouped(trained(X), WEIGHTS, offsets=OFFSETS)


def with_a_trained_out():
    out = 2 * trained(np.ones((24, 19), np.float32))
    return gemm.grouped(torch.tensor(X), torch.tensor(WEIGHTS), offsets=[2, 5, 5, 24], out=out)


def as_a_second_derivative():
    x = trained(X)
    y = gemm.grouped(x, trained(WEIGHTS), offsets=OFFSETS)
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    "compute",
    [
        with_fp8_rows,
        with_trained_scales,
        with_numpy_weights,
        with_a_trained_out,
        as_a_second_derivative,
    ],
)
def test_what_has_no_gradient_is_an_error_and_not_a_constant(compute):
    loss = compute().sum()
    with pytest.raises(tenon.InvalidArgumentError, match=r"has no (gradient|second derivative)"):
        loss.backward()


def test_rows_that_were_dispatched_in_fnuz_have_that_type_and_pytorchs_bytes():
    with tenon.connect() as world:
        sizes = {"hidden": 70, "experts": 1, "top_k": 1, "max_tokens": 24, "dtype": "float32"}
        exchange = tenon.ep.Exchange(world, **sizes)
        # As on gfx942, for which no build of PyTorch runs on the stand-in.
        exchange._prefers_fnuz = True
        picks = torch.tensor(X), torch.zeros(24, 1, dtype=torch.int32), torch.ones(24, 1)
        rows, handle = exchange.dispatch(*picks, fp8=True)
        again = exchange.dispatch_again(handle, picks[0], fp8=True)
        halves, _ = exchange.send_dispatch(*picks, fp8=True).receive()
        untyped, _ = exchange.dispatch(*(part.numpy() for part in picks), fp8=True)
    largest = picks[0].abs().amax(1, keepdim=True)
    for each in rows, again, halves:
        assert each.values.dtype == torch.float8_e4m3fnuz
        torch.testing.assert_close(each.scales, largest / 240)
        due = (picks[0] / each.scales).to(torch.float8_e4m3fnuz)
        assert torch.equal(each.values.view(torch.uint8), due.view(torch.uint8))
    np.testing.assert_allclose(untyped.scales, largest / 448, rtol=1e-6)
