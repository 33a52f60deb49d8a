"""What users rely on beyond the numbers: refusals, failures, seeds and names."""

import subprocess
import sys

import numpy as np
import pytest

import ocdsl
from ocdsl_codegen.compiler import compilations

HEAD = "time t in [0, 1]\nstate x = 0.5\ncontrol u\nnoise W\ndx = u*dt + dW\n"
EFFORT = "minimize integral(u^2/2)"


def solve(text, **options):
    return ocdsl.parse(text).solve("path_integral", **{"seed": 1, "samples": 20_000} | options)


@pytest.mark.parametrize(
    ("text", "line", "reason"),
    [
        (HEAD.replace("control u", "control u in [-1, 1]") + EFFORT, 3, "bounded"),
        (HEAD.replace("= 0.5", "= free") + EFFORT, 2, "free"),
        (HEAD.replace("[0, 1]", "[0, inf]") + EFFORT, 1, "infinite"),
        (HEAD + f"require integral(x^2) <= 1\n{EFFORT}", 6, "integral"),
        (HEAD + f"require final(x) >= at(0.5, x)\n{EFFORT}", 6, "different times"),
        (HEAD + f"require final(x) == 0 or final(x) > 1\n{EFFORT}", 6, "alternatives"),
        (HEAD + f"require final(x) == 1\nstop when x > 1\n{EFFORT}", 6, "width"),
        (HEAD + f"require final(y) == 1\nstate y = 0\ny' = 1\n{EFFORT}", 6, "no noise reaches"),
        (HEAD + f"observe [1] ~ normal(x, 1) at [0.5]\n{EFFORT}", 6, "observations"),
        (
            "time t in [0, 1]\nstate x[2] = 0\ncontrol u[2]\nnoise W[2] ~ wiener([1, 0])\ndx = u*dt + dW\n"
            "minimize integral(u @ u)",
            5,
            r"x\[2\]",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(text, line, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason) as refusal:
        solve(text)
    assert refusal.value.diagnostics[0].span.line == line


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        (f"{EFFORT} + final(100*(x - 9)^2)", "weights collapsed", "count for only"),
        (f"require final(x) > 20\n{EFFORT}", "weights collapsed", "none of the"),
        (f"{EFFORT} + final(sqrt(x - 20))", "weights collapsed", r"'sqrt\(x - 20\)' \(line 6\) is undefined"),
        (f"{EFFORT} - final(inf if x > 1 else 0)", "unbounded", "minus infinity"),
        (f"require x > 1\n{EFFORT}", "infeasible", "line 6"),
    ],
)
def test_no_number_is_given_without_paths_to_back_it(text, status, message):
    with pytest.raises(ocdsl.SolveError, match=message) as failure:
        solve(HEAD + text, guide="none")
    assert failure.value.status == status
    assert failure.value.solution is None


def test_a_start_whose_weights_collapse_is_not_averaged_away(monkeypatch):
    monkeypatch.setattr("ocdsl.methods.sampling.samplers._TOP_UP_WORK", 1e9)
    with pytest.raises(ocdsl.SolveError, match="random starts"):
        solve(
            HEAD.replace("= 0.5", "~ choice([0, 30], [0.97, 0.03])") + f"{EFFORT} + final(x^2)", guide="none"
        )


def test_infinite_and_undefined_costs_have_no_weight_and_nan_is_named():
    solution = solve(
        HEAD + f"{EFFORT} + final(inf if x > 1 else 1 + log(x) - log(x))", samples=10**5, guide="none"
    )
    assert solution.objective == pytest.approx(1 - np.log(0.382925), abs=3 * solution.error)
    assert solution.diagnostics["nan_paths"] == pytest.approx(30854, abs=500)
    assert "'log(x)' (line 6)" in solution.notes[0]


def test_nan_in_the_dynamics_is_named_and_a_wall_prevents_it():
    text = HEAD + f"state y = 0\ny' = 1 + sqrt(x)\n{EFFORT}"
    assert "'sqrt(x)' (line 7)" in solve(text, steps=64).notes[0]
    assert solve(text + "\nrequire x > 0", steps=64).notes == ()


def test_a_wall_at_the_very_end_counts():
    solution = solve(HEAD + f"require t < 1 or x > 0.5\n{EFFORT}")
    assert solution.objective == pytest.approx(np.log(2), abs=3 * solution.error)


def test_a_start_that_has_already_stopped_pays_only_its_end_cost():
    solution = solve(HEAD + "stop when x > 0\nminimize integral(u^2/2 + 1) + final(x + t)")
    assert (solution.objective, solution.control["u"]) == pytest.approx((0.5, 0), abs=1e-12)


def test_a_noise_free_stop_is_placed_within_its_step():
    text = (
        HEAD
        + "state y = 0\ny' = 1\nstop when y >= 0.4321\nminimize integral(u^2/2 + 1) + final(t) + at(0.9, 7)"
    )
    assert solve(text).objective == pytest.approx(2 * 0.4321, abs=1e-4)


def test_an_endless_cost_that_never_settles_is_no_answer():
    text = (
        HEAD.replace("[0, 1]", "[0, inf]")
        + "state y = 0\ny' = 0\nstop when y > 1\nminimize integral(u^2/2 + 1)"
    )
    with pytest.raises(ocdsl.SolveError, match="horizon"):
        solve(text, samples=100)


@pytest.mark.parametrize(("start", "rate"), [(1e8, 0), (0, 1e8)])
def test_offsets_that_single_precision_cannot_carry(start, rate):
    text = HEAD.replace("0.5", str(start)) + f"minimize integral(u^2/2 + {rate}) + final((x - {start})^2)"
    with pytest.raises(ocdsl.SolveError, match="use float64"):
        solve(text, precision="float32", steps=64)
    assert solve(text, steps=64).objective - rate == pytest.approx(np.log(3) / 2, abs=0.02)


def test_a_tolerance_that_is_not_met():
    text = HEAD + f"{EFFORT} + final(x^2)"
    with pytest.raises(ocdsl.SolveError, match="given samples") as failure:
        solve(text, tol=1e-4)
    assert failure.value.solution.error > 1e-3
    assert "given steps" in solve(HEAD + "minimize integral(u^2/2 + 9*x^2)", samples=None, steps=4).notes[0]


def test_a_reward_and_a_scaled_cost_give_the_same_control():
    cost = solve(HEAD + f"{EFFORT} + final(x^2)")
    for objective, factor in [("maximize -{}", -1), ("minimize 1e10*{}", 1e10), ("minimize 1e-10*{}", 1e-10)]:
        other = solve(HEAD + objective.format("(integral(u^2/2) + final(x^2))"))
        assert other.objective == pytest.approx(factor * cost.objective, rel=1e-9)
        assert other.error == pytest.approx(abs(factor) * cost.error, rel=1e-6)
        assert other.control["u"] == pytest.approx(cost.control["u"], rel=1e-9)


def test_one_seed_gives_one_answer_on_any_number_of_threads():
    text = HEAD + f"{EFFORT} + final(x^2)"
    first, *others = (solve(text, seed=2**64 - 1, samples=30_001, threads=n).to_dict() for n in (1, 2, 5))
    assert first["diagnostics"]["samples"] == 30_001
    assert others == [first, first]
    assert solve(text, seed=2, samples=30_001).objective != first["objective"]


def test_names_do_not_matter_and_new_params_compile_nothing():
    text = """
        param {0} = 2, {1} = 0.5, {2} = 1
        time {3} in [0, {2}]
        let {9}({4}) = -2*{4}
        state {4} in [{9}(2), inf] = {9}({1})
        control {5}
        noise {6} ~ wiener({1})
        let {7} = {4}^2
        let {8} = {5}^2
        d{4} = {5}*dt + d{6}
        minimize integral({8}/2) + final({0}*{7})
    """
    plain = ocdsl.parse(text.format(*"abTtxuWeqf"))
    expected = plain.solve("path_integral", seed=1, samples=1000).objective
    odd = ocdsl.parse(text.format("lambda", "lambda_", "gamma", "beta", "E", "I", "N", "S", "int", "np"))
    assert odd.solve("path_integral", seed=1, samples=1000).objective == expected
    before = len(compilations)
    for params in ({"a": 0}, {"a": 3, "b": 0.3, "T": 2}):
        assert plain.with_params(**params).solve("path_integral", seed=1, samples=999).objective != expected
    assert compilations[before:] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from Linux")
def test_a_hundred_million_paths_fit_in_little_memory():
    code = f"""
import ocdsl
solution = ocdsl.parse({HEAD + EFFORT + " + final(x^2)"!r}).solve("path_integral", samples=10**8, steps=2)
print(solution.objective, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    objective, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", code]).split())
    assert objective == pytest.approx(1 / 12 + np.log(3) / 2, abs=5e-4)
    assert kilobytes < 500_000
