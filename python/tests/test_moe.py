"""A mixture of experts trains: real PyTorch, under real torchrun."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from moe_ranks import CHECKS, MODES

HERE = Path(__file__).parent


def torchrun(ranks, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    done = subprocess.run([*launcher, *options, *program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    torchrun(3, HERE / "moe_ranks.py", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("check", CHECKS)
def test_on_three_ranks(outcomes, check, mode):
    failures = [rank[f"{check}, {mode}"] for rank in outcomes]
    assert not any(failures), "\n".join(filter(None, failures))


def test_the_example_learns():
    output = torchrun(2, HERE.parent / "examples" / "moe.py")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2, output
