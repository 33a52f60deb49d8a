"""KL control part by part, against published values, enumeration, and the method on joint states."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import ocdsl

HUNT = ocdsl.load(Path(__file__).parents[2] / "problems" / "stag_hunt.oc")
SMALL = {"side": 5, "moves": 3, "hares": [[1, 1], [1, 5], [5, 1], [5, 5]]}
TWO = HUNT.with_params(**SMALL, starts=[[1, 2], [3, 5]], stags=[[3, 3]])
FOUR = HUNT.with_params(**SMALL, starts=[[1, 2], [3, 5], [5, 2], [3, 1]], stags=[[2, 3], [4, 3]])

# Unlike parts, with costs and limits of their own, a late start and a reward.
MIXED = """
param lambda = 0.7
time t in 2..5
state ring in 0..3 periodic = 1, stock[2] in 0..2 = [0, 2]
noise turn ~ choice([-1, 0, 2], [0.2, 0.5, 0.3])
noise add[2] ~ bernoulli(0.2 + stock/5)
next(ring) = ring + turn
next(stock[i]) = mod(stock[i] + add[i], 3) for i in 1..2
require ring != 2 or t > 3
require final(stock[1] != stock[2])
maximize final(ring*sum(stock)) - total(lambda*kl(turn) + lambda*kl(add))
    - total(t*sum(add)/4 + abs(turn) + 1) + at(4, stock[2]) + initial(ring) + 2
"""


def at_price(problem, price):
    return problem.with_params(**{"lambda": price})


@pytest.mark.parametrize(
    ("price", "log_z", "stag"),
    [(10, 0.0597835845, 0.00270456562), (1, 3.282992352, 0.8728227915), (0.1, 93.14696962, 1)],
)
def test_two_hunters(price, log_z, stag):
    found = at_price(TWO, price).solve("kl", inference="exact")
    assert found.objective == pytest.approx(-price * log_z, rel=1e-8)
    assert list(found.terms.values())[2] == pytest.approx(-10 * stag, rel=1e-8)


@pytest.mark.parametrize(
    ("price", "log_z", "exact", "bp"),
    [
        (2, 1.646845773, [0.302024167, 0.19291649], [0.3031148903, 0.1927285894]),
        (1, 8.837628808, [0.9207272947, 0.4733779367], [0.828380975, 0.451066941]),
    ],
)
def test_four_hunters(price, log_z, exact, bp):
    best, rough = at_price(FOUR, price).solve(), at_price(FOUR, price).solve("kl", inference="bp")
    assert best.objective == pytest.approx(-price * log_z, rel=1e-8)
    for found, wanted in ((best, exact), (rough, bp)):
        on_stag = (found.diagnostics["end_values"]["cell"][:, 0] == [2, 3]).all(axis=1)
        assert found.diagnostics["end_marginals"][:2, on_stag].ravel() == pytest.approx(wanted, abs=1e-7)
    assert rough.notes
    assert abs(rough.objective - best.objective) <= rough.error
    gap = abs(rough.control["p(step)"] - best.control["p(step)"])
    assert (gap <= rough.control_error["p(step)"] + 1e-12).all()


def test_against_the_joint_states():
    problem = ocdsl.parse(MIXED)
    whole, apart = problem.solve(), problem.solve("kl", inference="exact")
    assert "inference" not in whole.diagnostics
    assert apart.objective == pytest.approx(whole.objective, abs=1e-11)
    # The share of each `kl` is the same, so the terms agree one by one.
    assert apart.terms == pytest.approx(whole.terms, abs=1e-10)
    for name in ("ring", "stock"):
        assert apart[name] == pytest.approx(whole[name], abs=1e-10)
        assert apart.sd[name] == pytest.approx(whole.sd[name], abs=1e-6)
    for t, x in [(2, [1, 0, 2]), (3, [0, 1, 1]), (4, [2, 2, 0])]:
        joint, law = whole.law(t, x).reshape(3, 2, 2), apart.law(t, x)
        assert law[0] == pytest.approx(joint.sum(axis=(1, 2)), abs=1e-10)
        assert law[2, :2] == pytest.approx(joint.sum(axis=(0, 1)), abs=1e-10)
        assert apart.value(t, x) == pytest.approx(whole.value(t, x), abs=1e-10)
    assert np.isnan(apart.law([3, 9], [[7, 0, 0], [0, 0, 0]])).all()


def test_ten_hunters_turn_from_hares_to_stags(tmp_path):
    rows = HUNT.sweep({"lambda": [10, 0.01]}).rows
    (_, hares, stags), (_, later_hares, later_stags) = (row.solution.terms.values() for row in rows)
    assert hares < 10 * stags
    assert (later_hares, later_stags) == pytest.approx((0, -50), abs=1e-9)
    found = rows[1].solution
    path = found.diagnostics["sampled_path"]["cell"]
    assert abs(np.diff(path, axis=0)).sum(axis=2).max() == 1
    assert (np.unique(path[-1], axis=0, return_counts=True)[1] == 2).all()
    found.save(tmp_path / "hunt.npz")
    assert ocdsl.load_solution(tmp_path / "hunt.npz").objective == found.objective
    copy = pickle.loads(pickle.dumps(found))
    assert copy.policy(0, path[0].ravel()) == pytest.approx(found.control["p(step)"])


def test_many_walkers_that_must_agree():
    """With two ends allowed, Z is a sum of two products."""
    found = ocdsl.parse("""
        param n = 80
        time t in 0..4
        state x[n] in 0..1 = 0
        noise flip[n] ~ bernoulli(0.3)
        next(x[a]) = mod(x[a] + flip[a], 2) for a in 1..n
        require final(x[a]) == final(x[a + 1]) for a in 1..n - 1
        minimize total(kl(flip))
    """).solve()
    odd = (1 - 0.4**4) / 2
    assert found.objective == pytest.approx(-np.log(odd**80 + (1 - odd) ** 80))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("abs(turn)", "ring*stock[1]*stock[2]", "ties the states together"),
        (" + lambda*kl(add)", "", "the law of 'add' is not chosen"),
        ("lambda = 0.7", "lambda = 0", "not a constant above 0"),
        ("periodic = 1", "periodic ~ choice([0, 1])", "is random"),
        ("0.5, 0.3]", "0.5, 0.3*ring]", "not a law"),
    ],
)
def test_refusals(old, new, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason):
        ocdsl.parse(MIXED.replace(old, new)).solve("kl", inference="bp")


@pytest.mark.parametrize("inference", ["exact", "bp"])
def test_an_end_out_of_reach(inference):
    with pytest.raises(ocdsl.SolveError, match="every path"):
        ocdsl.parse(MIXED + "require final(sum(stock) > ring + 4)").solve("kl", inference=inference)


def test_a_consensus_away_from_the_likeliest_value():
    """The cost is Σy² − (Σy)²/n, so Z is a convolution. From no messages, `bp` settles on the wrong mode."""
    found = ocdsl.parse("""
        param n = 25
        time t in 0..5
        state y[n] in -4..4 = 0
        noise d[n] ~ choice([-1, 0, 1])
        next(y) = clip(y + d, -4, 4)
        minimize total(kl(d)/5) + final(sum((y[a] - sum(y)/n)^2 for a in 1..n) - y[1])
    """).solve()
    y, step = np.arange(-4, 5), (np.eye(9, k=-1) + np.eye(9, k=1) + np.diag([2, *[1] * 7, 2])) / 3
    own = np.log(np.linalg.matrix_power(step, 5)[4]) - 5 * y**2
    sums = own + 5 * y
    for _ in range(24):
        shifted = [np.pad(sums + w, (k, 8 - k), constant_values=-np.inf) for k, w in enumerate(own)]
        sums = np.logaddexp.reduce(shifted)
    wanted = -np.logaddexp.reduce(sums + np.arange(-100, 101) ** 2 / 5) / 5
    assert abs(found.objective - wanted) <= found.error < 0.05
