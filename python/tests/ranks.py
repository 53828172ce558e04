"""Runs a function of a test module on several ranks, each a process of its own.

`run(function, 3)` returns what `function()` returned on each rank; it finds its job with
`tenon.connect()`. `start` is for tests that signal the ranks or look at how they exit. `Cases`
puts many checks into one launch.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

TIMEOUT = 120


class Rank(subprocess.Popen):
    """A rank's process. Its standard input and output are pipes of text."""

    def __init__(self, function, args, stem, env):
        self.stem, self.launch = stem, (function, args, stem, env)
        stem.with_suffix(".call").write_bytes(pickle.dumps(args))
        command = [sys.executable, __file__, function.__module__, function.__name__, stem]
        with stem.with_suffix(".errors").open("w") as errors:
            pipe = subprocess.PIPE
            super().__init__(command, env=env, stdin=pipe, stdout=pipe, stderr=errors, text=True)

    @contextlib.contextmanager
    def replaced(self):
        """Kills it, and yields a process that was started as it was."""
        self.kill()
        self.wait(TIMEOUT)
        with Rank(*self.launch) as replacement:
            try:
                yield replacement
            finally:
                replacement.kill()

    def finish(self):
        """Waits for it to exit, and returns its status and its standard error."""
        return self.wait(TIMEOUT), self.stem.with_suffix(".errors").read_text()

    def result(self):
        """What the function returned. The process must exit cleanly."""
        status, errors = self.finish()
        assert status == 0, f"rank {self.stem.name} exited with {status}:\n{errors}"
        return pickle.loads(self.stem.with_suffix(".result").read_bytes())


@contextlib.contextmanager
def start(function, size, *args, **settings):
    """Yields a `Rank` for each call of `function(*args)`. Settings become `TENON_*` variables."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        defaults = {"store": f"file://{folder}/store", "interface": "127.0.0.1", "timeout": "60s"}
        inherited = {key: value for key, value in os.environ.items() if key[:6] != "TENON_"}
        ranks = []
        for rank in range(size):
            own = {**defaults, "rank": rank, "size": size, **settings}
            env = {f"TENON_{key.upper()}": str(value) for key, value in own.items()}
            env |= {**inherited, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            ranks.append(stack.enter_context(Rank(function, args, Path(folder, str(rank)), env)))
            stack.callback(ranks[-1].kill)
        yield ranks


def run(function, size, *args, **settings):
    """What `function(*args)` returns on each of `size` ranks."""
    with start(function, size, *args, **settings) as ranks:
        return [rank.result() for rank in ranks]


class Cases:
    """Checks that share one launch. Each is called on every rank, with a group of its own.

    cases = Cases(size=3)

    @cases.add
    def sums_agree(group): ...

    test_on_three_ranks = cases.test()
    """

    def __init__(self, size, **settings):
        self.size, self.settings, self.checks, self.failures = size, settings, {}, None

    def add(self, check, *args):
        self.checks["-".join(map(str, [check.__name__, *args]))] = (check, args)
        return check

    def each(self, *values):
        """Adds a check once for each value, which is its second argument."""
        return lambda check: [self.add(check, value) for value in values][0]  # noqa: RUF015

    def test(self):
        import pytest

        @pytest.mark.parametrize("name", self.checks)
        def test(name):
            if self.failures is None:
                self.failures = [{name: "the launch failed" for name in self.checks}]
                self.failures = run(_check_all, self.size, self.checks, **self.settings)
            failures = [
                f"rank {r}: {own[name]}" for r, own in enumerate(self.failures) if own[name]
            ]
            assert not failures, "\n".join(failures)

        return test


def _check_all(checks):
    import tenon

    failures = dict.fromkeys(checks)
    with tenon.connect() as world:
        for name, (check, args) in checks.items():
            try:
                with world.duplicate() as group:
                    check(group, *args)
            except BaseException:
                failures[name] = traceback.format_exc()
    return failures


if __name__ == "__main__":
    module, name, stem = sys.argv[1:]
    args = pickle.loads(Path(f"{stem}.call").read_bytes())
    result = getattr(importlib.import_module(module), name)(*args)
    Path(f"{stem}.result").write_bytes(pickle.dumps(result))
