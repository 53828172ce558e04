"""Runs the CPU tests of PyTorch's own distributed_test.py, and demands a pass wherever Gloo passes.

The tests come from the installed `torch`, and need `expecttest` and `hypothesis`. Each gets new
ranks, forked after the one import. A test that does not pass is run again on Gloo, to tell Tenon's
faults from the environment's. Groups that a test makes with backend="gloo" stay Gloo's.
"""

import argparse
import collections
import contextlib
import enum
import multiprocessing
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import wait
from pathlib import Path

# Seconds that the other ranks get to write their errors, once one has failed or skipped.
GRACE = 2
# Fewer passes in a whole run mean that this script no longer fits PyTorch's suite. Gloo would then
# fail or skip in the same way, and every test would be excused.
FEWEST_PASSES = 100
PROFILING_LISTS = ["PROFILING_SUPPORTED_BACKENDS", "SEND_RECV_PROFILING_SUPPORTED_BACKENDS"]
FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Wording:
    """Why a test may fail on Tenon, on the versions of PyTorch from `since` up to `before`."""

    # Part of the sentence that the test expects. It must appear in the failing rank's last error,
    # so that the test is not excused for any other failure.
    sentence: str
    reason: str
    since: tuple[int, ...] = ()
    before: tuple[int, ...] = (sys.maxsize,)


# Tests that match Gloo's own sentences, by name. It is an error if one of them does not fail.
GLOO_WORDING = dict.fromkeys(
    ["test_monitored_barrier_failure_order", "test_monitored_barrier_gloo"],
    Wording(
        "successfully reached monitoredBarrier, but received errors while waiting",
        "Gloo's ranks above 0 can only say that rank 0 failed; Tenon's name the missing rank",
    ),
)
GLOO_WORDING["test_barrier_timeout_arg"] = Wording(
    "Timed out waiting 1ms",
    'Tenon says "timed out after 1ms"; later versions leave the test out on Linux',
    since=(2, 12),
    before=(2, 13),
)


class Result(enum.Enum):
    PASS = "passes"
    FAIL = "fails"
    SKIP = "skips"


@dataclass(frozen=True)
class Outcome:
    """How one run of one test ended."""

    result: Result
    why: str = ""
    log: str = ""
    # Whether the test asked if the back end has profiler events.
    asked_about_profiling: bool = False


class Verdict(enum.Enum):
    PASSED = "passed"
    SKIPPED = "skipped on Gloo too"
    FAILED = "failed on Gloo too"
    EXCUSED = "matched Gloo's wording"
    WRONG = "wrong"


class AlsoGloo(str):
    """A back end's name that passes the `BACKEND == "gloo"` in the bodies of some tests."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


class ProfilingList:
    """Stands for one of the suite's lists of back ends that have events, and notes its use."""

    def __init__(self, answer, asked):
        self.answer, self.asked = answer, asked

    def __contains__(self, backend):
        self.asked.value = True
        return self.answer


class Suite:
    """PyTorch's tests, each of which can be run on any back end."""

    def __init__(self, ranks, limit, logs):
        self.ranks, self.limit, self.logs = ranks, limit, logs
        # Decorators choose tests on import, so the import sees "gloo".
        os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        # Every rank that builds DDP or an optimiser would otherwise spend seconds importing this.
        import torch._dynamo  # noqa: F401
        from torch.testing._internal import common_distributed

        # It asks for 8 ranks, but the tests that it guards work on 3.
        common_distributed.skip_if_small_worldsize = lambda test: test
        from torch.testing._internal.distributed import distributed_test as module

        self.module = module
        bases = (module.TestDistBackend, module.DistributedTest._DistTestBase)
        self.tests = type("Tests", bases, {})

    def names(self):
        """The tests that no decorator rules out for Gloo on this host."""
        return [name for name in dir(self.tests) if name[:5] == "test_" and self._applies(name)]

    def _applies(self, name):
        test = getattr(self.tests, name)
        why = getattr(test, "__unittest_skip_why__", None)
        # The suite keeps all_to_all on the CPU for MPI, though other back ends have it too.
        ruled_out = why is not None and not why.startswith("Only MPI supports")
        return not ruled_out and getattr(test, "_skipped_reason", None) is None

    def run(self, name, backend, profiling):
        """Runs one test on new ranks, for at most the time limit."""
        stem = f"{name}.{backend}" + ".profiling" * profiling
        logs = [self.logs / f"{stem}.{rank}.log" for rank in range(self.ranks)]
        asked = FORK.RawValue("b", False)
        with contextlib.ExitStack() as stack:
            self.module.initialize_temp_directories()
            stack.callback(self.module.cleanup_temp_dir)
            processes = []
            for rank, log in enumerate(logs):
                arguments = (name, backend, ProfilingList(profiling, asked), rank, log)
                processes.append(FORK.Process(target=self._be_rank, args=arguments))
                processes[-1].start()
                stack.callback(processes[-1].join)
                stack.callback(processes[-1].kill)
            result, why, log = self._await(processes, logs)
        return Outcome(result, why, log, bool(asked.value))

    def _be_rank(self, name, backend, profiling_list, rank, log):
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        os.environ["BACKEND"], self.module.BACKEND = backend, AlsoGloo(backend)
        for backends in self.module.DistTestCases.backend_feature.values():
            if "gloo" in backends:
                backends.add(backend)
        for attribute in PROFILING_LISTS:
            setattr(self.module, attribute, profiling_list)
        _parent_end, pipe = FORK.Pipe()
        self.tests._run(rank, name, os.path.join(os.environ["TEMP_DIR"], "store"), pipe)

    def _await(self, processes, logs):
        """The result, its cause and the log of the first rank that did not succeed."""
        deadline, first = time.monotonic() + self.limit, None
        running = {process.sentinel: rank for rank, process in enumerate(processes)}
        while running and (ended := wait(list(running), deadline - time.monotonic())):
            for rank in map(running.pop, ended):
                processes[rank].join()
                if processes[rank].exitcode and first is None:
                    first, deadline = rank, time.monotonic() + GRACE
        if first is None and not running:
            return Result.PASS, "", ""
        rank = min(running.values()) if first is None else first
        log, status = logs[rank].read_text(errors="replace"), processes[rank].exitcode
        if first is None:
            return Result.FAIL, f"rank {rank} still ran after {self.limit:g} s", log
        for skip in self.module.TEST_SKIPS.values():
            if status == skip.exit_code:
                return Result.SKIP, skip.message, log
        errors = re.findall(r"(?:^|\] )([\w.]*(?:Error|Exception)\b.*)", log, re.M)
        return Result.FAIL, f"rank {rank} exited with {status}: {''.join(errors[-1:])}", log


def judge(outcome, on_gloo, wording):
    """A verdict and its reason. `on_gloo` runs the test on Gloo, and is called only if need be."""
    if wording and outcome.result is not Result.FAIL:
        return Verdict.WRONG, f"it {outcome.result.value}, so take it out of GLOO_WORDING"
    if outcome.result is Result.PASS:
        return Verdict.PASSED, ""
    if wording and wording.sentence in outcome.why:
        return Verdict.EXCUSED, wording.reason
    gloo = on_gloo().result
    if gloo is outcome.result:
        return Verdict.FAILED if gloo is Result.FAIL else Verdict.SKIPPED, outcome.why
    return Verdict.WRONG, f"it {outcome.result.value} where Gloo {gloo.value}: {outcome.why}"


def check(suite, name, backend, profiling, wording):
    """Runs one test and prints anything notable. Returns its verdict and outcome."""
    outcome = suite.run(name, backend, profiling)

    def on_gloo():
        return outcome if backend == "gloo" else suite.run(name, "gloo", profiling)

    verdict, why = judge(outcome, on_gloo, wording)
    if verdict not in (Verdict.PASSED, Verdict.SKIPPED):
        print(f"{verdict.value}: {name}{' with profiling' * profiling}: {why[:400]}", flush=True)
    if verdict is Verdict.WRONG:
        for line in outcome.log.splitlines()[-25:]:
            print(f"    {line}", flush=True)
    return verdict, outcome


def summary(verdicts):
    counts = collections.Counter(verdicts)
    return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict)


def check_all(suite, backend, pattern, profiling, version):
    """Runs the tests that match, and returns whether all is well."""
    table = GLOO_WORDING if backend != "gloo" else {}
    table = {name: it for name, it in table.items() if it.since <= version < it.before}
    names, plain, profiled = suite.names(), [], []
    if unknown := table.keys() - names:
        sys.exit(f"GLOO_WORDING lists {sorted(unknown)}, which this PyTorch does not run")
    for name in filter(re.compile(pattern).search, names):
        verdict, outcome = check(suite, name, backend, False, table.get(name))
        plain.append(verdict)
        # The answer to this question is all that differs, so other tests would only repeat.
        if profiling and outcome.asked_about_profiling:
            profiled.append(check(suite, name, backend, True, table.get(name))[0])
    print(f"{backend} on PyTorch {metadata.version('torch')}: {summary(plain)}")
    if profiling:
        print(f"Again with profiling: {summary(profiled)}")
    if not plain:
        sys.exit(f"no test's name matches {pattern!r}")
    if not pattern and plain.count(Verdict.PASSED) < FEWEST_PASSES:
        sys.exit(f"fewer than {FEWEST_PASSES} tests passed")
    if not pattern and profiling and Verdict.PASSED not in profiled:
        sys.exit(f"no test passed with profiling; does the suite still use {PROFILING_LISTS}?")
    return Verdict.WRONG not in plain + profiled


def main():
    version = tuple(map(int, metadata.version("torch").split(".")[:2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="tenon")
    parser.add_argument("-k", default="", metavar="REGEX", help="only tests whose names match")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--limit", type=float, default=60, help="seconds for each test")
    parser.add_argument(
        "--profiling",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="run each test that can check profiler events again, and have it check them",
    )
    parser.add_argument("--logs", type=Path, help="a folder in which to keep each rank's output")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        logs = args.logs or Path(folder)
        logs.mkdir(parents=True, exist_ok=True)
        suite = Suite(args.ranks, args.limit, logs)
        sys.exit(0 if check_all(suite, args.backend, args.k, args.profiling, version) else 1)


if __name__ == "__main__":
    main()
