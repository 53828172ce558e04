"""Times Granite in bf16 under transformers, in one process or with its experts spread over ranks.

Usage: python granite.py experts|step EXPERTS_IMPLEMENTATION [--format FORMAT]
           [--ranks BACK_END EP_IMPLEMENTATION STORE_FOLDER] TOKENS...

A step of 1 token decodes after a short prompt, and a longer one is a prompt. Every contender is
fed the same text, whatever it predicts, so that all of them do the same work.
"""

import argparse
import importlib
import statistics
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig

import method
from grouped_gemm import give_up

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SENTENCE = (
    "A ring passes each block once round all the ranks, adding as it goes, and once more to "
    "share it. "
)
# Of all ranks together.
THREADS = 2
# Enough to hold the sentence twice, after which the model predicts that it repeats.
SHORT_PROMPT = 48
DECODE_WARM_UP, DECODE_STEPS = 3, 15
PROMPT_STEPS = 3
# No more prompts are timed once they have taken this many seconds together.
PROMPT_PATIENCE = 4.0


class Steps:
    """Runs a model on parts of one text, and times either its expert blocks or all of it."""

    def __init__(self, model: torch.nn.Module, text: torch.Tensor, only_experts: bool) -> None:
        self.model, self.text, self.only_experts = model, text, only_experts
        self.predictions: list[bool] = []
        self.elapsed = self.in_experts = 0.0
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(self.enter, prepend=True)
                module.register_forward_hook(self.leave)

    def enter(self, *_: object) -> None:
        self.in_experts -= time.perf_counter()

    def leave(self, *_: object) -> None:
        self.in_experts += time.perf_counter()

    @torch.no_grad()
    def run(self, start: int, end: int, cache: object = None) -> tuple[float, object]:
        """Returns the slowest rank's seconds for these tokens, and the attention's cache."""
        self.in_experts, began = 0.0, time.perf_counter()
        output = self.model(self.text[:, start:end], cache=cache, logits_to_keep=1)
        seconds = torch.tensor([time.perf_counter() - began, self.in_experts])
        if dist.is_initialized():
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
        whole, experts = seconds.tolist()
        self.elapsed += whole
        self.predictions.append(bool(output.logits[0, -1].argmax() == self.text[0, end]))
        return experts if self.only_experts else whole, output.cache

    def decode(self, cache: object) -> list[float]:
        positions = range(SHORT_PROMPT, SHORT_PROMPT + DECODE_WARM_UP + DECODE_STEPS)
        return [self.run(at, at + 1, cache)[0] for at in positions][DECODE_WARM_UP:]

    def prompt(self, tokens: int) -> list[float]:
        times: list[float] = []
        deadline = self.elapsed + PROMPT_PATIENCE
        while len(times) < PROMPT_STEPS and self.elapsed < deadline:
            times.append(self.run(0, tokens)[0])
        return times


def fetch() -> str:
    """Returns the model's folder, and downloads it if need be."""
    patterns = ["*.json", "*.safetensors", "merges.txt"]
    return huggingface_hub.snapshot_download(MODEL, allow_patterns=patterns)


def load(args: argparse.Namespace) -> torch.nn.Module:
    tenon = importlib.import_module("tenon.transformers") if args.experts == "tenon" else None
    options: dict[str, Any] = {"dtype": torch.bfloat16, "experts_implementation": args.experts}
    ranks = 1
    if args.ranks:
        backend, mode, store = args.ranks
        method.join(backend, Path(store))
        ranks = dist.get_world_size()
        options["distributed_config"] = DistributedConfig(
            tp_size=ranks, ep_size=ranks, ep_implementation=mode
        )
    torch.set_num_threads(max(THREADS // ranks, 1))
    model = AutoModelForCausalLM.from_pretrained(MODEL, local_files_only=True, **options)
    if args.format:
        if tenon is None:
            raise SystemExit("--format needs the experts implementation tenon")
        tenon.quantise(model, args.format)
    # The checkpoint may only be mapped so far. Touch each page, so that no step pays for that.
    for parameter in model.parameters():
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        local.detach().flatten()[::1024].clone()
    return model


def main() -> None:
    """Prints "tokens microseconds" for each number of tokens."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["experts", "step"])
    parser.add_argument("experts")
    parser.add_argument("--format")
    parser.add_argument("--ranks", nargs=3)
    parser.add_argument("tokens", type=int, nargs="+")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    text = tokenizer(SENTENCE * (10 + max(args.tokens) // 10), return_tensors="pt").input_ids
    steps = Steps(load(args), text, args.part == "experts")
    _, cache = steps.run(0, SHORT_PROMPT)
    times = [steps.decode(cache) if count == 1 else steps.prompt(count) for count in args.tokens]
    if statistics.mean(steps.predictions) < 0.75:
        give_up("it does not predict a text that repeats")
    if not dist.is_initialized() or dist.get_rank() == 0:
        for count, seconds in zip(args.tokens, times, strict=True):
            print(count, f"{statistics.median(seconds) * 1e6:.3f}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
