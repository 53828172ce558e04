"""A bad argument raises at once, says what is wrong, and leaves no peer waiting."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import tenon

from ranks import Cases

cases = Cases(size=2)
ONES = np.ones(4)

BAD = {
    "`buffer` is read-only": lambda g: g.all_reduce(np.frombuffer(bytes(8))),
    "`output` is read-only": lambda g: g.all_gather(b"a", b"ab", async_op=True),
    "not contiguous": lambda g: g.all_reduce(ONES[::2]),
    "C order": lambda g: g.send(np.ones((2, 2), order="F"), 0),
    "not aligned": lambda g: g.all_reduce(np.frombuffer(bytearray(9), offset=1)),
    "byte-swapped": lambda g: g.all_reduce(ONES.astype(ONES.dtype.newbyteorder())),
    "unsupported type object": lambda g: g.broadcast(np.array([None])),
    "unsupported type <U1": lambda g: g.broadcast(np.array(["a"])),
    "unsupported type datetime64": lambda g: g.broadcast(np.zeros(1, "M8[s]")),
    "unsupported type \\[": lambda g: g.broadcast(np.zeros(1, "i4,O")),
    "is a list": lambda g: g.all_reduce([1.0]),
    "`output` is a NoneType": lambda g: g.gather(ONES, None, 1),
    "holds int64, but must hold float64": lambda g: g.all_gather(ONES, np.zeros(8, "int64")),
    "`output` has 7 elements": lambda g: g.all_gather(ONES, np.zeros(7), async_op=True),
    "`output` has 4 elements": lambda g: g.all_gather(ONES, ONES),
    "`op`.*summ": lambda g: g.all_reduce(ONES, "summ"),
    "`op`: expected a name": lambda g: g.all_reduce(ONES, 3),
    "`op`.*bit-and": lambda g: g.all_reduce(ONES, "bit-and"),
    "no max of complex128": lambda g: g.all_reduce(np.ones(1, complex), "max"),
    "no average of bool": lambda g: g.all_reduce(np.ones(1, bool), "average"),
    "`root`: expected an integer": lambda g: g.broadcast(ONES, -1),
    "`root` names rank 2": lambda g: g.reduce(ONES, root=2),
    "`to` names rank 9": lambda g: g.send(ONES, 9),
    "`source`: expected": lambda g: g.recv(ONES, "any"),
    "`tag`: expected": lambda g: g.send(ONES, 0, 1 << 32),
    "`counts`: expected a sequence": lambda g: g.all_gather(ONES, ONES, counts=4),
    "`counts` has 1 entries": lambda g: g.all_gather(ONES[:2], ONES, counts=[4]),
    "entries": lambda g: g.all_gather(ONES, ONES, counts=itertools.repeat(0)),
    "more than memory": lambda g: g.all_gather(ONES[:1], ONES, counts=[2**64 - 1] * 2),
    "`colour`: expected": lambda g: g.split(None, 0),
    "twice": lambda g: g.subgroup([0, 0]),
    "`name`: expected": lambda g: g.named_subgroup([1], 7),
}


@cases.each(*BAD)
def a_bad_argument_raises_on_every_rank(group, words):
    with pytest.raises(tenon.InvalidArgumentError, match=words) as caught:
        BAD[words](group) if group.rank == 1 else group.recv(ONES)
    assert caught.value.ranks == (1,) and isinstance(caught.value, ValueError)


@cases.add
def a_bad_timeout_or_callback_harms_nothing(group):
    request = group.barrier(async_op=True)
    for timeout in (-1, float("nan"), "soon", object()):
        with pytest.raises(tenon.InvalidArgumentError, match="timeout"):
            request.wait(timeout)
        with pytest.raises(tenon.InvalidArgumentError, match="timeout"):
            group.timeout = timeout
    with pytest.raises(tenon.InvalidArgumentError, match="not callable"):
        request.add_done_callback(None)
    assert request.wait() is None


test_arguments = cases.test()


class BrokenStore:
    def __init__(self, error):
        self.error = error

    def fail(self, *_):
        raise self.error

    set = get = add = check = fail


def follower(store):
    return {"store": store, "rank": 1, "size": 2, "timeout": 0.1}


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"transprot": "tcp"}, tenon.ConfigError, "did you mean `transport`"),
        ({"transport": ["tcp", "pigeon"]}, tenon.UnknownTransportError, "pigeon"),
        ({"timeout": -1}, tenon.ConfigError, "timeout"),
        ({"rank": 1.5}, tenon.ConfigError, "rank"),
        ({"secret": b"abc"}, tenon.ConfigError, "not bytes"),
        ({"store": {}}, tenon.ConfigError, "no method `set`"),
        (follower(BrokenStore(OSError("down"))), tenon.TimeoutError, "OSError: down"),
        (follower(BrokenStore(TypeError("odd"))), tenon.ConfigError, "TypeError: odd"),
        (follower(BrokenStore(KeyboardInterrupt("stop"))), KeyboardInterrupt, "stop"),
    ],
)
def test_a_bad_setting_is_named(settings, error, words):
    with pytest.raises(error, match=words):
        tenon.connect("rank=0 size=1 interface=127.0.0.1", **settings)


def test_keywords_win_over_the_string():
    config = "rank=0 size=1 interface=127.0.0.1 timeout=1s"
    with tenon.connect(config, timeout="2m", deterministic=True, node=None) as world:
        assert (world.rank, world.size, world.timeout) == (0, 1, 120)


def test_the_package_imports_neither_numpy_nor_torch():
    code = """
import sys, tenon
try:
    tenon.connect("rank=0 size=1 interface=127.0.0.1").all_reduce([])
except tenon.InvalidArgumentError:
    print({"numpy", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    # Following the package into NumPy and PyTorch would take a minute.
    config = tmp_path / "mypy.ini"
    config.write_text("[mypy]\n[mypy-torch.*,numpy.*]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy.stubtest", "--mypy-config-file", config, "tenon._tenon"]
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
