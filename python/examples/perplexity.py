"""Measures what quantised experts cost a model: its perplexity on some texts, in each format.

python perplexity.py LICENSE-APACHE --formats eager tenon int4
"""

import argparse
import math
from pathlib import Path

import tenon.transformers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 512
# The arguments of `quantise`. The first two formats are bfloat16, on those experts.
FORMATS: dict[str, tuple[str, int | None, bool | None] | None] = {
    "eager": None,
    "tenon": None,
    "fp8": ("fp8", None, None),
    "int8": ("int8", None, None),
    "int4": ("int4", None, None),
    "int4-symmetric": ("int4", None, False),
    "int4-128": ("int4", 128, None),
    "mxfp4": ("mxfp4", None, None),
}


@torch.no_grad()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    """Each token but the first is predicted once, from those before it in its window."""
    loss = 0.0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        logits = model(window[None, :-1], use_cache=False).logits[0].float()
        loss += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description="Prints a model's perplexity in each format.")
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tokens", type=int, default=1024, help="how many to predict of each text")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    # Runs of white space would be many tokens that are easy to predict.
    texts = [" ".join(path.read_text().split()) for path in args.texts]
    tokens = [torch.tensor(tokenizer.encode(text)[: args.tokens + 1]) for text in texts]
    print("tokens", *(len(text) - 1 for text in tokens))
    for name in args.formats:
        experts = "eager" if name == "eager" else "tenon"
        model = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.bfloat16, experts_implementation=experts
        )
        if (arguments := FORMATS[name]) is not None:
            format, size, zero_points = arguments
            tenon.transformers.quantise(model, format, group_size=size, zero_points=zero_points)
        print(name, *(f"{perplexity(model, text):.3f}" for text in tokens), flush=True)


if __name__ == "__main__":
    main()
