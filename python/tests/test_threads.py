"""Which threads a call computes on. Each case is a process, since threads once started stay."""

import os
import re
import subprocess
import sys

import pytest

import ranks

PRELUDE = """
import os, signal, numpy as np

def multiply():
    from tenon import gemm
    signal.alarm(60)
    x = np.ones((256, 512), np.float32)
    assert (gemm.grouped(x, x[None], offsets=[0, 256]) == 512).all()

def started_by(call):
    before = set(os.listdir("/proc/self/task"))
    call()
    return set(os.listdir("/proc/self/task")) - before

def in_a_child(call):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        call()
        os._exit(0)

def operator():
    torch.ones(1 << 20).exp()
"""

PROGRAMS = {
    "follows PyTorch and shares its threads": """
# OMP_NUM_THREADS=1
import torch
torch.set_num_threads(1)
assert not started_by(multiply)
torch.set_num_threads(3)
assert len(started_by(multiply)) == 2
assert not started_by(operator) and not started_by(multiply)
in_a_child(multiply)
multiply()
""",
    "keeps PyTorch's team when asked for fewer, and leaves it when asked for more": """
# RAYON_NUM_THREADS=2
import torch
torch.set_num_threads(3)
operator()
assert not started_by(multiply) and not started_by(operator)
torch.set_num_threads(1)
assert started_by(multiply)
""",
    "is first imported in a child of a process that used OpenMP": """
# OMP_NUM_THREADS=2
import sys, torch
torch.set_num_threads(2)
operator()
assert "tenon" not in sys.modules
in_a_child(multiply)
""",
    "has a pool without PyTorch, and so has a child": """
# RAYON_NUM_THREADS=2
assert started_by(multiply)
in_a_child(multiply)
multiply()
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_tenon(name):
    """A program's first line is the variable that it is started with."""
    variable, count = re.match(r"\s*# (\w+)=(\d+)", PROGRAMS[name]).groups()
    inherited = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    program = [sys.executable, "-c", PRELUDE + PROGRAMS[name]]
    subprocess.run(program, env={**inherited, variable: count}, check=True)


def threads_started_on_two_shared_cpus():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.pop("RAYON_NUM_THREADS", None)
    import tenon
    import torch

    x, started = torch.ones(256, 512), []
    torch.set_num_threads(2)
    chosen = os.environ.pop("OMP_NUM_THREADS")
    with tenon.connect():
        for _ in range(2):
            before = set(os.listdir("/proc/self/task"))
            tenon.gemm.grouped(x, x[None], offsets=[0, 256])
            started.append(len(set(os.listdir("/proc/self/task")) - before))
            os.environ["OMP_NUM_THREADS"] = chosen
    return started


def test_ranks_share_their_hosts_cpus_unless_told_otherwise():
    assert ranks.run(threads_started_on_two_shared_cpus, 2) == [[0, 1], [0, 1]]
