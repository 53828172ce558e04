"""Small random models of transformers' families, and how the tests compare two of them."""

import tenon.transformers  # noqa: F401 (it registers the name)
import torch
from transformers import AutoConfig, AutoModel

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16, "swiglu_limit": 2.0},
}


def small(family, experts="tenon"):
    """The same weights every time. Biases, which start as zeros, are random too."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModel.from_config(config, experts_implementation=experts)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model.eval()


def batch(tokens, seed=0):
    return torch.randint(3, 64, (1, tokens), generator=torch.Generator().manual_seed(seed))


def output(model, tokens):
    return model(tokens, use_cache=False).last_hidden_state


def backward(output):
    (output * torch.arange(output.shape[-1]).cos()).sum().backward()


def distance(found, expected):
    """The error, relative to the size of `expected`."""
    assert found.shape == expected.shape
    return ((found.double() - expected.double()).norm() / (expected.norm() + 1e-30)).item()


def assert_same_gradients(model, eager, whole=lambda gradient: gradient):
    found = dict(model.named_parameters())
    for name, parameter in eager.named_parameters():
        if parameter.grad is not None:
            assert distance(whole(found[name].grad), parameter.grad) < 1e-3, name
