"""`experts_implementation="tenon"` in one process, against transformers' `eager` experts."""

import copy
import gc
import importlib
import weakref

import pytest
import tenon
import torch
from tenon.transformers import _gating, quantise
from transformers import AutoConfig, AutoModel

from models import FAMILIES, SIZES, assert_same_gradients, backward, batch, distance, output, small

TOKENS = batch(11)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_eager_forward_and_backward(family):
    model, eager = small(family), small(family, "eager")
    expected = output(eager, TOKENS)
    with torch.inference_mode():
        assert distance(output(model, TOKENS), expected) < 1e-5
    found = output(model, TOKENS)
    assert distance(found, expected) < 1e-5
    backward(found), backward(expected)
    assert_same_gradients(model, eager)


# The family, its class of experts, its settings, and whether the fused layer has its gate.
VARIANTS = {
    "gelu": ("mixtral", "MixtralExperts", {"hidden_act": "gelu"}, True),
    "gelu with tanh": ("mixtral", "MixtralExperts", {"hidden_act": "gelu_pytorch_tanh"}, True),
    "another activation": ("mixtral", "MixtralExperts", {"hidden_act": "mish"}, False),
    "a trained activation": ("mixtral", "MixtralExperts", {"hidden_act": "prelu"}, False),
    "transposed": ("aria_text", "AriaExperts", {}, True),
    "interleaved, with biases": ("gpt_oss", "GptOssExperts", {"swiglu_limit": 1.0}, True),
    "clamped halves": ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {}, True),
    "no gate": ("nemotron_h", "NemotronHExperts", {}, True),
    "silu with a far limit": ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 1e4}, False),
    "a norm after each expert": ("ergo", "ErgoExperts", {}, False),
}


def experts_module(variant):
    family, name, settings, _ = VARIANTS[variant]
    config = AutoConfig.for_model(family)
    counts = dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 5
    )
    for key, value in (SIZES | counts | settings).items():
        if key.endswith(("_size", "_experts")) or key in settings:
            setattr(config, key, value)
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    module = getattr(code, name)(config)
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


def picks(module, tokens=7, none=True):
    """Tokens, ids and weights. With `none`, some ids are the one that means no expert."""
    ids = torch.rand(tokens, module.num_experts + none).topk(3).indices
    return torch.randn(tokens, 64, requires_grad=True), ids, torch.rand(tokens, 3).requires_grad_()


def run(module, implementation, *inputs):
    module.config._experts_implementation = implementation
    return module(*inputs)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_matches_eager_forward_and_backward(variant):
    module = experts_module(variant)
    tokens, ids, weights = picks(module)
    # Some families' eager experts lack the id that means none, so they get a weight of zero.
    is_real = ids < module.num_experts
    expected = run(module, "eager", tokens, ids * is_real, weights * is_real)
    with torch.no_grad():
        assert distance(run(module, "tenon", tokens, ids, weights), expected) < 1e-5
        assert module(tokens[:0], ids[:0], weights[:0]).shape == (0, 64)
    assert (_gating._known.get(module, [None, None])[1] is not None) == VARIANTS[variant][3]
    operands = [tokens, weights, *module.parameters()]
    outputs = module(tokens, ids, weights), expected
    for pair in zip(*(torch.autograd.grad(y.cos().sum(), operands) for y in outputs), strict=True):
        assert distance(*pair) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [("interleaved, with biases", "limit", 0.5), ("gelu", "act_fn", torch.nn.Tanh())],
)
def test_a_change_to_the_gate_is_followed(variant, name, value):
    module = experts_module(variant)
    inputs = picks(module, none=False)
    before = run(module, "tenon", *inputs)
    setattr(module, name, value)
    after = module(*inputs)
    assert distance(after, run(module, "eager", *inputs)) < 1e-5 < distance(after, before)


def test_weights_are_never_stale():
    def halve(model):
        model.load_state_dict({key: value / 2 for key, value in model.state_dict().items()})

    def replace(model):
        model.load_state_dict(
            {key: -value for key, value in model.state_dict().items()}, assign=True
        )

    def step(model):
        backward(output(model, TOKENS))
        torch.optim.SGD(model.parameters(), lr=1e-3).step()

    models = small("gpt_oss"), small("gpt_oss", "eager")
    for change in (lambda model: model, halve, replace, step, lambda model: model.half().float()):
        for model in models:
            change(model)
        with torch.no_grad():
            assert distance(*(output(model, TOKENS) for model in models)) < 1e-3


@pytest.mark.parametrize("trains", [False, True])
def test_under_autocast_tokens_take_the_type_of_the_weights(trains):
    module = experts_module("interleaved, with biases")
    tokens, ids, weights = picks(module, none=False)
    expected = run(module, "eager", tokens, ids, weights)
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(trains):
        found = run(module, "tenon", tokens.bfloat16(), ids, weights)
    assert found.dtype == torch.bfloat16 and distance(found, expected) < 0.02


def test_a_compiled_model_runs_them_between_its_graphs():
    model, eager = small("mixtral"), small("mixtral", "eager")
    found, expected = (
        output(torch.compile(model, backend="aot_eager"), TOKENS),
        output(eager, TOKENS),
    )
    assert distance(found, expected) < 1e-5
    backward(found), backward(expected)
    assert_same_gradients(model, eager)


@pytest.mark.parametrize(
    ("to", "words"),
    [("meta", "device meta"), (torch.float64, "float64"), (torch.float8_e4m3fn, "dequantised")],
)
def test_what_is_not_covered_says_so(to, words):
    module = experts_module("gelu").to(to)
    with pytest.raises(tenon.InvalidArgumentError, match=f"does not cover .*{words}"):
        run(module, "tenon", *picks(module))


def test_transformers_own_fp8_experts_say_that_they_are_not_covered():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    config = FineGrainedFP8Config(weight_block_size=(32, 32))
    module = replace_with_fp8_linear(small("mixtral"), None, config).layers[0].mlp.experts
    with pytest.raises(tenon.InvalidArgumentError, match="does not cover these FP8Experts"):
        module.to_empty(device="cpu")(*picks(module))


def test_an_id_out_of_range_is_an_error():
    module = experts_module("gelu")
    tokens, ids, weights = picks(module)
    with pytest.raises(tenon.InvalidArgumentError, match="`ids` holds 6"):
        run(module, "tenon", tokens, torch.full_like(ids, 6), weights)


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "mxfp4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_quantised_model_matches_eager_on_what_it_saves(family, format, tmp_path):
    model = small(family, "eager")
    original = weakref.ref(model.layers[0].mlp.experts.down_proj)
    before = output(model, TOKENS).detach()
    quantise(model, format)
    gc.collect()
    assert original() is None

    model.save_pretrained(tmp_path)
    eager = AutoModel.from_pretrained(tmp_path, experts_implementation="eager")
    expected = output(eager, TOKENS)
    with torch.no_grad():
        assert distance(output(copy.deepcopy(model), TOKENS), expected) < 1e-4
    assert 1e-4 < distance(before, expected) < 0.8
    # The other parameters still train, through the experts.
    backward(output(model, TOKENS)), backward(expected)
    assert distance(model.embed_tokens.weight.grad, eager.embed_tokens.weight.grad) < 1e-3


@torch.no_grad()
def test_a_quantised_model_quantises_what_it_loads():
    model, other = small("gpt_oss"), small("gpt_oss")
    state = {key: -value for key, value in other.state_dict().items()}
    other.load_state_dict(state)
    quantise(model, "int4"), quantise(other, "int4")
    model.load_state_dict(state)
    assert torch.equal(output(model, TOKENS), output(other, TOKENS))

    key = "layers.0.mlp.experts.down_proj"
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        model.load_state_dict(state | {key: state[key][:4]})
    del state[key]
    assert model.load_state_dict(state, strict=False).missing_keys == [key]


@torch.no_grad()
def test_an_error_leaves_the_model_as_it_was():
    model = small("mixtral", "eager")
    model.layers[1].mlp.experts.down_proj[-1, -1, -1] = torch.inf
    parameters = list(model.parameters())
    for arguments in {"format": "int8"}, {"format": "int3"}, {"format": "int4", "group_size": 64}:
        with pytest.raises(tenon.InvalidArgumentError):
            quantise(model, **arguments)
        assert list(map(id, model.parameters())) == list(map(id, parameters))
        assert model.config._experts_implementation == "eager"


def test_quantised_experts_refuse_what_cannot_use_them():
    model = small("mixtral")
    with pytest.raises(tenon.InvalidArgumentError, match="no experts"):
        quantise(model.layers[0].self_attn, "int8")
    quantise(model, "int8")
    with pytest.raises(tenon.InvalidArgumentError, match="already"):
        quantise(model, "int4")
    for implementation in "eager", "grouped_mm":
        model.set_experts_implementation(implementation)
        with pytest.raises(Exception, match="quantised, so only"):
            output(model, TOKENS)
