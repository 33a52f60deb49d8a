"""Value and policy iteration, against published values and against trying every policy."""

import itertools

import numpy as np
import pytest

import ocdsl

pytestmark = pytest.mark.parametrize("method", ["value_iteration", "policy_iteration"])

SEEDS = 10
TABLES = (
    "param P = 0, C = 0, n = 2, m = 2, g = 0.9; time t in 0..inf; state s in 1..n = 1; control a in 1..m; "
    "noise w ~ choice([k for k in 1..n], P[s, a]); next(s) = w; "
)


def parsed(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


def tabled(rest, chances, costs, **params):
    return parsed(TABLES + rest, P=chances, C=costs, n=len(costs), m=len(costs[0]), **params)


def test_published_values(method):
    chances = np.swapaxes([[[0.5, 0.5], [0.8, 0.2]], [[0, 1], [0.1, 0.9]]], 0, 1)
    solution = tabled("maximize total(g^t*C[s, a])", chances, [[5, 10], [-1, 2]], g=0.99).solve(method)
    assert solution.value(7, [1, 2]) == pytest.approx([392.299107, 386.160714], abs=solution.error + 1e-6)
    forest = np.swapaxes([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3], 0, 1)
    solution = tabled("maximize total(g^t*C[s, a])", forest, [[0, 0], [0, 1], [4, 2]]).solve(method)
    assert solution.table["(value)"] == pytest.approx([26.244, 29.484, 33.484], abs=solution.error + 1e-12)


@pytest.mark.parametrize(
    ("name", "params", "exact"),
    [
        ("dyna_maze", {}, 0.95**13),
        ("two_wells_mdp", {}, 9.973750325),
        ("two_wells_mdp", {"gamma": 0.99}, 135.9483874),
        ("two_wells_mdp", {"gamma": 0.999}, 1915.480808),
        ("three_criteria", {}, 59.049),
        ("three_criteria", {"gamma": 0.2}, 0.1),
    ],
)
def test_the_lectures_problems(problems, method, name, params, exact):
    solution = ocdsl.load(problems / f"{name}.oc", **params).solve(method)
    assert abs(solution.objective - exact) <= solution.error + 1e-9 * exact < 1.1e-6 * exact


def test_each_criterion_picks_another_chain(problems, method):
    text = (problems / "three_criteria.oc").read_text()
    lasting = ocdsl.parse(text.replace("total(gamma^t*reward)", "average(reward)")).solve(method)
    brief = ocdsl.parse(text.replace("0..inf", "0..5").replace("gamma^t*", "")).solve()
    assert (brief.objective, lasting.objective) == pytest.approx((6, 11))
    assert [s.control["choice"] for s in (brief, ocdsl.parse(text).solve(method), lasting)] == [1, 2, 3]


def limit(chances, costs):
    """The total after very many steps, and the average."""
    size = len(costs)
    lazy = np.block([[(np.eye(size) + chances) / 2, costs[:, None] / 2], [np.zeros(size), 1]])
    far = np.linalg.matrix_power(lazy, 2**20)
    return far[:size, -1], far[:size, :size] @ costs


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("criterion", ["discounted", "total", "average"])
def test_sparse_random_models_against_every_policy(method, criterion, compiled, monkeypatch):
    """Most have several recurrent classes, periods, or loops that cost nothing."""
    monkeypatch.setattr("ocdsl.methods.discrete.mdp._SMALL_STATES", 0 if compiled else 600)
    rest = {
        "discounted": "stop when s == 5; minimize total(g^t*C[s, a]) + final(3*g^t)",
        "total": "stop when s == 5; minimize total(C[s, a]) + final(-3)",
        "average": "minimize average(C[s, a]) + average(s)",
    }[criterion]
    for seed in range(SEEDS * compiled, SEEDS * (compiled + 1)):
        rng = np.random.default_rng(seed)
        chances = rng.multinomial(2 if seed % 3 else 1, [0.2] * 5, (5, 2)) / (2 if seed % 3 else 1)
        costs = rng.choice([0, 0, 1, 2.5, -1 if seed % 2 else 4], (5, 2))
        values = []
        for policy in itertools.product((0, 1), repeat=5):
            moves, paid = chances[range(5), policy], costs[range(5), policy]
            if criterion == "average":
                values.append(limit(moves, paid + np.arange(1, 6))[1])
                continue
            moves[4], paid[4] = 0, 3 if criterion == "discounted" else -3
            values.append(limit(moves * (0.9 if criterion == "discounted" else 1), paid)[0])
        exact = np.min(values, axis=0)
        problem = tabled(rest, chances, costs)
        if abs(exact[0]) > 1000:
            with pytest.raises(ocdsl.SolveError) as failure:
                problem.solve(method)
            assert failure.value.status == ("unbounded" if exact[0] < 0 else "infinite"), seed
            continue
        solution = problem.solve(method)
        assert abs(solution.objective - exact[0]) <= solution.error + 1e-9, seed
        followed = np.nan_to_num(solution.table["a"] - 1).astype(int) @ 2 ** np.arange(4, -1, -1)
        assert values[followed][0] == pytest.approx(exact[0], abs=1e-4), seed


def test_cliff_walking_where_some_policies_never_end(method):
    solution = parsed(
        "param dx = [0, 1, 0, -1], dy = [1, 0, -1, 0]; time t in 0..inf; "
        "state x in 0..11 = 0, y in 0..3 = 0; control a in 1..4; "
        "let p = clip(x + dx[a], 0, 11), q = clip(y + dy[a], 0, 3), fall = q == 0 and 0 < p < 11; "
        "next(x) = 0 if fall else p; next(y) = q; stop when x == 11 and y == 0; "
        "maximize -total(1) - total(99*fall)"
    ).solve(method)
    assert (solution.objective, *solution.terms.values()) == pytest.approx((-13, -13, 0))
    assert (len(solution.t), solution["x"][-1]) == (14, 11)


def test_nothing_to_gain_and_too_few_iterations(problems, method):
    assert (
        tabled("maximize total(g^t*C[s, a])", np.full((2, 2, 2), 0.5), np.zeros((2, 2)))
        .solve(method)
        .objective
        == 0
    )
    with pytest.raises(ocdsl.SolveError, match="after 2 iterations"):
        ocdsl.load(problems / "two_wells_mdp.oc", gamma=0.999).solve(method, iterations=2)


def test_a_long_chain_needs_no_square_array(method):
    solution = parsed(
        "param n = 10^6; time t in 0..inf; state k in 0..n = n; control hard in 0..1; "
        "noise w ~ bernoulli(0.5 + 0.4*hard); next(k) = k - w; stop when k == 0; minimize total(1 + hard/2)"
    ).solve(method)
    assert abs(solution.objective - 1.5e6 / 0.9) <= solution.error < 2


def test_classes_with_equal_averages_do_not_make_it_cycle(method, monkeypatch):
    rng = np.random.default_rng(270)
    size = int(rng.integers(3, 40))
    chances = rng.multinomial(1, [1 / size] * size, (size, 2))
    costs = rng.choice([0, 0, 1, 2.5, 4], (size, 2)) + np.arange(1, size + 1)[:, None]
    problem = tabled("minimize average(C[s, a])", chances, costs)
    dense = problem.solve(method)
    monkeypatch.setattr("ocdsl.methods.discrete.mdp._SMALL_STATES", 0)
    assert problem.solve(method).objective == pytest.approx(dense.objective, rel=2e-6)


def test_a_fair_walk_that_mixes_slowly(method):
    """Its time to an end is k(n - k), and sweeps alone would never get there."""
    solution = parsed(
        "param n = 20000; time t in 0..inf; state k in 0..n = n/4; noise w ~ choice([-1, 1]); "
        "control idle in 0..1; next(k) = k + w*(1 - idle); stop when k == 0 or k == n; minimize total(1)"
    ).solve(method)
    assert abs(solution.objective - 5000 * 15000) <= solution.error < 75
