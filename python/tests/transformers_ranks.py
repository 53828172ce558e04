"""The ranks of test_transformers_ranks.py. Arguments: a folder, a back end, and Granite's name.

Each rank writes the outcome of every check into the folder, where the small models are.
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import tenon
import torch
import torch.distributed as dist
from tenon.transformers import quantise
from torch.distributed.tensor import DTensor
from transformers import AutoModel, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from models import FAMILIES, assert_same_gradients, backward, batch, distance, output, small


def sharded(name, same_batch, kind=AutoModel, **options):
    """The model with its experts over all ranks, of which each `same_batch` hold one batch."""
    ranks = dist.get_world_size()
    sharding = DistributedConfig(
        tp_size=same_batch, fsdp_size=ranks // same_batch, ep_size=ranks, ep_implementation="tenon"
    )
    return kind.from_pretrained(
        name, experts_implementation="tenon", distributed_config=sharding, **options
    )


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def matches_eager(family, shares, folder):
    """With different batches, pairs of ranks share one if there are four ranks."""
    ranks = dist.get_world_size()
    same_batch = ranks if shares else ranks // 2
    model, eager = sharded(folder / family, same_batch), small(family, "eager")
    batches = [batch(5 + 6 * index, index) for index in range(ranks // same_batch)]
    own = batches[dist.get_rank() // same_batch]
    with torch.no_grad():
        assert distance(output(model, own), output(eager, own)) < 1e-5
    backward(output(model, own))
    for tokens in batches:
        # FSDP averages the gradients of the batches.
        backward(output(eager, tokens) / len(batches))
    assert_same_gradients(model, eager, whole)


def ranks_have_any_number_of_tokens(folder):
    model, eager = sharded(folder / "mixtral", 1), small("mixtral", "eager")
    experts, expected = (each.layers[0].mlp.experts for each in (model, eager))
    model.unshard(), model.layers[0].unshard()
    for most in 1, 1500, 0, 200:
        count = most if dist.get_rank() == 1 else 0
        tokens = torch.randn(count, 64, requires_grad=True)
        weights, ids = torch.rand(count, 9).topk(2)
        with torch.no_grad():
            assert distance(experts(tokens, ids, weights), expected(tokens, ids, weights)) < 1e-5
        (found,) = torch.autograd.grad(experts(tokens, ids, weights).sum(), tokens)
        if count:
            (gradient,) = torch.autograd.grad(expected(tokens, ids, weights).sum(), tokens)
            assert distance(found, gradient) < 1e-5
    with pytest.raises(tenon.InvalidArgumentError, match="FSDP"):
        quantise(model, "int8")


@torch.no_grad()
def a_sharded_model_is_quantised_and_saved(folder):
    model, single = sharded(folder / "gpt_oss", dist.get_world_size()), small("gpt_oss")
    quantise(model, "int4"), quantise(single, "int4")
    expected = output(single, batch(7))
    assert distance(output(model, batch(7)), expected) < 1e-5
    model.save_pretrained(folder / "saved")
    saved = AutoModel.from_pretrained(folder / "saved", experts_implementation="eager")
    assert distance(output(saved, batch(7)), expected) < 1e-4


CHECKS = {
    **{
        f"{family}, {'one batch' if shares else 'different batches'}": partial(
            matches_eager, family, shares
        )
        for family in FAMILIES
        for shares in (True, False)
    },
    "any number of tokens": ranks_have_any_number_of_tokens,
    "quantised": a_sharded_model_is_quantised_and_saved,
}


def main(folder, backend, granite=None):
    dist.init_process_group(backend)
    failures = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        try:
            check(folder)
        except BaseException:
            failures[name] = traceback.format_exc()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    if granite:
        model = sharded(granite, dist.get_world_size(), AutoModelForCausalLM, dtype=torch.bfloat16)
        with torch.no_grad():
            logits = model(torch.load(folder / "prompt.pt")).logits
        torch.save(logits, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
