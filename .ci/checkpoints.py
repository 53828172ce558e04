"""Fetches checkpoints for the example average_weights, and checks its result in one process.

Usage: checkpoints.py fetch MODEL, or checkpoints.py verify MEAN CHECKPOINT...
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def verify(mean_path: str, paths: list[str]) -> None:
    """Exits with an error unless the first file holds the mean of the others, bit for bit."""
    mean, checkpoints = load_file(mean_path), [load_file(path) for path in paths]
    if mean.keys() != checkpoints[0].keys():
        sys.exit("the mean has other tensors than the first checkpoint")
    for name, due in checkpoints[0].items():
        if due.dtype.kind == "f":
            due = np.mean([checkpoint[name] for checkpoint in checkpoints], axis=0)
        if mean[name].dtype != due.dtype or not np.array_equal(mean[name], due):
            sys.exit(f"{name} is not the mean")
    print(f"all {len(mean)} tensors equal the mean that one process computes")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fetch", model]:
            print(hf_hub_download(model, "model.safetensors"))
        case ["verify", mean_path, *paths] if paths:
            verify(mean_path, paths)
        case _:
            sys.exit(__doc__)
