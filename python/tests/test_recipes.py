"""The recipes of docs/pytorch.md run as they stand, and leave the ranks with equal gradients."""

import re
from pathlib import Path

import pytest

from test_backend import needs_wheel, torchrun

PAGE = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
RECIPES = dict(re.findall(r"^### ([^\n]+).*?```python\n(.*?)```", PAGE, re.M | re.S))

# The ranks' data are random and differ, so only communication can make these agree.
EPILOGUE = """
state = [p if p.grad is None else p.grad for p in model.parameters()]
print(f"fingerprint {sum(tensor.double().sum().item() for tensor in state)!r};", flush=True)
"""


@needs_wheel
@pytest.mark.parametrize("name", ["Plain PyTorch", "Lightning", "Accelerate", "Trainer"])
def test_recipe(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(RECIPES[name] + EPILOGUE)
    output = torchrun(2, "--tee=1", "train.py")
    assert output.count("tenon on 2 ranks") == 2, output
    first, second = re.findall(r"fingerprint (\S+);", output)
    assert first == second and float(first) != 0
