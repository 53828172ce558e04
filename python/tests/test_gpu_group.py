"""Collectives and messages on arrays with DLPack or `__cuda_array_interface__`, on the stand-in."""

import gc
import os
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tenon

import ranks
import stand_in
from stand_in import DLPackArray, Graph, InterfaceArray, OldDLPackArray, counted, held_up

pytestmark = pytest.mark.usefixtures("on_the_stand_in")
cases = ranks.Cases(size=2)
KINDS = {"interface": InterfaceArray, "dlpack": DLPackArray, "old_dlpack": OldDLPackArray}


def of(rank, length=4, dtype=np.float32):
    return (np.arange(length) + 10 * rank).astype(dtype)


TOTAL = of(0) + of(1)


def warm(group, stream=stand_in.LEGACY):
    """An array that has been through an allreduce, and holds this rank's values again."""
    array = InterfaceArray(of(group.rank), stream)
    group.all_reduce(array)
    array.write(of(group.rank))
    stand_in.synchronize(stream)
    return array


@cases.each(*KINDS)
def every_collective_gives_the_hosts_result(group, kind):
    def both(method, arrays, *args, **keywords):
        on_gpu = [None if values is None else KINDS[kind](values) for values in arrays]
        getattr(group, method)(*on_gpu, *args, **keywords)
        getattr(group, method)(*arrays, *args, **keywords)
        for got, expected in zip(on_gpu, arrays, strict=True):
            assert got is None or got.read().tolist() == expected.tolist(), method

    rank, is_root = group.rank, group.rank == 1
    both("all_reduce", [of(rank)], "max")
    both("reduce", [of(rank)], "sum", 1)
    both("broadcast", [of(rank)], 1)
    both("all_gather", [of(rank), of(0, 8)])
    both("all_gather", [of(rank, 3 * rank), of(0, 3)], counts=[0, 3])
    both("reduce_scatter", [of(rank, 8), of(0)], "average")
    both("gather", [of(rank), of(0, 8) if is_root else None], 1)
    both("scatter", [of(rank, 8) if is_root else None, of(0)], 1)
    both("all_to_all", [of(rank, 8), of(0, 8)])
    group.check()


@cases.each("interface", "dlpack")
def types_are_read_from_either_protocol(group, kind):
    for dtype in [np.float16, np.int8, np.uint32, np.int64, np.complex64, np.bool_]:
        group.all_reduce(array := KINDS[kind](of(group.rank, dtype=dtype)))
        assert array.read().tolist() == TOTAL.astype(dtype).tolist(), dtype
    group.all_reduce(array := KINDS[kind](of(group.rank), bfloat16=True))
    assert array.read().tolist() == TOTAL.tolist()


@cases.add
def a_warm_call_is_one_launch_that_returns_before_it_has_run(group):
    array = warm(group, stream := stand_in.new_stream())
    with held_up(stream), counted() as calls:
        group.all_reduce(array)
    assert calls == {"launches": 1}
    assert array.read().tolist() == TOTAL.tolist()


@cases.add
def dlpack_is_told_the_stream_of_the_call(group):
    warm(group)
    own, other = stand_in.new_stream(), stand_in.new_stream()
    for given, used in [(None, stand_in.LEGACY), (0, stand_in.LEGACY), (other, other)]:
        array = DLPackArray(of(5), own)
        with held_up(own):
            array.write(of(group.rank))
            group.all_reduce(array, stream=given)
        stand_in.synchronize(used)
        assert (array.streams, array.read().tolist()) == ([used], TOTAL.tolist())


@cases.add
def a_call_lies_between_the_work_of_all_its_arrays_streams(group):
    first, second = stand_in.new_stream(), stand_in.new_stream()
    mine, output = InterfaceArray(of(group.rank), first), InterfaceArray(of(0, 8), second)
    group.all_gather(mine, output)
    for stream in first, second:
        with held_up(stream):
            output.write(0)
            group.all_gather(mine, output)
            assert not stand_in.is_idle(first) and not stand_in.is_idle(second)
        assert output.read().tolist() == [*of(0), *of(1)]


class ByProtocol:
    def __init__(self, handle):
        self.__cuda_stream__ = lambda: (0, handle)


class AsInCuPy:
    def __init__(self, handle):
        self.ptr, self.device_id = handle, 0


@cases.add
def an_explicit_stream_waits_for_the_arrays_own_and_does_not_hold_that_up(group):
    array, stream = warm(group, stand_in.new_stream()), stand_in.new_stream()
    for spell in int, ByProtocol, AsInCuPy:
        array.write(0)
        with held_up(stream):
            with held_up(array.stream):
                array.write(of(group.rank))
                group.all_reduce(array, stream=spell(stream))
            assert array.read().tolist() == of(group.rank).tolist()
        stand_in.synchronize(stream)
        assert array.read().tolist() == TOTAL.tolist()


@cases.each("interface", "dlpack")
def an_array_lives_until_the_gpu_is_done_with_it(group, kind):
    warm(group)
    with held_up(stand_in.LEGACY):
        group.all_reduce(array := KINDS[kind](of(group.rank)))
        alive = weakref.ref(array)
        del array
        group.check()
        gc.collect()
        assert alive() is not None
    stand_in.synchronize(stand_in.LEGACY)
    group.check()
    assert alive() is None


@cases.add
def a_request_is_complete_when_the_gpu_has_run_the_call(group):
    array = warm(group, stream := stand_in.new_stream())
    with held_up(stream):
        request = group.all_reduce(array, async_op=True)
        assert not request.test()
    request.wait()
    array.stream = stand_in.LEGACY
    assert array.read().tolist() == TOTAL.tolist()


@cases.add
def plain_messages_are_enqueued_and_requests_are_matched_by_the_host(group):
    peer, stream = 1 - group.rank, stand_in.new_stream()
    mine, theirs = InterfaceArray(of(group.rank), stream), InterfaceArray(of(7), stream)
    assert group.send_recv(mine, peer, theirs, peer) == tenon.Received(peer, 4)
    theirs.write(0)
    with held_up(stream):
        group.send(mine, peer) if group.rank == 0 else group.recv(theirs, peer)
    assert theirs.read().tolist() == (of(0) * group.rank).tolist()

    longer = InterfaceArray(np.zeros(6, np.float32), stream)
    receive = group.recv(longer, tag=3, async_op=True)
    group.send(mine, peer, tag=3, async_op=True).wait()
    assert receive.wait() == tenon.Received(peer, 4)
    assert longer.read().tolist() == [*of(peer), 0, 0]


@cases.add
def threads_send_and_receive_while_another_is_in_a_collective(group):
    def exchange(method, array):
        stand_in.use_gpu(0)
        method(array, 1 - group.rank)
        return array.read().tolist()

    arrays = [InterfaceArray(of(group.rank), stand_in.new_stream()) for _ in range(2)]
    with ThreadPoolExecutor(3) as threads:
        barrier = threads.submit(group.barrier) if group.rank == 0 else None
        _, received = threads.map(exchange, [group.send, group.recv], arrays)
        assert received == of(1 - group.rank).tolist()
        barrier.result() if barrier else group.barrier()


@cases.add
def threads_may_race_to_make_a_groups_first_call_on_a_gpu(group):
    for _ in range(50):
        with group.duplicate() as fresh:
            threads_send_and_receive_while_another_is_in_a_collective(fresh)


@cases.each("interface", "dlpack")
def a_graph_is_replayed_against_an_eager_peer(group, kind):
    array = KINDS[kind](of(0), stream := stand_in.new_stream())
    group.all_reduce(array, stream=stream)

    def step():
        group.all_reduce(array, stream=stream)

    if group.rank == 0:
        with Graph(stream) as graph:
            step()
        step = graph.replay
    for round_ in range(20):
        array.write(of(group.rank) + round_)
        step()
        assert array.read().tolist() == (TOTAL + 2 * round_).tolist()
    group.check()


@cases.add
def a_cold_call_is_refused_in_a_capture_and_harms_nothing(group):
    array = InterfaceArray(of(group.rank), stream := stand_in.new_stream())
    with Graph(stream), pytest.raises(tenon.InvalidArgumentError, match="before the capture"):
        group.all_reduce(array)
    group.all_reduce(array)
    assert array.read().tolist() == TOTAL.tolist()


@cases.add
def the_multiprocessors_can_be_capped(group):
    array = InterfaceArray(of(group.rank, 1 << 16))
    assert stand_in.largest_grid(lambda: group.all_reduce(array)) > 1
    group.multiprocessors = 1
    assert stand_in.largest_grid(lambda: group.all_reduce(array)) == 1
    assert (array.read() == 2 * (of(0, 1 << 16) + of(1, 1 << 16))).all()
    with pytest.raises(tenon.InvalidArgumentError, match="`multiprocessors`: expected an integer"):
        group.multiprocessors = 0
    assert group.multiprocessors == 1


def read_only(view):
    view.flags.writeable = False
    return view


def gather_into(output, **keywords):
    return lambda group: group.all_gather(InterfaceArray(of(0)), output(), **keywords)


def overlapping(group):
    whole = InterfaceArray(of(0, 8))
    group.all_gather(InterfaceArray(of(0), data=(whole.address + 4, False)), whole)


BAD = {
    "`output` is on GPU 1, but `input` is on GPU 0": gather_into(
        lambda: DLPackArray(of(0, 8), gpu=1)
    ),
    "`output` is in the host's memory, but `input` is on a GPU": gather_into(lambda: of(0, 8)),
    "`input` is in the host's memory, but `output` is on a GPU": lambda group: group.all_gather(
        of(0), InterfaceArray(of(0, 8))
    ),
    "`stream` is for arrays on a GPU": lambda group: group.all_reduce(of(0), stream=1),
    "`stream`: expected a CUDA stream": gather_into(lambda: InterfaceArray(of(0, 8)), stream=7),
    "not contiguous": gather_into(lambda: InterfaceArray(of(0, 16), shape=(8,), strides=(8,))),
    "not contiguous in C": gather_into(lambda: DLPackArray(of(0, 16), lay=lambda view: view[::2])),
    "read-only": gather_into(lambda: DLPackArray(of(0, 8), lay=read_only)),
    "is read-only": gather_into(
        lambda: InterfaceArray(of(0), shape=(8,), data=(InterfaceArray(of(0, 8)).address, True))
    ),
    "which is on no GPU": gather_into(lambda: InterfaceArray(of(0, 8), data=(4096, False))),
    "has a mask": gather_into(lambda: InterfaceArray(of(0, 8), mask=object())),
    "unsupported type >f4": gather_into(lambda: InterfaceArray(of(0, 8), typestr=">f4")),
    "bad __cuda_array_interface__": gather_into(lambda: InterfaceArray(of(0, 8), shape=None)),
    "overlaps the output": overlapping,
}


@cases.each(*BAD)
def a_bad_argument_is_named_on_every_rank(group, problem):
    with pytest.raises(tenon.InvalidArgumentError, match=problem):
        BAD[problem](group) if group.rank == 0 else group.barrier()


@cases.add
def a_group_keeps_to_one_gpu(group):
    warm(group)
    group.barrier()
    with pytest.raises(tenon.InvalidArgumentError, match="GPU 1"):
        group.all_reduce(InterfaceArray(of(0), gpu=1)) if group.rank == 0 else group.barrier()


@cases.add
def a_window_refuses_a_gpus_memory(group):
    window = group.window(4, 1, np.float32)
    with pytest.raises(tenon.InvalidArgumentError, match="is on a GPU"):
        window.write(0, InterfaceArray(of(0)))


test_on_two_ranks = cases.test()


def replay_until_the_peer_dies():
    world = tenon.connect()
    array = warm(world, stream := stand_in.new_stream())
    with Graph(stream) as graph:
        world.all_reduce(array)
    graph.replay()
    stand_in.synchronize(stream)
    world.barrier()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    graph.replay()
    stand_in.synchronize(stream)
    for call in world.check, lambda: world.all_reduce(array):
        with pytest.raises(tenon.RankFailedError, match=r"rank 1 \(") as failure:
            call()
        assert failure.value.ranks == (1,)


def test_a_peer_that_dies_during_a_replay_is_named():
    with ranks.start(replay_until_the_peer_dies, 2) as (survivor, _):
        survivor.result()


UNCLOSED = []


def exit_with_a_call_in_flight():
    UNCLOSED.append(world := tenon.connect())
    # So large a call takes several rounds, each of which needs both ranks.
    array = InterfaceArray(np.ones(1 << 20, np.float32), stand_in.new_stream())
    world.all_reduce(array)
    if world.rank == 1:
        time.sleep(1)
    world.all_reduce(array)
    if world.rank == 1:
        sums = array.read()
        world.check()
        assert (sums == 4).all()


def test_a_rank_that_exits_first_lets_its_enqueued_calls_run():
    ranks.run(exit_with_a_call_in_flight, 2)


def test_nvrtc_is_found_in_the_wheels_that_pytorch_installs():
    program = """
import ctypes, sys, tenon
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
with tenon.connect() as world:
    tenon.ep.Exchange(world, hidden=8, experts=1, top_k=1, max_tokens=1, dtype="f32", device=0)
assert "torch" not in sys.modules
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc.so" in line})
"""
    only_the_driver = os.environ["LD_LIBRARY_PATH"].split(":")[0]
    variables = {**os.environ, "LD_LIBRARY_PATH": only_the_driver}
    found = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert "/site-packages/nvidia/" in found


def test_nothing_of_cuda_is_loaded_until_an_array_is_on_a_gpu():
    program = """
import array, tenon
tenon.connect().all_reduce(array.array("f", [1]))
assert not [line for line in open("/proc/self/maps") if "libcu" in line or "libnv" in line]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
