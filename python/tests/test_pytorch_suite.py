"""How `pytorch_suite.py` judges a test. A mistake there would hide failures without a trace."""

import pytest

from pytorch_suite import Outcome, Result, Verdict, Wording, judge

PASS, FAIL, SKIP = Result
WORDING = Wording("closed by peer", "Tenon names the rank instead")


def verdict(tenon, gloo, wording=None, why=""):
    return judge(Outcome(tenon, why), lambda: Outcome(gloo), wording)[0]


@pytest.mark.parametrize("tenon, gloo", [(FAIL, PASS), (SKIP, PASS), (FAIL, SKIP), (SKIP, FAIL)])
def test_anything_but_a_pass_is_wrong_if_gloo_ends_otherwise(tenon, gloo):
    assert verdict(tenon, gloo) is Verdict.WRONG


def test_a_test_may_fail_or_skip_as_it_does_on_gloo():
    assert verdict(FAIL, FAIL) is Verdict.FAILED
    assert verdict(SKIP, SKIP) is Verdict.SKIPPED


def test_a_listed_test_is_excused_only_for_its_sentence():
    assert verdict(FAIL, PASS, WORDING, '"closed by peer" does not match') is Verdict.EXCUSED
    assert verdict(FAIL, PASS, WORDING, "rank 1 exited with -11") is Verdict.WRONG


@pytest.mark.parametrize("result", [PASS, SKIP])
def test_a_listed_test_that_does_not_fail_is_wrong(result):
    assert verdict(result, result, WORDING) is Verdict.WRONG
