"""Runs `gpu_pytorch.py`, which is for a host with a GPU, and the docs' programs on the stand-in."""

import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ranks

PAGE = Path(__file__).parents[2] / "docs" / "gpu-python.md"
SCRIPT = Path(__file__).with_name("gpu_pytorch.py")
pytestmark = pytest.mark.usefixtures("pytorch_on_the_stand_in")


def run(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.short
def test_every_check_passes():
    ended = run("--seconds=240")
    assert ended.returncode == 0, ended.stdout
    checks = re.findall(r"^@check\ndef (\w+)", SCRIPT.read_text(), re.M)
    assert re.findall(r"^ok (\w+)", ended.stdout, re.M) == checks


def test_it_fails_when_its_time_runs_out():
    assert run("--seconds=0.001").returncode == 1


def run_the_pages_programs():
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        for program in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S):
            exec(program, {})
    return printed.getvalue().splitlines()


def test_the_pages_programs_print_what_it_says():
    promised = re.findall(r"prints `(.*?)`", PAGE.read_text())
    assert len(promised) == 2 and ranks.run(run_the_pages_programs, 2) == [promised] * 2
