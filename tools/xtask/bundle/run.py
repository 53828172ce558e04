#!/usr/bin/env python3
"""Tests and times Tenon on this host's first GPU, in under 8 minutes.

Run it with the Python that has PyTorch. Logs go to $OUT, or else to `logs` beside this script.
It fails if a step does. A target that is missed, or a tool that is absent, is only reported.
"""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TENON = HERE / "bin" / "tenon"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
SECONDS_IN_ALL = 460

# The groups, N and K of one rank's gate and up projections.
MODELS = {"DeepSeek-V2": (20, 3072, 5120), "DeepSeek-V2-Lite": (32, 2816, 2048)}
ROWS = (1, 16, 32, 64, 128)
# Up to here a multiplication should cost little more than reading its weights.
FEW_ROWS = 16
SMALL_GEMM = (2, 24, 72)
SMALL_EP = "--tokens 8 --hidden 256 --experts 4 --top-k 2 --iters 1"
EP_TOKENS = {"throughput": 4096, "low-latency": 128}

Command = Sequence[object]
Row = dict[str, Any]


@dataclass
class Target:
    """A ratio of speeds, which is None unless both were measured."""

    name: str
    ratio: float | None
    least: float

    def __str__(self) -> str:
        figure, verdict = "-", "not measured"
        if self.ratio is not None:
            figure, verdict = f"{self.ratio:.1%}", "met" if self.ratio >= self.least else "MISSED"
        return f"{self.name:<63} {figure:>7} {self.least:>7.0%}  {verdict}"


class Steps:
    """Runs commands under time limits, logs them, and remembers how they ended."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.deadline = time.monotonic() + SECONDS_IN_ALL
        self.passed = 0
        self.failed: list[str] = []
        self.skipped: list[str] = []

    def run(self, log: str, name: str, command: Command, limit: float, expect: str) -> str | None:
        """Returns the standard output, if the command succeeds and `expect` matches in it."""
        words, start = [str(word) for word in command], time.monotonic()
        stdout, stderr, failure = execute(words, min(limit, self.deadline - start))
        if failure is None and not re.search(expect, stdout):
            failure = f"printed nothing like {expect!r}"
        with (self.logs / f"{log}.log").open("a") as file:
            file.write(f"$ {shlex.join(words)}\n{stdout}{stderr}{failure or 'passed'}\n\n")
        print(f"{name:<63} {failure or 'passed'}", flush=True)
        if failure is not None:
            print(*(stdout + stderr).splitlines()[-12:], sep="\n", flush=True)
            self.failed.append(name)
            return None
        self.passed += 1
        return stdout

    def bench(self, name: str, arguments: str) -> list[Row]:
        """The rows of a `tenon bench`, which fails if any result is wrong."""
        command = [TENON, "bench", *arguments.split(), "--device", "cuda", "--json"]
        printed = self.run("benchmarks", name, command, 30, '"device":"cuda".*"wrong":0')
        return [json.loads(line) for line in (printed or "").splitlines()]


def execute(words: list[str], seconds: float) -> tuple[str, str, str | None]:
    """Returns both outputs, and why the command failed if it did."""
    if seconds <= 0:
        return "", "", "no time was left"
    # A pipe would stay open as long as any rank that the command left behind.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
        )
        try:
            status = process.wait(seconds)
            failure = f"failed with status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        stdout.seek(0)
        stderr.seek(0)
        out, err = (file.read().decode(errors="replace") for file in (stdout, stderr))
        return out, err, failure


def library_path() -> str:
    """The loader's path, followed by where wheels or a toolkit keep NVRTC and cuBLAS."""
    folders = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    folders.append(TOOLKIT / "lib64")
    path = [os.environ.get("LD_LIBRARY_PATH", "")]
    for library in ("libnvrtc.so*", "libcublas.so*"):
        path += [str(folder) for folder in folders if any(folder.glob(library))][:1]
    return os.pathsep.join(dict.fromkeys(filter(None, path)))


def gemm_arguments(shape: tuple[int, int, int], rows: Sequence[int]) -> str:
    groups, n, k = shape
    return f"grouped-gemm --groups {groups} --n {n} --k {k} --m {','.join(map(str, rows))}"


def run_tests(steps: Steps, stand_in: bool) -> None:
    # Ranks take turns on the one GPU, so more tests at once would only slow each other.
    options = ["--ignored", "--test-threads=2"]
    if not stand_in:
        options += ["--skip", "on_the_stand_in"]
    for program in sorted((HERE / "tests").iterdir()):
        limit = 240 if stand_in else 60
        steps.run("tests", f"tests: {program.name}", [program, *options], limit, r"ok\. [1-9]")
    layer = [TENON, "run", "-n", 2, "--", HERE / "bin" / "moe_layer", "--device", "cuda"]
    steps.run("tests", "moe_layer on 2 ranks", layer, 30, r"\S")
    greet = [TENON, "run", "-n", 2, "--", HERE / "bin" / "device_put"]
    steps.run("tests", "device_put on 2 ranks", greet, 15, "words arrived")


def pytorch_times(steps: Steps, model: str) -> dict[int, float]:
    script = HERE / "grouped_gemm.py"
    command = [sys.executable, script, "--cuda", "bf16", *MODELS[model], 1, *ROWS]
    printed = steps.run("benchmarks", f"{model}: torch._grouped_mm", command, 40, r"\d")
    return {int(m): float(time_us) for m, time_us in map(str.split, (printed or "").splitlines())}


def gemm_targets(steps: Steps, stand_in: bool) -> list[Target]:
    with_pytorch = not stand_in and importlib.util.find_spec("torch") is not None
    if not with_pytorch:
        steps.skipped.append("PyTorch")
    targets = []
    for model, shape in MODELS.items():
        arguments = gemm_arguments(SMALL_GEMM if stand_in else shape, ROWS)
        ours, cublas = (
            {row["m"]: row for row in steps.bench(f"{model}: {by}", f"{arguments} --kernel {by}")}
            for by in ("tenon", "cublas")
        )
        pytorch = pytorch_times(steps, model) if with_pytorch else {}
        for m in ROWS:
            row = ours.get(m, {})
            if m <= FEW_ROWS:
                name = f"{model}, m = {m}: of memory's bandwidth"
                targets.append(Target(name, row.get("share"), 0.85))
            rivals = [cublas.get(m, {}).get("time_us"), pytorch.get(m)]
            best = None if None in rivals else min(filter(None, rivals))
            name = f"{model}, m = {m}: of the faster of cuBLAS and PyTorch"
            targets.append(Target(name, speed_ratio(row.get("time_us"), best), 1.0))
    return targets


def ep_targets(steps: Steps, stand_in: bool) -> list[Target]:
    targets = []
    for mode, tokens in EP_TOKENS.items():
        shape = SMALL_EP if stand_in else f"--tokens {tokens}"
        row, *_ = steps.bench(f"ep: {mode}", f"ep -n 1 --mode {mode} {shape}") or [{}]
        for phase in ("dispatch", "combine"):
            ratio = speed_ratio(row.get(f"{phase}_us"), row.get("copy_us"))
            targets.append(Target(f"{phase}, {mode}, {tokens} tokens: of a copy", ratio, 0.8))
    return targets


def speed_ratio(own_time: float | None, other_time: float | None) -> float | None:
    return other_time / own_time if own_time and other_time else None


def sanitize(steps: Steps, stand_in: bool) -> None:
    """Checks what runs in one process. The sanitizer slows kernels too much for ranks to meet."""
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(TOOLKIT / "bin/compute-sanitizer")
    if stand_in or sanitizer is None:
        steps.skipped.append("compute-sanitizer")
        return
    gemm = [HERE / "tests" / "gemm", "--ignored", "--test-threads=1", "--skip", "on_the_stand_in"]
    ep = [TENON, "bench", "ep", "--device", "cuda", *SMALL_EP.split(), "--mode"]
    for tool in ("memcheck", "racecheck"):
        # Only Tenon's own kernels are searched for races.
        own = ["the_kernel", "pipelines"] if tool == "racecheck" else []
        programs = {
            "gemm": [*gemm, *own],
            "ep, throughput": [*ep, "throughput"],
            "ep, low-latency with FP8": [*ep, "low-latency", "--fp8"],
        }
        options = ["--tool", tool, "--error-exitcode", "1"]
        # Some calls of the driver are questions, whose answer may be an error.
        options += ["--report-api-errors", "no", "--target-processes", "application-only"]
        for name, program in programs.items():
            command = [sanitizer, *options, *program]
            steps.run("sanitizer", f"{tool}: {name}", command, 45, r"SUMMARY: 0 ")


def main() -> int:
    logs = Path(os.environ.get("OUT") or HERE / "logs")
    logs.mkdir(parents=True, exist_ok=True)
    for log in ("tests", "benchmarks", "sanitizer"):
        (logs / f"{log}.log").unlink(missing_ok=True)
    os.environ.update(
        LD_LIBRARY_PATH=library_path(), CARGO_BIN_EXE_tenon=str(TENON), TENON_INTERFACE="127.0.0.1"
    )

    steps = Steps(logs)
    first = steps.bench("a first kernel", gemm_arguments(SMALL_GEMM, [1]))
    if not first:
        return 1
    stand_in = first[0]["stand_in"]
    # The steps that take least time come first, so that a slow test cannot crowd them out.
    targets = gemm_targets(steps, stand_in) + ep_targets(steps, stand_in)
    run_tests(steps, stand_in)
    sanitize(steps, stand_in)

    lines = [
        f"On {first[0]['gpu']}" + (", with small shapes and no times" if stand_in else ""),
        f"{'Speed':<63} {'found':>7} {'target':>7}",
        *map(str, targets),
        f"Passed: {steps.passed} steps",
        f"Skipped: {', '.join(steps.skipped) or 'none'}",
        f"Failed: {'; '.join(steps.failed) or 'none'}",
    ]
    summary = "\n".join(lines)
    (logs / "summary.txt").write_text(f"{summary}\n")
    print(f"\n{summary}\nLogs: {logs}")
    return 1 if steps.failed else 0


if __name__ == "__main__":
    sys.exit(main())
