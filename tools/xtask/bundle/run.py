#!/usr/bin/env python3
"""Tests and times Tenon on this host's first GPU, NVIDIA's or AMD's, in under 8 minutes.

Run it with the Python that has PyTorch. Logs go to $OUT, or else to `logs` beside this script.
It fails if a step does. A target that is missed, or a tool that is absent, is only reported.

Every program compiles its kernels from the folder `kernels`, so an edit there needs no rebuild.
"""

import argparse
import contextlib
import importlib.metadata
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
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
UNPACKED = HERE / "unpacked"
TENON = UNPACKED / "bin" / "tenon"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
ROCM = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
OLDEST_PYTORCH = (2, 11)

# The seconds of each phase, in the order in which they run. Together they are 460. What a phase
# does not use is left to the later ones.
SECONDS = {"start": 20, "tests": 190, "pytorch": 80, "benchmarks": 110, "sanitizer": 60}
# The stand-in's kernels are far slower than a GPU's, and its host may be busy.
STAND_IN_SLOWNESS = 4

# The groups, N and K of one rank's gate and up projections.
MODELS = {"DeepSeek-V2": (20, 3072, 5120), "DeepSeek-V2-Lite": (32, 2816, 2048)}
ROWS = (1, 16, 32, 64, 128)
# Up to here a multiplication should cost little more than reading its weights.
FEW_ROWS = 16
# From here on it is limited by arithmetic.
MANY_ROWS = (512, 2048)
SMALL_GEMM = (2, 128, 128)
SMALL_EP = "--tokens 8 --hidden 256 --experts 4 --top-k 2 --iters 1"
EP_TOKENS = {"throughput": 4096, "low-latency": 128}

Command = Sequence[object]
Row = dict[str, Any]


@dataclass
class Host:
    """What the first kernel and this Python have shown of the host."""

    stand_in: bool
    is_amd: bool
    has_pytorch: bool


@dataclass
class Step:
    """A command, which passes if it succeeds and `expect` matches in its standard output."""

    name: str
    command: Command
    expect: str


@dataclass
class Target:
    """A figure, which is None unless it was measured, and the goal for it if it has one."""

    name: str
    figure: float | None
    least: float | None = None
    under: float | None = None
    unit: str = "{:.1%}"

    def __str__(self) -> str:
        goal = self.least or self.under
        if self.figure is None:
            verdict = "not measured"
        elif goal is None:
            verdict = "no target"
        else:
            is_met = self.figure >= goal if self.least else self.figure < goal
            verdict = "met" if is_met else "MISSED"
        figure, wanted = ("-" if x is None else self.unit.format(x) for x in (self.figure, goal))
        return f"{self.name:<63} {figure:>8} {wanted:>8}  {verdict}"


class Runner:
    """Runs steps within the time of their phase, logs them, and remembers how they ended."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.deadline = time.monotonic()
        self.slowness = 1
        self.passed = 0
        self.failed: list[str] = []
        self.skipped: list[str] = []

    def run(self, phase: str, steps: Sequence[Step]) -> dict[str, str]:
        """Runs all the steps of a phase. Returns the standard output of each one that passed."""
        self.deadline += SECONDS[phase] * self.slowness
        # A step that hangs must leave each later one at least half of an even share.
        reserve = (self.deadline - time.monotonic()) / max(len(steps), 1) / 2
        outputs = {}
        with (self.logs / f"{phase}.log").open("w", buffering=1) as log:
            for index, step in enumerate(steps):
                words, start = [str(word) for word in step.command], time.monotonic()
                limit = self.deadline - start - reserve * (len(steps) - index - 1)
                stdout, stderr, failure = execute(words, limit)
                if failure is None and not re.search(step.expect, stdout):
                    failure = f"printed nothing like {step.expect!r}"
                outcome = failure or f"passed in {time.monotonic() - start:.0f} s"
                log.write(f"$ {shlex.join(words)}\n{stdout}{stderr}{outcome}\n\n")
                print(f"{step.name:<63} {outcome}", flush=True)
                if failure is None:
                    outputs[step.name] = stdout
                else:
                    print(*(stdout + stderr).splitlines()[-12:], sep="\n", flush=True)
                    self.failed.append(step.name)
        self.passed += len(outputs)
        return outputs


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
    """The loader's path, followed by where wheels or a toolkit keep NVRTC and cuBLAS.

    Tenon finds an installed ROCm by itself. Where there is none, this adds the one in a wheel.
    """
    folders = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    folders.append(TOOLKIT / "lib64")
    path = [os.environ.get("LD_LIBRARY_PATH", "")]
    libraries = ["libnvrtc.so*", "libcublas.so*"]
    if not any(ROCM.glob("lib/libhiprtc.so*")):
        wheels = ("_rocm_sdk_core", "torch")
        folders += [Path(site, wheel, "lib") for site in sys.path for wheel in wheels]
        libraries.append("libhiprtc.so*")
    for library in libraries:
        path += [str(folder) for folder in folders if any(folder.glob(library))][:1]
    return os.pathsep.join(dict.fromkeys(filter(None, path)))


def unpack() -> None:
    """Unpacks the programs and the wheel, and sets the variables that lead the steps to them."""
    shutil.rmtree(UNPACKED, ignore_errors=True)
    UNPACKED.mkdir()
    shutil.unpack_archive(HERE / "programs.tar.xz", UNPACKED)
    # The wheel needs no other package, so this installs it without pip or a network.
    for wheel in HERE.glob("*.whl"):
        with zipfile.ZipFile(wheel) as files:
            files.extractall(UNPACKED / "python")
    python_path = [str(UNPACKED / "python"), os.environ.get("PYTHONPATH", "")]
    os.environ.update(
        CARGO_BIN_EXE_tenon=str(TENON),
        LD_LIBRARY_PATH=library_path(),
        PYTHONPATH=os.pathsep.join(filter(None, python_path)),
        ROCM_PATH=str(ROCM),
        TENON_INTERFACE="127.0.0.1",
        TENON_KERNELS=str(HERE / "kernels"),
    )


def has_pytorch() -> bool:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST_PYTORCH


def bench(name: str, arguments: str) -> Step:
    """A `tenon bench`, which fails if any result is wrong."""
    command = [TENON, "bench", *arguments.split(), "--device", "cuda", "--json"]
    return Step(name, command, '"device":"cuda".*"wrong":0')


def rows_of(output: str) -> list[Row]:
    return [json.loads(line) for line in output.splitlines()]


def gemm_arguments(shape: tuple[int, int, int], rows: Sequence[int]) -> str:
    groups, n, k = shape
    return f"grouped-gemm --groups {groups} --n {n} --k {k} --m {','.join(map(str, rows))}"


def run_tests(runner: Runner, host: Host) -> list[Target]:
    skipped = ["on_the_stand_in", "nvidia_" if host.is_amd else "amd_"]
    if host.is_amd:
        # hipRTC would take most of this phase's time over kernels that need a network card.
        skipped.append("every_rma_header")
    if not any(ROCM.glob("lib/libhiprtc.so*")):
        skipped.append("in_the_real_library")
    steps = []
    for program in sorted((UNPACKED / "tests").iterdir()):
        # Ranks take turns on the one GPU, so more tests at once would only slow each other.
        command: list[Any] = [program, "--ignored", "--test-threads=2"]
        command += [f"--skip={name}" for name in skipped]
        listed = subprocess.check_output([*command, "--list"], text=True)
        if ": test" not in listed:
            continue
        if host.stand_in:
            # `cargo xtask` has run them all, so one is enough to try the bundle.
            command += ["--exact", listed.split(": test")[0]]
        steps.append(Step(f"tests: {program.name}", command, r"ok\. [1-9]"))
    launch, examples = [TENON, "run", "-n", 2, "--"], UNPACKED / "bin"
    steps += [
        Step("moe_layer on 2 ranks", [*launch, examples / "moe_layer", "--device", "cuda"], r"\S"),
        Step("device_put on 2 ranks", [*launch, examples / "device_put"], "words arrived"),
    ]
    runner.run("tests", steps)
    return []


def run_pytorch(runner: Runner, host: Host) -> list[Target]:
    name = "a captured MoE layer, replayed from PyTorch"
    script = [sys.executable, HERE / "gpu_pytorch.py"]
    # The script stops at its first failure, so the check that is a target also runs alone.
    steps = [
        Step(name, [*script, "a_moe_layer_is_captured"], "ok "),
        Step("the wheel, with PyTorch's tensors", script, "ok "),
    ]
    passed = runner.run("pytorch", steps if host.has_pytorch else [])
    figure = float(name in passed) if host.has_pytorch else None
    return [Target(name, figure, least=1.0, unit="{:.0f} of 1")]


def run_benchmarks(runner: Runner, host: Host) -> list[Target]:
    steps = [bench("all-reduce", "all-reduce -n 1 --sizes 1K")]
    for mode, tokens in EP_TOKENS.items():
        shape = SMALL_EP if host.stand_in else f"--tokens {tokens}"
        steps.append(bench(f"ep: {mode}", f"ep -n 1 --mode {mode} {shape}"))
    for model in MODELS:
        steps += gemm_steps(model, host)
    outputs = runner.run("benchmarks", steps)

    def first_row(name: str) -> Row:
        return next(iter(rows_of(outputs.get(name, ""))), {})

    targets = [target for model in MODELS for target in gemm_targets(model, host, outputs)]
    for mode, tokens in EP_TOKENS.items():
        row = first_row(f"ep: {mode}")
        for phase in ("dispatch", "combine"):
            ratio = speed_ratio(row.get(f"{phase}_us"), row.get("copy_us"))
            targets.append(Target(f"{phase}, {mode}, {tokens} tokens: of a copy", ratio, 0.8))
    enqueue = first_row("all-reduce").get("enqueue_us")
    name = "the host's time to enqueue an all-reduce"
    return [*targets, Target(name, enqueue, under=10, unit="{:.1f} µs")]


def gemm_steps(model: str, host: Host) -> list[Step]:
    shape, rows = (SMALL_GEMM, ROWS[:2]) if host.stand_in else (MODELS[model], ROWS + MANY_ROWS)
    few = [m for m in rows if m <= FEW_ROWS]
    steps = [
        bench(f"{model}: tenon", f"{gemm_arguments(shape, rows)} --kernel tenon"),
        bench(f"{model}: FP8", f"{gemm_arguments(shape, few)} --format fp8 --fp8-rows"),
    ]
    if not host.is_amd:
        steps.append(bench(f"{model}: cublas", f"{gemm_arguments(shape, rows)} --kernel cublas"))
    if host.has_pytorch:
        command = [sys.executable, HERE / "grouped_gemm.py", "--cuda", "bf16", *shape, 1]
        command += rows if host.is_amd else ROWS
        steps.append(Step(f"{model}: torch._grouped_mm", command, r"\d"))
    return steps


def gemm_targets(model: str, host: Host, outputs: dict[str, str]) -> list[Target]:
    ours, cublas, fp8 = (
        {row["m"]: row for row in rows_of(outputs.get(f"{model}: {by}", ""))}
        for by in ("tenon", "cublas", "FP8")
    )
    lines = outputs.get(f"{model}: torch._grouped_mm", "").splitlines()
    pytorch = {int(m): float(time_us) for m, time_us in map(str.split, lines)}
    targets = []
    for m in ROWS + MANY_ROWS:
        own_us, cublas_us, fp8_us = (by.get(m, {}).get("time_us") for by in (ours, cublas, fp8))
        case = f"{model}, m = {m}"
        if m <= FEW_ROWS:
            share = ours.get(m, {}).get("share")
            targets += [
                Target(f"{case}: of memory's bandwidth", share, 0.85),
                Target(f"{case}: FP8, of bf16", speed_ratio(fp8_us, own_us), 1.7),
            ]
        if host.is_amd:
            # Tenon has no binding to AMD's BLAS, so PyTorch is the only other to compare with.
            goal = None if m in MANY_ROWS else 1.0
            targets.append(Target(f"{case}: of PyTorch", speed_ratio(own_us, pytorch.get(m)), goal))
        elif m in MANY_ROWS:
            targets.append(Target(f"{case}: of cuBLAS", speed_ratio(own_us, cublas_us)))
        else:
            best = min(cublas_us, pytorch[m]) if cublas_us and m in pytorch else None
            name = f"{case}: of the faster of cuBLAS and PyTorch"
            targets.append(Target(name, speed_ratio(own_us, best), 1.0))
    return targets


def speed_ratio(own_time: float | None, other_time: float | None) -> float | None:
    return other_time / own_time if own_time and other_time else None


def sanitize(runner: Runner, host: Host) -> list[Target]:
    """Checks what runs in one process. The sanitizer slows kernels too much for ranks to meet."""
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(TOOLKIT / "bin/compute-sanitizer")
    if host.stand_in or host.is_amd or sanitizer is None:
        runner.skipped.append("compute-sanitizer")
        return []
    gemm = [UNPACKED / "tests/gemm", "--ignored", "--test-threads=1", "--skip", "on_the_stand_in"]
    ep = [TENON, "bench", "ep", "--device", "cuda", *SMALL_EP.split(), "--mode"]
    steps = []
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
            steps.append(Step(f"{tool}: {name}", [sanitizer, *options, *program], "SUMMARY: 0 "))
    runner.run("sanitizer", steps)
    return []


# Tests come first, since the time of a wrong kernel means nothing.
PHASES: dict[str, Callable[[Runner, Host], list[Target]]] = {
    "tests": run_tests,
    "pytorch": run_pytorch,
    "benchmarks": run_benchmarks,
    "sanitizer": sanitize,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PHASES, default=PHASES, help="phases to run")
    chosen = parser.parse_args().only
    logs = Path(os.environ.get("OUT") or HERE / "logs")
    logs.mkdir(parents=True, exist_ok=True)
    for phase in SECONDS:
        (logs / f"{phase}.log").unlink(missing_ok=True)

    runner = Runner(logs)
    unpack()
    started = runner.run("start", [bench("a first kernel", gemm_arguments(SMALL_GEMM, [1]))])
    if not started:
        return 1
    first = rows_of(*started.values())[0]
    # PyTorch cannot make a tensor on the stand-in.
    host = Host(
        stand_in=first["stand_in"],
        is_amd=first["architecture"].startswith("gfx"),
        has_pytorch=not first["stand_in"] and has_pytorch(),
    )
    if host.stand_in:
        runner.slowness = STAND_IN_SLOWNESS
    if not host.has_pytorch:
        runner.skipped.append("PyTorch {}.{} or later".format(*OLDEST_PYTORCH))
    targets = []
    for phase, run in PHASES.items():
        if phase in chosen:
            targets += run(runner, host)

    lines = [
        f"On {first['gpu']} ({first['architecture']})"
        + (", with small shapes and no times" if host.stand_in else ""),
        f"{'Target':<63} {'found':>8} {'goal':>8}",
        *map(str, targets),
        f"Passed: {runner.passed} steps",
        f"Skipped: {', '.join(runner.skipped) or 'none'}",
        f"Failed: {'; '.join(runner.failed) or 'none'}",
    ]
    summary = "\n".join(lines)
    (logs / "summary.txt").write_text(f"{summary}\n")
    print(f"\n{summary}\nLogs: {logs}")
    return 1 if runner.failed else 0


if __name__ == "__main__":
    sys.exit(main())
