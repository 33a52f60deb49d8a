"""What `verify` concludes, from methods that are wrong on purpose."""

import itertools
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app
from ocdsl.methods import METHODS

REGULATOR = """
time t in [0, 1]
state x = 1
control u
x' = u
minimize integral(x^2 + u^2)
"""
REWARD = REGULATOR.replace("minimize ", "maximize -")
# The cost is the same, but nothing proves the problem convex.
DISGUISED = REGULATOR.replace("u^2)", "u^2*(sin(x)^2 + cos(x)^2))")
OPTIMUM = math.tanh(1)


@pytest.fixture
def only(monkeypatch):
    """Leave these methods in the registry: names, or new methods."""

    def keep(*methods):
        kept = [METHODS[method] if isinstance(method, str) else method for method in methods]
        monkeypatch.setattr("ocdsl.methods.verification.METHODS", {method.name: method for method in kept})

    return keep


def stand_in(solve, **fields):
    return replace(METHODS["riccati"], name="other", fit=lambda model: None, solve=solve, **fields)


def off_by(shift, error=1e-6, **fields):
    def solve(model, options, run):
        right = METHODS["riccati"].solve(ocdsl.parse(REGULATOR).model, options, run)
        return replace(right, objective=right.objective + shift, error=error, feedback=None)

    return stand_in(solve, **fields)


REFERENCE = replace(off_by(0), name="reference")


@pytest.fixture
def command(tmp_path):
    def run(text, *flags):
        (tmp_path / "p.oc").write_text(text, encoding="utf-8")
        return CliRunner().invoke(app, ["verify", str(tmp_path / "p.oc"), *flags], catch_exceptions=False)

    return run


@pytest.mark.parametrize("text", [REGULATOR, REWARD])
@pytest.mark.parametrize(
    ("figure", "shift", "agree", "confirmed"),
    [
        ("optimum", 0, True, True),
        ("optimum", 1e-4, False, False),
        ("optimum", -1e-4, False, False),
        ("policy's cost", 1e-4, True, False),
        ("policy's cost", -1e-4, False, False),
        ("approximation", 1e-4, True, False),
        ("approximation", -1e-4, True, False),
    ],
)
def test_each_kind_of_figure_is_held_to_what_it_claims(only, text, figure, shift, agree, confirmed):
    only(REFERENCE, off_by(shift, figure=figure))
    verification = ocdsl.parse(text).verify()
    assert (verification.agree, verification.confirmed) == (agree, confirmed)
    assert bool(verification) == agree


@pytest.mark.parametrize(
    ("text", "shift", "agree"), [(DISGUISED, -0.1, True), (DISGUISED, 0.1, False), (REGULATOR, -0.1, False)]
)
def test_a_local_optimum_may_be_worse_unless_the_problem_is_convex(only, text, shift, agree):
    only("direct", off_by(shift))
    verification = ocdsl.parse(text).verify()
    assert verification["direct"].figure == ("local optimum" if text == DISGUISED else "optimum")
    assert verification.agree == agree
    assert ("direct is off by 0.1, as a local optimum may be." in verification.notes) == agree


@pytest.mark.parametrize(("errors", "agree"), [(3, True), (5, False)])
def test_a_sampling_error_is_a_standard_error(only, errors, agree):
    only(REFERENCE, off_by(errors * 0.01, error=0.01, random=True))
    assert ocdsl.parse(REGULATOR).verify().agree == agree


@pytest.mark.parametrize("text", [REGULATOR, REWARD])
def test_a_lone_method_is_caught_by_its_own_policy(only, text):
    def solve(model, options, run):
        right = METHODS["riccati"].solve(model, options, run)
        return replace(right, objective=right.objective + 0.01)

    only(stand_in(solve))
    verification = ocdsl.parse(text).verify()
    simulated = verification["other"].simulated
    assert abs(abs(simulated.objective) - OPTIMUM) < simulated.error < 1e-3
    assert not verification.agree
    assert verification.disagreements[0].startswith("the policy of other")


def test_an_objective_of_zero_is_confirmed_without_remark(only):
    only("riccati", "direct")
    verification = ocdsl.parse(REGULATOR.replace("x = 1", "x = 0")).verify()
    assert (verification.confirmed, verification.notes) == (True, [])


def test_a_wrong_method_exits_1_and_is_named(only, command):
    only(REFERENCE, off_by(0.01))
    result = command(REGULATOR)
    assert result.exit_code == 1
    assert "beats the optimum of other" in " ".join(result.stdout.split())
    assert json.loads(command(REGULATOR, "--json").stdout)["agree"] is False


def fail(model, options, run):
    raise ocdsl.SolveError("not converged", "it gave up")


def refuse(model, options, run):
    raise ocdsl.ProblemError("it needs too many points")


def crash(model, options, run):
    raise RuntimeError("singular")


def dawdle(model, options, run):
    for step in itertools.count():
        run.progress("counting", step, None)


@pytest.mark.parametrize(
    ("solve", "status"),
    [(fail, "not converged"), (refuse, "refused"), (crash, "crashed"), (dawdle, "out of time")],
)
def test_a_method_without_an_answer_is_only_a_row(only, command, solve, status):
    only(off_by(0), replace(stand_in(solve), name="weak"))
    result = command(REGULATOR, "--json", "--budget", "1")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["agree"], report["confirmed"]) == (0, True, False)
    assert [(r["method"], r["status"]) for r in report["results"]] == [("other", "solved"), ("weak", status)]
    assert report["conclusion"].startswith("Unconfirmed")


def test_time_that_others_leave_goes_to_a_method_that_ran_out(only, monkeypatch):
    clock = [0]
    monkeypatch.setattr("ocdsl.methods.verification.time", SimpleNamespace(monotonic=lambda: clock[0]))

    def slow(model, options, run):
        for step in range(40):
            clock[0] += 1
            run.progress("counting", step, 40)
        return REFERENCE.solve(model, options, run)

    only(stand_in(slow), REFERENCE, replace(REFERENCE, name="third"))
    assert ocdsl.parse(REGULATOR).verify(budget=100)["other"].seconds == 40
    assert ocdsl.parse(REGULATOR).verify(budget=50)["other"].outcome.status == "out of time"


def test_no_answer_exits_1(only, command):
    only(stand_in(fail))
    result = command(REGULATOR)
    assert result.exit_code == 1
    assert "No method gave an answer.\nother: it gave up" in result.stdout


def test_results_are_those_of_solve(only, command):
    only("riccati", "path_integral")
    report = json.loads(
        command("param a = 1" + REGULATOR.replace("x = 1", "x = a"), "--json", "--set", "a=2").stdout
    )
    (result,) = report["results"]
    assert result.keys() >= ocdsl.parse(REGULATOR).solve().to_dict().keys()
    assert result["objective"] == pytest.approx(4 * OPTIMUM)
    assert list(report["skipped"]) == ["path_integral"]


@pytest.mark.parametrize(
    "flags", [("--budget", "0"), ("--budget", "nan"), ("--seed", "-1"), ("--set", "b=1")]
)
def test_bad_flags_exit_2(command, flags):
    result = command(REGULATOR, *flags)
    assert (result.exit_code, result.stdout) == (2, "")


def test_a_problem_that_no_method_fits_exits_2(only, command):
    only("path_integral")
    result = command(REGULATOR)
    assert result.exit_code == 2
    assert "no method applies" in result.stderr
