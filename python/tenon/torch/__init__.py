"""Tenon as a back end of `torch.distributed`, for CPU and CUDA tensors.

Importing this registers the name "tenon":

    dist.init_process_group("tenon", pg_options=tenon.torch.Options(transport="tcp"))
"""

import _tenon_torch

from . import ep
from ._options import Options

__all__ = ["Options", "ep"]

_tenon_torch.register()
