"""Unknowns with finite controls and noises, against published values and a search over whole histories."""

import itertools
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

import ocdsl
from ocdsl.methods.belief import listed

BANDIT = "param k = 2, T = 4; time t in 0..T; control arm in 1..k; "
FLAT = BANDIT + "unknown p[k] ~ beta(1, 1); "
PULL = "noise win ~ bernoulli(p[arm]); "

ODD = "state odd in 0..1 = 0; next(odd) = 1 - odd; "  # it keeps a bandit off the blocks

# By n1 w1 n2 w2, from Kappen's lectures.
TABLE = {"0000": 41 / 18, "1100": 73 / 36, "0011": 73 / 36, "1000": 55 / 36, "1111": 25 / 18, "1010": 13 / 18}
TABLE |= {
    "2100": 13 / 12,
    "0022": 1.5,
    "1011": 4 / 3,
    "0032": 0.6,
    "2011": 2 / 3,
    "1122": 0.75,
    "1020": 1 / 3,
}


def parsed(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


def betas(*priors):
    """Gauss's rule for each beta prior, which is exact for the polynomials that a few pulls give."""
    nodes, weights = np.polynomial.legendre.leggauss(7)
    nodes = (nodes + 1) / 2
    return joint(*(zip(nodes, weights / 2 * stats.beta(*prior).pdf(nodes), strict=True) for prior in priors))


def joint(*priors):
    return {tuple(v for v, _ in case): np.prod([w for _, w in case]) for case in itertools.product(*priors)}


def searched(prior, controls, step, steps, x=None, final=lambda x, p: 0):
    """The most reward, with no belief state. `step` lists (chance, what is seen, next state, reward)."""

    def value(t, x, weights):
        if t == steps:
            return sum(weight * final(x, p) for p, weight in weights.items())
        best = -np.inf
        for u in controls:
            total, later = 0, defaultdict(lambda: defaultdict(float))
            for p, weight in weights.items():
                for chance, seen, y, reward in (o for o in step(t, x, u, p) if o[0] > 0):
                    total += weight * chance * reward
                    later[seen, y][p] += weight * chance
            best = max(best, total + sum(value(t + 1, y, w) for (_, y), w in later.items() if y != "stop"))
        return best

    return value(0, x, prior)


def pull(chance, reward=lambda t, x, u, p, w: w, move=lambda x, u, w: x):
    return lambda t, x, u, p: [
        (chance(u, p) if w else 1 - chance(u, p), w, move(x, u, w), reward(t, x, u, p, w)) for w in (0, 1)
    ]


def own(u, p):
    return p[u - 1]


def test_the_bandit_table(problems):
    problem = ocdsl.load(problems / "bandit.oc")
    solution = problem.solve()
    assert problem.states == solution.states == ("p_trials", "p_successes")
    for key, value in TABLE.items():
        n1, w1, n2, w2 = map(int, key)
        assert solution.value(n1 + n2, [n1, n2, w1, w2]) == pytest.approx(value, abs=1e-13)
    assert solution.policy(1, [[1, 0, 1, 0], [1, 0, 0, 0], [0, 1, 0, 1], [0, 1, 0, 0]]).ravel().tolist() == [
        1,
        2,
        2,
        1,
    ]
    assert solution.diagnostics["ties"] == ["arm = 1", "arm = 2"]
    assert solution["p_successes"][-1].sum() == pytest.approx(41 / 18)
    assert np.isnan(solution.value(1, [1, 0, 2, 0]))


@pytest.mark.parametrize(
    ("k", "pulls", "value"),
    [(2, 10, 6.021785714), (2, 60, 38.56234325), (3, 10, 6.409642857), (3, 20, 13.46583096)],
)
def test_longer_bandits(problems, k, pulls, value):
    solution = ocdsl.load(problems / "bandit.oc", k=k, pulls=pulls).solve()
    assert solution.objective == pytest.approx(value, abs=1e-8)
    assert solution["p_successes"][-1].sum() == pytest.approx(value, abs=1e-8)


TWO, COIN = betas((1, 1), (1, 1)), [(0.2, 0.3), (0.7, 0.7)]
CASES = {
    "priors differ": (
        BANDIT + "unknown p[k] ~ beta([1, 2], [1, 3]); " + PULL + "maximize total(win)",
        0,
        lambda: searched(betas((1, 1), (2, 3)), (1, 2), pull(own), 4),
    ),
    "one prize differs once": (
        FLAT + PULL + "maximize total(win * (3 if t == 2 and arm == 2 else 1))",
        0,
        lambda: searched(TWO, (1, 2), pull(own, lambda t, x, u, p, w: w * (3 if t == 2 == u else 1)), 4),
    ),
    "two of three alike": (
        FLAT.replace("k = 2, T = 4", "k = 3, T = 3, prize = [1, 1.1, 1]")
        + PULL
        + "maximize total(prize[arm]*p[arm])",
        1,
        lambda: searched(
            betas(*[(1, 1)] * 3), (1, 2, 3), pull(own, lambda t, x, u, p, w: w * (1.1 if u == 2 else 1)), 3
        ),
    ),
    "a safe arm, scalars and losses": (
        "time t in 2..6; unknown a ~ uniform(0, 1); unknown b ~ uniform(0, 1); control arm in 1..3; "
        "noise loss ~ bernoulli(1 - a if arm == 1 else 1 - b if arm == 2 else 0.45); "
        "maximize total(0.9^t*(1 - loss))",
        1,
        lambda: searched(
            TWO, (1, 2, 3), pull(lambda u, p: (*p, 0.55)[u - 1], lambda t, x, u, p, w: 0.9 ** (t + 2) * w), 4
        ),
    ),
    "a price for switching": (
        FLAT + PULL + "state last in 0..k = 0; next(last) = arm; maximize total(win - 0.1*(arm != last))",
        1,
        lambda: searched(
            TWO, (1, 2), pull(own, lambda t, x, u, p, w: w - 0.1 * (u != x), lambda x, u, w: u), 4
        ),
    ),
    "wealth, a stop and a constraint": (
        FLAT + PULL + "state c = 1; next(c) = c + 2*win - 1; stop when c <= 0; require arm == 1 or c < 3; "
        "maximize final(sqrt(c))",
        0,
        lambda: searched(
            TWO,
            (1, 2),
            pull(
                own,
                lambda t, x, u, p, w: -np.inf if u == 2 and x >= 3 else 0,
                lambda x, u, w: x + 2 * w - 1 or "stop",
            ),
            4,
            1,
            lambda x, p: x**0.5,
        ),
    ),
    "batches": (
        FLAT.replace("T = 4", "T = 2")
        + "control n in 0..3; noise wins ~ binomial(n, p[arm]); maximize total(wins - 0.52*n)",
        1,
        lambda: searched(
            TWO,
            list(itertools.product((1, 2), range(4))),
            lambda t, x, u, p: [
                (
                    np.prod([p[u[0] - 1] if w else 1 - p[u[0] - 1] for w in ws]),
                    sum(ws),
                    x,
                    sum(ws) - 0.52 * u[1],
                )
                for ws in itertools.product((0, 1), repeat=u[1])
            ],
            2,
        ),
    ),
    "a square in the cost": (
        FLAT + PULL + "maximize total(win*p[arm]^2) - final(p[1]^2*p[2]^2)",
        1,
        lambda: searched(
            TWO,
            (1, 2),
            pull(own, lambda t, x, u, p, w: w * own(u, p) ** 2),
            4,
            None,
            lambda x, p: -((p[0] * p[1]) ** 2),
        ),
    ),
    "a finite prior for each arm": (
        BANDIT + "unknown p[k] ~ choice([0.2, 0.7], [0.3, 0.7]); " + PULL + "maximize total(win - max(p))",
        1,
        lambda: searched(joint(COIN, COIN), (1, 2), pull(own, lambda t, x, u, p, w: w - max(p)), 4),
    ),
    "one arm is the good one": (
        BANDIT + "unknown good ~ choice([1, 2]); noise win ~ bernoulli(1 if arm == good else 0.4); "
        "maximize total(win)",
        0,
        lambda: searched({1: 0.5, 2: 0.5}, (1, 2), pull(lambda u, p: 1 if u == p else 0.4), 4),
    ),
    "two unknowns in one chance": (
        BANDIT + "unknown a ~ choice([0.2, 0.7], [0.3, 0.7]); unknown b ~ bernoulli(0.4); "
        "noise win ~ bernoulli(a if arm == 1 else (a + b)/2); maximize total(win)",
        0,
        lambda: searched(
            joint(COIN, [(0, 0.6), (1, 0.4)]), (1, 2), pull(lambda u, p: p[0] if u == 1 else sum(p) / 2), 4
        ),
    ),
    "seen only through a state": (
        "time t in 0..3; state x in -4..4 = 2; control u in -1..1; unknown a ~ choice([-1, 1], [0.4, 0.6]); "
        "noise w ~ choice([-1, 0, 1], [0.2, 0.5, 0.3]); "
        "next(x) = clip(x + a*u + w, -4, 4); "
        "maximize -total(0.1*u^2 + 0.2*a*x) - final((x - a)^2)",
        0,
        lambda: searched(
            {-1: 0.4, 1: 0.6},
            (-1, 0, 1),
            lambda t, x, u, a: [
                (c, 0, min(max(x + a * u + w, -4), 4), -0.1 * u * u - 0.2 * a * x)
                for w, c in [(-1, 0.2), (0, 0.5), (1, 0.3)]
            ],
            3,
            2,
            lambda x, a: -((x - a) ** 2),
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_a_search_over_histories(name):
    text, merged, expected = CASES[name]
    solution = parsed(text).solve()
    assert solution.objective == pytest.approx(expected(), abs=1e-10)
    assert solution.diagnostics["merged_arms"] == merged
    assert sum(solution.terms.values()) == pytest.approx(solution.objective)


@pytest.mark.parametrize("name", [*CASES][:4])
def test_blocks_agree_with_the_list(name, monkeypatch, tmp_path):
    text = CASES[name][0].replace("T = 4", "T = 7").replace("T = 3", "T = 6")
    plain = parsed(text).solve()
    monkeypatch.setattr(listed, "_FEW", 0)
    parsed(text).solve().save(tmp_path / "blocks.npz")
    blocks, table = ocdsl.load_solution(tmp_path / "blocks.npz"), plain.table
    assert blocks.feedback.kind == "count_table"
    x, clear = np.column_stack([table[state] for state in plain.states]), table["(ties)"] == 1
    assert blocks.value(table["t"], x) == pytest.approx(table["(value)"], abs=1e-12)
    assert (blocks.policy(table["t"], x)[clear, 0] == table["arm"][clear]).all()


def test_regret():
    solution = parsed(FLAT + PULL + "minimize total(max(p) - p[arm])", T=60).solve()
    assert abs(solution.objective - (60 * 2 / 3 - 38.56234325)) <= solution.error < 1e-4


@pytest.mark.parametrize(
    ("safe", "pulls", "more"), [(0.7028, True, ""), (0.7030, False, ""), (0.7028, True, ODD)]
)
def test_gittins_index(safe, pulls, more):
    """Of a flat prior at a discount of 0.9, it is 0.7029 (Gittins, Glazebrook and Weber 2011)."""
    solution = parsed(
        f"time t in 0..inf; unknown p ~ beta(1, 1); control pull in 0..1; {more}"
        f"noise win ~ bernoulli(p if pull == 1 else {safe}); maximize total(0.9^t*win)"
    ).solve(tol=1e-5)
    assert solution.control["pull"] == pulls
    assert pulls or abs(solution.objective - 10 * safe) <= solution.error < 1e-4


def test_an_endless_bandit_has_a_true_bound():
    problem = parsed(FLAT.replace("0..T", "0..inf") + PULL + "maximize total(0.8^t*win)")
    rough, long = problem.solve(tol=1e-3), parsed(FLAT + PULL + "maximize total(0.8^t*win)", T=70).solve()
    assert abs(rough.objective - long.objective) <= rough.error <= 1e-3 * rough.objective


def test_the_tiger():
    """Kaelbling, Littman and Cassandra's, for one round: listen until one side leads by a margin."""
    solution = parsed(
        "time t in 0..inf; unknown tiger ~ choice([-1, 1]); state door in -1..1 = 0; control open in -1..1; "
        "noise roar ~ bernoulli(0.5 + 0.35*tiger); next(door) = open; stop when door != 0; "
        "maximize total(-(open == 0)) + final(-100 if tiger == door else 10)"
    ).solve()
    wrong = {n: 1 / (1 + (0.85 / 0.15) ** n) for n in range(1, 9)}  # the gambler's ruin
    best = max(10 - 110 * q - n * (1 - 2 * q) / 0.7 for n, q in wrong.items())
    assert abs(solution.objective - best) <= solution.error < 1e-5
    assert solution.policy(7, [[0, 0.5, 0.5], [0, 0.15, 0.85]]).ravel().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (FLAT + "noise win ~ bernoulli(p[arm]/2); maximize total(win)", "prior by `choice`"),
        (FLAT + "noise win ~ bernoulli((p[1] + p[2])/2); maximize total(win)", "prior by `choice`"),
        (BANDIT + "unknown p[k] ~ uniform(0, 0.5); " + PULL + "maximize total(win)", "only uniform"),
        (FLAT + PULL + "stop when p[1] > 0.5; maximize total(win)", "the stop depends"),
        (FLAT + PULL + "maximize total(exp(p[arm]))", "not a polynomial"),
        (FLAT + PULL + "maximize risk_sensitive(1, total(win))", "risk-sensitive"),
        (FLAT.replace("T = 4", "T = 2000") + PULL + "maximize total(win)", r"3.\d+e\+11 beliefs"),
        (FLAT.replace("0..T", "0..inf") + PULL + "maximize total(win)", "no discount"),
    ],
)
def test_refusals(text, reason):
    with pytest.raises(ocdsl.ProblemError, match=reason):
        parsed(text).solve("dp")


def test_the_policy_earns_its_value(problems):
    found = ocdsl.load(problems / "bandit.oc").simulate(runs=4000, seed=1).to_dict()
    assert abs(found["cost"] - 41 / 18) < 4 * found["error"]


def test_a_bandit_needs_no_compiler(problems):
    code = (
        f"import sys, ocdsl; ocdsl.load({str(problems / 'bandit.oc')!r}, pulls=30).solve();"
        "assert not {'numba', 'scipy', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
