"""Runs the checks that its arguments name, and writes their outcomes to $OUT/$RANK.json."""

import importlib
import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import tenon.torch  # noqa: F401
import torch.distributed as dist

warnings.simplefilter("ignore", FutureWarning)
report = Path(os.environ["OUT"], f"{os.environ['RANK']}.json")
report.write_text("{}")
outcomes = {}
dist.init_process_group("tenon", timeout=timedelta(seconds=30))
for check in sys.argv[1:]:
    module, name = check.split(".")
    try:
        getattr(importlib.import_module(module), f"check_{name}")()
        outcomes[check] = "passed"
    except BaseException:
        outcomes[check] = traceback.format_exc()
    report.write_text(json.dumps(outcomes))
dist.destroy_process_group()
