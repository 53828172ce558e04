"""`ep_implementation="tenon"` under real torchrun, and Granite on 1, 2 and 4 ranks."""

import json
import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from tenon.transformers import quantise
from transformers import AutoModelForCausalLM, AutoTokenizer

from models import FAMILIES, distance, small
from test_moe import torchrun
from transformers_ranks import CHECKS

HERE = Path(__file__).parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "A ring passes each block once round all the ranks, adding as it goes, and once more to"


@pytest.fixture(scope="module")
def download_error():
    try:
        snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except OSError as error:
        return error
    return None


@pytest.fixture(scope="module")
def granite(download_error):
    """The prompt, its logits from eager experts in float32, and how far bfloat16 is from those."""
    if download_error:
        pytest.skip(f"cannot download {GRANITE}: {type(download_error).__name__}")
    prompt = AutoTokenizer.from_pretrained(GRANITE)(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        exact = load("eager", torch.float32)(prompt).logits
        return prompt, exact, distance(load("eager")(prompt).logits, exact)


def load(experts, dtype=torch.bfloat16):
    return AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=dtype, experts_implementation=experts
    )


@pytest.fixture(scope="module", params=[(2, "gloo"), (4, "tenon")], ids=str)
def launch(request, tmp_path_factory, download_error):
    """The ranks' folder, and their number."""
    (ranks, backend), folder = request.param, tmp_path_factory.mktemp("ranks")
    for family in FAMILIES:
        small(family).save_pretrained(folder / family)
    arguments = [folder, backend]
    if not download_error:
        torch.save(request.getfixturevalue("granite")[0], folder / "prompt.pt")
        arguments.append(GRANITE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torchrun(ranks, HERE / "transformers_ranks.py", *arguments)
    return folder, ranks


@pytest.mark.parametrize("check", CHECKS)
def test_small_models_match_eager(launch, check):
    folder, ranks = launch
    failures = [json.loads((folder / f"{rank}.json").read_text())[check] for rank in range(ranks)]
    assert not any(failures), "\n".join(filter(None, failures))


def test_granite_on_ranks_gives_eagers_logits_to_rounding(launch, granite):
    (folder, ranks), (_, exact, rounding) = launch, granite
    first, *others = (torch.load(folder / f"{rank}.pt") for rank in range(ranks))
    assert distance(first, exact) < 2 * rounding
    assert all(torch.equal(first, other) for other in others)


def resident_bytes():
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@torch.no_grad()
def test_granite_gives_eagers_logits_to_rounding_and_shrinks_when_quantised(granite):
    prompt, exact, rounding = granite
    model = load("tenon")
    assert distance(model(prompt).logits, exact) < 2 * rounding

    # Weights that are mapped from a file become resident only when they are read.
    experts = sum(
        p.sum().isfinite() * p.nbytes for n, p in model.named_parameters() if "experts" in n
    )
    before = resident_bytes()
    quantise(model, "int4")
    assert before - resident_bytes() > 0.6 * experts
    assert distance(model(prompt).logits, exact) < 0.3


def test_the_example_answers(granite):
    arguments = ["--quantise=int8", "--tokens=12", "What is the capital of France?"]
    assert torchrun(2, HERE.parent / "examples" / "generate.py", *arguments).count("Paris") == 1


def test_the_manuals_first_program_prints_what_it_says(granite, capsys):
    page = (HERE.parents[1] / "docs" / "transformers.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    assert f"It prints `{capsys.readouterr().out.strip()}`" in page
