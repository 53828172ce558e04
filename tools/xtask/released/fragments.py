"""Runs the Python fragments of the released docs on two ranks, with the variables they assume.

`cargo xtask python` passes a JSON file that maps each fragment's place in the release to its text.
Like the fragments, this code may use only what the release documented.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import numpy as np
import tenon
import tenon.torch.ep
import torch

FRAGMENTS: dict[str, str] = json.loads(Path(sys.argv[1]).read_text())


def released(place: str) -> str:
    """The fragment at `place`, which from then on counts as run."""
    return FRAGMENTS.pop(place)


def run(code: str, **variables: object) -> dict[str, Any]:
    """Runs `code`, and returns its variables afterwards."""
    variables.update(tenon=tenon, torch=torch)
    exec(code, variables)
    return variables


def grouped_gemm() -> None:
    # The fragment's lines are alternatives, and the last takes `x` and `y` in three dimensions.
    contiguous, padded, masked = released("docs/gemm.md:68").splitlines()
    x, y = np.ones((4, 8), np.float32), np.zeros((2, 2, 3), np.float32)
    inputs = {"weights": np.ones((2, 3, 8), np.float32), "offsets": [0, 2, 4], "counts": [2, 1]}
    assert run(contiguous, x=x, **inputs)["y"][:, 0].tolist() == [8, 8, 8, 8]
    assert run(padded, x=x, **inputs)["y"][:, 0].tolist() == [8, 8, 8, 0]
    run(masked, x=x.reshape(2, 2, 8), y=y, **inputs)
    assert y[:, :, 0].tolist() == [[8, 8], [8, 0]]


def dispatch_and_combine(world: tenon.Group) -> None:
    tokens = torch.ones(4, 2048, dtype=torch.bfloat16)
    ids, weights = torch.arange(0, 48, 2).reshape(4, 6), torch.full((4, 6), 0.5)
    inputs = {"tokens": tokens, "ids": ids, "weights": weights}
    # This rank's 32 experts each multiply a token by the identity.
    experts = torch.eye(2048, dtype=torch.bfloat16).repeat(32, 1, 1)
    after = run(released("docs/moe.md:98"), world=world, experts=experts, **inputs)
    assert (after["output"] == 3).all()

    tokens.requires_grad_()
    inputs.update(exchange=after["exchange"], run_experts=lambda rows: rows.values * 2)
    run(released("docs/moe.md:122"), **inputs)["output"].sum().backward()
    assert (tokens.grad == 6).all()


def options() -> None:
    # The options name an RDMA card, so they are made but no group is.
    dist = Mock()
    run(released("docs/pytorch.md:19"), dist=dist)
    dist.init_process_group.assert_called_once()


def shrink(world: tenon.Group) -> None:
    # Rank 1 leaves, so that rank 0 takes the fragment's `except` branch.
    if world.rank == 0:
        after = run(released("docs/python.md:50"), world=world, gradients=np.ones(4, np.float32))
        assert after["world"].size == 1
        assert not FRAGMENTS, f"these never ran: {list(FRAGMENTS)}"


if __name__ == "__main__":
    grouped_gemm()
    options()
    group = tenon.connect()
    dispatch_and_combine(group)
    shrink(group)
