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

PROGRAMS = Path(__file__).parent / "backend"
CHECKS = [
    f"{module}.{name}"
    for module in ["operations", "training", "failures", "groups"]
    for name in re.findall(r"^def check_(\w+)", (PROGRAMS / f"{module}.py").read_text(), re.M)
]

# torchrun kills every rank once one fails. Behind a shell that succeeds, each ends in its own way.
SHELL = ["--no-python", "sh", "-c", '"$@" 2>"$OUT/$RANK.log"; echo $? >"$OUT/$RANK.status"', "sh"]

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


@pytest.mark.parametrize("name", CHECKS)
def test_on_three_ranks(checked, name):
    folder, ends = checked
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]
    outcomes = [
        r.get(name, f"did not end:\n{log}") for r, (_, log) in zip(reports, ends, strict=True)
    ]
    assert outcomes == ["passed"] * 3, "\n".join(outcomes)


def test_ranks_exit_cleanly_after_all_checks(checked):
    assert [status for status, _ in checked[1]] == [0] * 3, checked[1]


def test_ranks_listen_on_the_interface_that_routes_to_the_store(checked):
    for _, log in checked[1]:
        assert re.search("using (.*)", log)[1].endswith("it routes to the store"), log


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


@needs_wheel
def test_the_entry_point_registers_the_back_end_and_loads_nothing_until_it_is_used():
    program = """
import atexit, sys, torch, torch.distributed as dist
atexit.register(lambda: (dist.all_reduce(torch.ones(1)), print("last")))
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
assert dist.group.WORLD.name() == "gloo" and "tenon" not in sys.modules
dist.destroy_process_group()
dist.init_process_group("tenon", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
assert dist.group.WORLD.name() == "tenon"
"""
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, timeout=120)
    assert output.endswith(b"last\n"), "the script's exit handler could not use the group"
