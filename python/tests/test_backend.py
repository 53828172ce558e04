"""The `torch.distributed` back end, under torchrun. The ranks' programs are in `backend/`."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from _tenon_torch import REAL_BACKEND, torch_version

PROGRAMS = Path(__file__).parent / "backend"
# The last of them replaces the default group.
MODULES = ["operations", "sparse", "threads", "tools", "training", "refusals", "failures", "groups"]
HAS_BACKEND = torch_version() >= REAL_BACKEND
CHECKS = [
    f"{module}.{name}"
    for module in MODULES
    for name in re.findall(r"^def check_(\w+)", (PROGRAMS / f"{module}.py").read_text(), re.M)
    # Earlier versions have no way to give a group to the flight recorder.
    if HAS_BACKEND or name != "the_flight_recorder"
]

# torchrun kills every rank once one fails. Behind a shell that succeeds, each ends in its own way.
SHELL = ["--no-python", "sh", "-c", '"$@" 2>"$OUT/$RANK.log"; echo $? >"$OUT/$RANK.status"', "sh"]

needs_backend = pytest.mark.skipif(not HAS_BACKEND, reason="needs PyTorch 2.14")
needs_wheel = pytest.mark.skipif(
    not metadata.entry_points(group="torch.backends", name="tenon"),
    reason="the entry point exists only where the wheel is installed",
)


def torchrun(ranks, *arguments, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
    with subprocess.Popen(
        [*command, *arguments], env=variables, stdout=subprocess.PIPE, text=True
    ) as agent:
        try:
            output, _ = agent.communicate(timeout=240)
        finally:
            # Unlike a kill, this lets the agent end its ranks.
            agent.terminate()
    assert agent.returncode == 0
    return output


def launch(folder, ranks, program, *arguments, **variables):
    """Returns each rank's exit status and standard error."""
    command = [*SHELL, sys.executable, PROGRAMS / program, *arguments]
    torchrun(ranks, *command, OUT=str(folder), **variables)
    return [
        (int((folder / f"{rank}.status").read_text()), (folder / f"{rank}.log").read_text())
        for rank in range(ranks)
    ]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")
    return folder, launch(folder, 3, "checks.py", *CHECKS, TENON_LOG="info")


@pytest.mark.short
@pytest.mark.parametrize("name", CHECKS)
def test_on_three_ranks(checked, name):
    folder, ends = checked
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    outcomes = [
        r.get(name, f"did not end:\n{log}") for r, (_, log) in zip(reports, ends, strict=True)
    ]
    assert outcomes == ["passed"] * 3, "\n".join(outcomes)


@pytest.mark.short
def test_ranks_exit_cleanly_after_all_checks(checked):
    assert [status for status, _ in checked[1]] == [0] * 3, checked[1]


@pytest.mark.parametrize(
    ("variable", "reason"),
    [("", "it routes to the store"), ("lo", "the `interface` setting names it")],
)
def test_ranks_listen_on_gloos_interface_or_else_the_one_that_routes_to_the_store(
    tmp_path, variable, reason
):
    for _, log in launch(tmp_path, 2, "checks.py", TENON_LOG="info", GLOO_SOCKET_IFNAME=variable):
        assert re.search("using (.*)", log)[1].endswith(reason), log


@needs_backend
@pytest.mark.parametrize("flag", ["SHRINK_DEFAULT", "SHRINK_ABORT"])
def test_survivors_of_a_kill_shrink_the_group_and_go_on(tmp_path, flag):
    ends = launch(tmp_path, 3, "endings.py", "shrink", flag)
    assert [status for status, _ in ends] == [0, 128 + signal.SIGKILL, 0], ends
    assert not any("Traceback" in log for _, log in ends), ends


@needs_backend
def test_pytorchs_debug_wrapper_works_around_it():
    torchrun(2, PROGRAMS / "endings.py", "debug", TORCH_DISTRIBUTED_DEBUG="DETAIL")


@pytest.mark.short
def test_survivors_of_a_kill_name_the_rank_and_exit_by_their_exception(tmp_path):
    first, killed, last = launch(tmp_path, 3, "endings.py", "kill")
    assert killed[0] == 128 + signal.SIGKILL
    for status, log in first, last:
        assert status == 1, log
        assert re.search(r"^backward: .*RankFailedError.*rank 1 \(", log, re.M), log
        assert re.search(r"RankFailedError: .*rank 1 \(", log.splitlines()[-1]), log


def test_exit_reports_calls_that_no_peer_matches_and_does_not_wait_for_them(tmp_path):
    for status, log in launch(tmp_path, 2, "endings.py", "leave"):
        assert status == 0 and re.fullmatch(r"(tenon: .*must make the same calls.*\n)+", log), log


def test_ranks_meet_again_after_a_restart():
    output = torchrun(2, "--max-restarts=1", PROGRAMS / "endings.py", "restart")
    assert output.count("attempt 1 sums to 2") == 2


def test_the_example_learns():
    output = torchrun(2, Path(__file__).parents[1] / "examples" / "ddp.py", TENON_TRANSPORT="tcp")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 10


@pytest.mark.short
@needs_wheel
def test_the_entry_point_registers_the_back_end_and_loads_nothing_until_it_is_used():
    program = """
import atexit, sys, torch, torch.distributed as dist
atexit.register(lambda: (dist.all_reduce(torch.ones(1)), print("last")))
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo" and "tenon" not in sys.modules
assert not hasattr(dist.Work.is_success, "__wrapped__")
assert not hasattr(dist.monitored_barrier, "__wrapped__")
dist.destroy_process_group()
dist.init_process_group("tenon", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
assert dist.get_backend() == "tenon"
"""
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, timeout=120)
    assert output.endswith(b"last\n"), "the script's exit handler could not use the group"
