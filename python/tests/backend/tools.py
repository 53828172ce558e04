"""PyTorch's tools see the calls, or else an error names the version in which they would."""

import gc
import os
import pickle
from unittest import mock

import pytest
import tenon
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from _tenon_torch import torch_version
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from common import HAS_BACKEND, RANK, SIZE, fresh_group


def too_old():
    return pytest.raises(tenon.UnavailableError, match=r"needs PyTorch 2\.14")


def check_the_profiler_has_an_event_for_each_call():
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(3), 0, async_op=True).wait()
        dist.all_gather_into_tensor(torch.ones(4 * SIZE), torch.ones(4))
        sent = dist.isend(torch.ones(5), (RANK + 1) % SIZE)
        dist.recv(torch.ones(5))
        sent.wait()
        dist.barrier()
    events = [event for event in profile.events() if event.name.startswith("tenon:")]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("tenon:all_reduce", [[2]]),
        ("tenon:broadcast", [[3]]),
        ("tenon:all_gather", [[4]]),
        ("tenon:send", [[5]]),
        ("tenon:recvAnySource", [[5]]),
        ("tenon:barrier", []),
    ]
    assert all(event.is_async for event in events)


def check_a_call_in_flight_when_the_profiler_stops_has_its_event_ended_then():
    if RANK != 0:
        dist.recv(torch.ones(1), 0)
    with torch.profiler.profile() as profile:
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
    assert [event.name for event in profile.events()].count("tenon:all_reduce") == 1
    # An event that ended only now would write to the profiler's memory, which these may have got.
    del profile
    gc.collect()
    canaries = [bytearray(1 << power) for power in range(10, 20) for _ in range(20)]
    if RANK == 0:
        for peer in 1, 2:
            dist.send(torch.ones(1), peer)
    work.wait()
    assert total == SIZE and all(canary.count(0) == len(canary) for canary in canaries)


def doubled_sum(tensor):
    dist.all_reduce(total := tensor + 1)
    return total * 2


def check_make_fx():
    for mode in "real", "fake":
        if not HAS_BACKEND:
            with too_old():
                make_fx(doubled_sum, tracing_mode=mode)(torch.ones(2))
            continue
        graph = make_fx(doubled_sum, tracing_mode=mode)(torch.ones(2))
        assert "allreduce" in graph.code
        assert graph(torch.full([2], 2.0)).tolist() == [6 * SIZE] * 2


def check_functional_collectives_can_be_traced_and_compiled():
    graph = make_fx(lambda t: functional.all_reduce(t, "sum", dist.group.WORLD) * 2)(torch.ones(2))
    assert graph(torch.full([2], 3.0)).tolist() == [6 * SIZE] * 2
    compiled = torch.compile(doubled_sum, backend="aot_eager", fullgraph=True)
    assert compiled(torch.full([2], 2.0)).tolist() == [6 * SIZE] * 2


def check_comm_debug_mode():
    with CommDebugMode() as mode:
        functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).wait()
        if HAS_BACKEND:
            doubled_sum(torch.ones(2))
        else:
            with too_old():
                doubled_sum(torch.ones(2))
    assert mode.get_total_counts() == (2 if HAS_BACKEND else 1)


def check_other_dispatch_modes_do_no_harm():
    with FlopCounterMode(display=False):
        assert doubled_sum(torch.ones(1)) == 4 * SIZE


def check_the_flight_recorder():
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="2000"), fresh_group() as group:
        dist.all_reduce(torch.ones(1237), group=group)
        which = {"backend": "tenon"} if torch_version() >= (2, 15) else {}
        trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**which))
    (entry,) = [entry for entry in trace["entries"] if entry["input_sizes"] == [[1237]]]
    assert entry["profiling_name"] in ("tenon:all_reduce", "c10d:allreduce") and entry["retired"]
    assert entry["process_group"][0] == group.group_name
    assert entry["state"] == ("completed" if torch_version() >= (2, 16) else "scheduled")
