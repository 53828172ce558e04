"""Tenon's experts for transformers' mixture-of-experts models, on the CPU.

Importing this registers the name "tenon" for `experts_implementation` and `ep_implementation`:

    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="tenon")
    tenon.transformers.quantise(model, "int4")  # if wanted
"""

try:
    from transformers.distributed.expert_parallel import EPImplementationInterface
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise ImportError(
        f"tenon.transformers needs PyTorch and transformers 5.27 or later ({error}); "
        "run pip install 'tenon-ccl[transformers]'"
    ) from error

from ._experts import forward
from ._parallel import ExpertParallel
from ._quantise import quantise

__all__ = ["quantise"]

ExpertsInterface.register("tenon", forward)
# transformers' FP8 experts have a registry of their own. This gives them an error with a remedy.
FP8ExpertsInterface.register("tenon", forward)
EPImplementationInterface.register("tenon", ExpertParallel)
