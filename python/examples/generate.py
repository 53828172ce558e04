"""Writes text with Granite, a mixture of experts, in one process or with its experts over ranks.

python generate.py --quantise int4 "What is an allreduce?"
torchrun --standalone --nproc-per-node 2 generate.py "What is an allreduce?"
"""

import argparse
import os
from typing import Any

import tenon.transformers
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.distributed.configuration_utils import DistributedConfig


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a prompt with a mixture of experts.")
    parser.add_argument("prompt", nargs="?", default="What is a mixture of experts?")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--quantise", choices=["fp8", "int8", "int4", "mxfp4"])
    parser.add_argument("--tokens", type=int, default=64, help="the most that it may write")
    args = parser.parse_args()

    sharding = None
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        dist.init_process_group("tenon")
        sharding = DistributedConfig(tp_size=ranks, ep_size=ranks, ep_implementation="tenon")
        # torchrun gives each rank one thread. Give it its share of the host instead.
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))))

    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype=torch.bfloat16,
        experts_implementation="tenon",
        distributed_config=sharding,
    )
    if args.quantise:
        tenon.transformers.quantise(model, args.quantise)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    chat = [{"role": "user", "content": args.prompt}]
    inputs: Any = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    # Every rank computes the same tokens, and the first prints them.
    is_first = ranks == 1 or dist.get_rank() == 0
    printer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(
        **inputs,
        max_new_tokens=args.tokens,
        do_sample=False,
        streamer=printer if is_first else None,
    )
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
