"""Dispatch and combine on arrays with DLPack or `__cuda_array_interface__`, on the stand-in. The
host's exchange says what they should give."""

import os
import signal

import numpy as np
import pytest
import tenon
from tenon.ep import Exchange, footprint

import ranks
import stand_in
from stand_in import DLPackArray, Graph, InterfaceArray, counted, download, held_up

pytestmark = pytest.mark.usefixtures("on_the_stand_in")
cases = ranks.Cases(size=2)
SHAPE = {"hidden": 128, "experts": 4, "top_k": 2, "max_tokens": 6, "dtype": "float32"}


def picks(seed, count=5):
    random = np.random.default_rng(seed)
    tokens = random.integers(-4, 5, (count, 128)).astype(np.float32)
    return tokens, random.integers(-1, 4, (count, 2)), random.random((count, 2), np.float32)


def exchanges(group, mode="low-latency", **keywords):
    on_host = Exchange(group, **SHAPE, mode=mode)
    return Exchange(group, **SHAPE, mode=mode, device="cuda", **keywords), on_host


def round_trip(exchange, arrays):
    rows, handle = exchange.dispatch(*arrays)
    return exchange.combine(handle, rows.values)


def assert_same_rows(got, expected):
    for name in ["values", "offsets", "counts", "weights", "scales"]:
        ours, hosts = getattr(got, name), getattr(expected, name)
        assert (ours is None) == (hosts is None), name
        if hosts is not None:
            ours = download(ours)[: len(hosts)]
            assert (ours.dtype, ours.tolist()) == (hosts.dtype, hosts.tolist()), name


@cases.each("throughput", "low-latency")
def every_call_gives_the_hosts_result(group, mode):
    gpu, host = exchanges(group, mode)
    # One rank has no tokens in the last turn.
    for kind, count in [(InterfaceArray, 5), (DLPackArray, 5), (InterfaceArray, 3 * group.rank)]:
        arrays = picks(group.rank, count)
        rows, handle = gpu.dispatch(*map(kind, arrays))
        host_rows, host_handle = host.dispatch(*arrays)
        assert isinstance(rows.values, tenon.GpuArray)
        assert rows.values.shape == (handle.rows, 128)
        assert_same_rows(rows, host_rows)
        for call in "combine", "combine_unweighted":
            expected = getattr(host, call)(host_handle, host_rows.values)
            assert download(getattr(gpu, call)(handle, rows.values)).tolist() == expected.tolist()
        again = gpu.dispatch_again(handle, kind(arrays[0]), fp8=True)
        assert_same_rows(again, host.dispatch_again(host_handle, arrays[0], fp8=True))
    assert gpu.load() == host.load()


@cases.add
def the_halves_run_on_the_stream_that_they_are_given(group):
    gpu, host = exchanges(group)
    arrays, stream = picks(group.rank), stand_in.new_stream()
    rows, handle = gpu.send_dispatch(*map(DLPackArray, arrays), stream=stream).receive()
    output = gpu.send_combine(handle, rows.values).receive()
    assert output.__cuda_array_interface__["stream"] == stream
    assert download(output).tolist() == round_trip(host, arrays).tolist()


@cases.add
def the_multiprocessors_can_be_capped(group):
    gpu, _ = exchanges(group, multiprocessors=1)
    arrays = list(map(InterfaceArray, picks(group.rank)))
    assert stand_in.largest_grid(lambda: round_trip(gpu, arrays)) == 1
    gpu.multiprocessors = None
    assert stand_in.largest_grid(lambda: round_trip(gpu, arrays)) > 1


@cases.add
def a_warm_round_trip_only_launches_kernels(group):
    gpu, host = exchanges(group)
    stream = stand_in.new_stream()
    arrays = [InterfaceArray(values, stream) for values in picks(group.rank)]
    download(round_trip(gpu, arrays))
    gpu.check()
    with held_up(stream), counted() as calls:
        output = round_trip(gpu, arrays)
    assert calls.keys() == {"launches"} and calls["launches"] <= 4, calls
    assert download(output).tolist() == round_trip(host, picks(group.rank)).tolist()


@cases.add
def a_graph_is_replayed_against_an_eager_peer(group):
    gpu, host = exchanges(group)
    stream = stand_in.new_stream()
    arrays = [InterfaceArray(values, stream) for values in picks(group.rank)]
    # These stay alive, so the capture cannot borrow their memory.
    warm_rows, warm_handle = gpu.dispatch(*arrays)
    gpu.combine(warm_handle, warm_rows.values)
    if group.rank == 0:
        with Graph(stream) as graph:
            output = round_trip(gpu, arrays)
        # Nor may a later result get the memory of the graph's rows.
        bystander = tenon._tenon.gpu_array(output, warm_rows.values.shape, None, True, None)
    for turn in range(10):
        fresh = picks(group.rank + 2 * turn)
        for array, values in zip(arrays, fresh, strict=True):
            array.write(values)
        if group.rank == 0:
            graph.replay()
        else:
            output = round_trip(gpu, arrays)
        assert download(output).tolist() == round_trip(host, fresh).tolist()
    gpu.check()
    assert group.rank == 1 or not download(bystander).any()


@cases.add
def a_call_that_waits_on_the_host_is_refused_in_a_capture_and_harms_nothing(group):
    gpu, host = exchanges(group, "throughput")
    stream = stand_in.new_stream()
    arrays = [InterfaceArray(values, stream) for values in picks(group.rank)]
    with Graph(stream), pytest.raises(tenon.InvalidArgumentError, match="captured"):
        gpu.dispatch(*arrays)
    expected = round_trip(host, picks(group.rank))
    assert download(round_trip(gpu, arrays)).tolist() == expected.tolist()


class Imported:
    """An array of the library that `Library` stands for."""

    def __init__(self, source):
        if source.dtype == "uint8":
            raise TypeError("this library has no such type")
        self.source = source


class Library(InterfaceArray):
    from_dlpack = Imported

    def __array_namespace__(self):
        return type(self)


@cases.add
def results_are_of_the_callers_library_if_it_can_import_them(group):
    gpu, _ = exchanges(group)
    rows, handle = gpu.dispatch(*map(Library, picks(group.rank)), fp8=True)
    assert isinstance(rows.values, tenon.GpuArray) and isinstance(rows.scales, Imported)
    results, out = (Library(np.zeros((n, 128), np.float32)) for n in (handle.rows, 5))
    assert isinstance(gpu.combine(handle, results), Imported)
    assert isinstance(gpu.send_combine(handle, results).receive(), Imported)
    assert gpu.combine(handle, results, out=out) is out


@cases.add
def a_result_orders_its_consumers_stream(group):
    gpu, _ = exchanges(group)
    own, consumer = stand_in.new_stream(), stand_in.new_stream()
    output = round_trip(gpu, [InterfaceArray(values, own) for values in picks(group.rank)])
    with held_up(own):
        output.__dlpack__(stream=consumer)
        assert not stand_in.is_idle(consumer)
    stand_in.synchronize(consumer)
    with pytest.raises(BufferError):
        output.__dlpack__(copy=True)


def on_gpu(*gpus):
    return [
        values if gpu is None else InterfaceArray(values, gpu=gpu)
        for values, gpu in zip(picks(0), gpus, strict=True)
    ]


BAD = {
    "`ids` is in the host's memory, but `tokens` is on a GPU": (0, None, 0),
    "`weights` is on GPU 1, but `tokens` is on GPU 0": (0, 0, 1),
    "GPU 1": (1, 1, 1),
    "the exchange is on a GPU": (None, None, None),
}


@cases.each(*BAD)
def an_array_in_the_wrong_place_is_named_on_every_rank(group, problem):
    gpu, _ = exchanges(group)
    with pytest.raises(tenon.InvalidArgumentError, match=problem):
        rows, _ = gpu.dispatch(*on_gpu(*(BAD[problem] if group.rank == 0 else (0, 0, 0))))
        download(rows.values)
        gpu.check()


@cases.add
def an_exchange_for_the_host_says_how_to_get_one_for_a_gpu(group):
    with pytest.raises(tenon.InvalidArgumentError, match='device="cuda"'):
        Exchange(group, **SHAPE).dispatch(*on_gpu(0, 0, 0))
    for device, problem in [("mps", "`device`: expected 'cpu', 'gpu'"), (9, "there is no GPU 9")]:
        with pytest.raises(tenon.InvalidArgumentError, match=problem):
            Exchange(group, **SHAPE, device=device)
    assert footprint(group, **SHAPE, device="cuda:0") != footprint(group, **SHAPE, device="cpu")


test_on_two_ranks = cases.test()


def replay_until_the_peer_dies():
    world, stream = tenon.connect(), stand_in.new_stream()
    exchange = Exchange(world, **SHAPE, mode="low-latency", device=0)
    arrays = [InterfaceArray(values, stream) for values in picks(world.rank)]
    download(round_trip(exchange, arrays))
    with Graph(stream) as graph:
        round_trip(exchange, arrays)
    world.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    graph.replay()
    stand_in.synchronize(stream)
    with pytest.raises(tenon.RankFailedError, match=r"rank 1 \("):
        exchange.check()


def test_a_peer_that_dies_during_a_replay_is_named():
    with ranks.start(replay_until_the_peer_dies, 2) as (survivor, _):
        survivor.result()
