"""The learners, against published values, closed forms and the exact methods."""

import numpy as np
import pytest

import ocdsl

METHODS = ["monte_carlo", "td", "actor_critic", "q_learning", "dyna", "prioritized_sweeping"]
BRIEF = {"seed": 1, "checkpoints": 1, "runs": 3}
TABLES = (
    "param P = 0, R = 0, n = 2, g = 0.9; time t in 0..inf; state s in 1..n = 1; control a in 1..2; "
    "noise w ~ choice([k for k in 1..n], P[s, a]); next(s) = w; "
)
TWO = {"P": np.swapaxes([[[0.5, 0.5], [0.8, 0.2]], [[0, 1], [0.1, 0.9]]], 0, 1), "R": [[5, 10], [-1, 2]]}
FOREST = {
    "P": np.swapaxes([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3], 0, 1),
    "R": [[0, 0], [0, 1], [4, 2]],
}
CLIFF = (
    "param dx = [0, 1, 0, -1], dy = [1, 0, -1, 0]; time t in 0..inf; "
    "state x in 0..11 = 0, y in 0..3 = 0; control a in 1..4; "
    "let p = clip(x + dx[a], 0, 11), q = clip(y + dy[a], 0, 3), fall = q == 0 and 0 < p < 11; "
    "next(x) = 0 if fall else p; next(y) = q; stop when x == 11 and y == 0; "
    "maximize -total(1) - total(99*fall)"
)
CHAIN = (
    "param P = [[0.1, 0.9, 0], [0, 0.2, 0.8], [0.7, 0, 0.3]]; time t in 0..inf; state s in 1..3 = 1; "
    "noise w ~ choice([1, 2, 3], P[s]); next(s) = w; maximize total(0.9^t*(s - 1)); "
)
CHAIN_VALUES = [9.913146467, 11.13699171, 11.29490722]


def parsed(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


@pytest.fixture(autouse=True)
def short_paths(monkeypatch):
    """Following an endless path takes longer than learning does."""
    monkeypatch.setattr("ocdsl.methods.discrete.answer._SHOWN_STEPS", 3)


@pytest.mark.parametrize("method", METHODS)
def test_defaults_reach_the_textbooks_optima(problems, method):
    two = parsed(TABLES + "maximize total(g^t*R[s, a])", g=0.99, **TWO).solve(method, **BRIEF)
    assert two.value(0, [1, 2]) == pytest.approx([392.299107, 386.160714])
    assert two.table["(estimate)"] == pytest.approx([392.299107, 386.160714], rel=0.02)
    forest = parsed(TABLES + "maximize total(g^t*R[s, a])", n=3, **FOREST).solve(method, **BRIEF)
    assert forest.table["(value)"] == pytest.approx([26.244, 29.484, 33.484])
    for problem, exact in [
        (ocdsl.load(problems / "inventory.oc"), 3.7),
        (ocdsl.load(problems / "shortest_path.oc"), 11),
        (ocdsl.load(problems / "dyna_maze.oc"), 0.95**13),
        (parsed(CLIFF), -13),
    ]:
        solution = problem.solve(method, **BRIEF)
        figures = solution.diagnostics
        assert [solution.objective, figures["optimum"], sum(solution.terms.values())] == pytest.approx(
            [exact] * 3
        )
        assert figures["estimate"] == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize(("planning", "episode", "slack"), [(0, 25, 5), (5, 5, 1), (50, 3, 1)])
def test_the_curves_of_suttons_maze(problems, planning, episode, slack):
    options = {"alpha": 0.1, "epsilon": 0.1, "episodes": 50, "runs": 200, "seed": 1}
    solution = ocdsl.load(problems / "dyna_maze.oc").solve("dyna", planning=planning, **options)
    lengths = solution.diagnostics["learning"]["length"]
    steps = lengths.mean(axis=0)
    assert steps[0] == pytest.approx(868.7, abs=4 * lengths[:, 0].std() / 200**0.5)
    assert abs((steps < 25).argmax() + 1 - episode) <= slack
    assert 16.5 < steps[40:].mean() < 18.5


def test_optimism_makes_whiteheads_chain_polynomial(problems):
    problem = ocdsl.load(problems / "whitehead_chain.oc", n=10)
    blind, hopeful = (
        problem.solve(exploration=kind, episodes=1, runs=100, seed=1).diagnostics["learning"]["length"]
        for kind in ("epsilon_greedy", "optimistic")
    )
    assert blind.mean() == pytest.approx(2**11 - 2, rel=0.4)
    assert hopeful.mean() < 10**2


def test_planning_saves_steps_and_priorities_save_backups(problems):
    problem, needed = ocdsl.load(problems / "large_maze.oc", n=9), []
    for method in ("q_learning", "dyna", "prioritized_sweeping"):
        options = {"exploration": "optimistic", "steps": 20_000, "checkpoints": 20, "runs": 1, "seed": 1}
        figures = problem.solve(method, **options).diagnostics
        curves = figures["learning"]
        done = np.flatnonzero(np.isclose(curves["objective"][0], 0.99**15))[0]
        needed.append((curves["steps"][0, done], curves["backups"][0, done]))
    assert needed[0][0] > max(needed[1][0], needed[2][0])
    assert needed[1][1] > needed[2][1]


@pytest.mark.parametrize("fading", [0, 0.5, 1])
def test_td_predicts_a_chain(fading):
    problem = parsed(CHAIN + f"solve with td(lambda = {fading}, alpha = 0.1, decay = 100)")
    solution = problem.solve(steps=10**6 if fading < 1 else 10**5, runs=1, seed=1)
    assert solution.table["(value)"] == pytest.approx(CHAIN_VALUES)
    assert solution.table["(estimate)"] == pytest.approx(CHAIN_VALUES, abs=0.03 if fading < 1 else 0.3)


def test_traces_fade_by_gamma_times_lambda():
    """One episode along a corridor, with a reward of 1 at its end."""
    problem = parsed(
        "time t in 0..inf; state x in 0..3 = 0; next(x) = min(x + 1, 3); stop when x == 3; "
        "maximize total(0.9^t*(x == 2)); solve with td(lambda = 0.1)"
    )
    solution = problem.solve(lambda_=0.5, alpha=0.2, episodes=1, runs=1)
    assert solution.table["(estimate)"][:3] == pytest.approx([0.2 * 0.45**2, 0.2 * 0.45, 0.2])


def test_rewards_are_sampled_and_starts_are_drawn():
    problem = parsed(
        "time t in 3..4; state x in 0..1 ~ bernoulli(0.25); noise w ~ choice([0, 10], [0.9, 0.1]); "
        "next(x) = x; maximize total(w) + initial(x) + final(2*x) + 100"
    )
    solution = problem.solve("monte_carlo", episodes=1000, runs=4, seed=1)
    totals, counts = np.unique(solution.diagnostics["learning"]["cost"].round(9), return_counts=True)
    assert totals.tolist() == [100, 103, 110, 113]
    assert counts / 4000 == pytest.approx([0.675, 0.225, 0.075, 0.025], abs=0.03)
    assert solution.objective == pytest.approx(101.75)
    assert solution.diagnostics["estimate"] == pytest.approx(totals @ counts / 4000, abs=0.1)


@pytest.mark.parametrize(
    "text",
    [
        # Controls that stop, a late and random start, and costs that change with the time.
        "time t in 2..6; state offer in 0..3 ~ binomial(3, 0.4); control sell in {0, 1}; "
        "noise w ~ binomial(3, 0.5); next(offer) = w; stop when sell == 1; "
        "maximize final(0.97^t*offer) - total(0.01*t*w)",
        # A free start, a waypoint, and an end that rules out earlier controls.
        "time t in 0..4; state x in 0..6 = free; control u in -1..2; noise w ~ bernoulli(0.3); "
        "next(x) = x + u - w; require final(x) >= 4; "
        "minimize initial(x) + total(0.8^t*u^2) + at(2, (x - 2)^2)",
        # Staking nothing for ever ties with the best stake, unless there is some impatience.
        "time t in 0..inf; state c in 0..4 = 1; control b in 0..2; noise w ~ bernoulli(0.4); "
        "require b <= min(c, 4 - c); next(c) = c + b*(2*w - 1); stop when c == 0 or c == 4; "
        "maximize final(c == 4)",
    ],
)
@pytest.mark.parametrize("method", ["monte_carlo", "q_learning", "prioritized_sweeping"])
def test_against_the_exact_methods(text, method):
    problem = parsed(text)
    exact, learned = problem.solve(), problem.solve(method, **BRIEF)
    assert learned.objective == pytest.approx(exact.objective)
    assert learned.terms == pytest.approx(exact.terms)
    assert learned.diagnostics["estimate"] == pytest.approx(exact.objective, rel=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_an_average_is_learned_or_refused(method):
    problem = parsed(TABLES + "maximize average(R[s, a])", **TWO)
    if method in ("monte_carlo", "prioritized_sweeping"):
        with pytest.raises(ocdsl.ProblemError, match="this is an average"):
            problem.solve(method)
        return
    solution = problem.solve(method, **BRIEF)
    assert solution.objective == pytest.approx(35 / 9)
    assert solution.diagnostics["estimate"] == pytest.approx(35 / 9, rel=0.03)


@pytest.mark.parametrize("method", ["monte_carlo", "td"])
def test_a_given_policy_is_evaluated(method):
    text = TABLES + "maximize total(g^t*R[s, a])"
    given = parsed(text.replace("maximize", "minimize"), **TWO).solve()
    states, controls = np.arange(2), given.table["a"].astype(int) - 1
    exact = np.linalg.solve(
        np.eye(2) - 0.9 * TWO["P"][states, controls], np.array(TWO["R"])[states, controls]
    )
    solution = parsed(text, **TWO).solve(method, start=given, steps=300_000, **BRIEF)
    assert solution.objective == pytest.approx(exact[0])
    assert solution.table["(estimate)"] == pytest.approx(exact, rel=0.03)
    assert solution.diagnostics["optimum"] > solution.objective + 1
    with pytest.raises(ocdsl.SolveError, match="not allowed"):
        parsed(text + f"; require a != {controls[0] + 1}", **TWO).solve(method, start=given)


def test_a_poor_policy_is_reported_at_its_own_value(problems):
    solution = ocdsl.load(problems / "dyna_maze.oc").solve("q_learning", episodes=2, **BRIEF)
    assert solution.objective == pytest.approx(0, abs=1e-9)
    assert "misses the optimum by 0.513" in solution.notes[0]
    with pytest.raises(ocdsl.SolveError, match="surely stops"):
        parsed(CLIFF).solve("q_learning", steps=10, **BRIEF)


@pytest.mark.parametrize("method", METHODS)
def test_runs_depend_on_the_seed_alone(problems, method):
    problem = ocdsl.load(problems / "inventory.oc")
    one, other, third = (
        problem.solve(method, steps=3000, **options).diagnostics["learning"]["cost"][:2]
        for options in (
            {"seed": 5, "runs": 2, "threads": 1, "checkpoints": 1},
            {"seed": 5, "runs": 4, "threads": 3, "checkpoints": 7},
            BRIEF,
        )
    )
    np.testing.assert_array_equal(one, other)
    assert not np.array_equal(one, third, equal_nan=True)


def test_curves_are_saved_and_drawn(problems, tmp_path):
    solution = ocdsl.load(problems / "whitehead_chain.oc").solve(seed=1)
    solution.save(tmp_path / "run.npz")
    loaded = ocdsl.load_solution(tmp_path / "run.npz")
    assert loaded.diagnostics["learning"]["objective"][:, -1] == pytest.approx([0.95**11] * 8)
    assert loaded.plot(tmp_path / "run.svg").axes[-1].get_ylabel() == "policy's exact value"


@pytest.mark.parametrize("option", ["alpha", "epsilon", "lambda", "discount"])
def test_a_fraction_above_one_is_refused(option):
    with pytest.raises(ocdsl.ProblemError, match=f"'{option}' cannot be 2; give at most 1"):
        parsed(CHAIN).solve("td", **{option: 2})


def test_problems_with_no_answer_or_too_large_a_simulator():
    text = "time t in 0..2; state x in 0..9 = 0; control u in 0..1; next(x) = x + u; minimize total(u); "
    with pytest.raises(ocdsl.SolveError) as failure:
        parsed(text + "require final(x) == 5").solve("q_learning")
    assert failure.value.status == "infeasible"
    with pytest.raises(ocdsl.ProblemError, match=r"6e\+07 transitions"):
        parsed(text.replace("0..9", "0..9999999")).solve("q_learning")
