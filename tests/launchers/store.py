"""PyTorch's side of pytorch_store.rs. Takes `server` or `client`, and a port."""

import sys
from datetime import timedelta

from torch.distributed import DistStoreError, TCPStore

role, port = sys.argv[1:]
store = TCPStore("127.0.0.1", int(port), is_master=role == "server", timeout=timedelta(seconds=60))

store.set("theirs", b"\0\xff" * 500_000)
assert store.add("count", 5) == 5
store.set("ready", "")

assert store.get("ours") == b"\xfe\0" * 500_000
assert store.compare_set("count", "-2", "9") == b"9"
assert store.multi_get(["count", "ready"]) == [b"9", b""]
assert store.delete_key("count")
assert not store.check(["count"])
try:
    store.wait(["missing"], timedelta(milliseconds=50))
except DistStoreError:
    store.set("done", "")
store.wait(["bye"])
