"""`dp` on finite problems, against published tables and a recursion that is written out here."""

import functools
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import ocdsl


def parsed(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


def test_inventory(problems):
    solution = ocdsl.load(problems / "inventory.oc").solve()
    values = [[3.7, 2.7, 2.818], [2.5, 1.5, 1.68], [1.3, 0.3, 1.1], [0, 0, 0]]
    assert solution.method == "dp"
    assert solution.value(np.arange(4)[:, None], [0, 1, 2]) == pytest.approx(np.array(values), abs=1e-14)
    assert solution.table["order"].tolist() == [1, 0, 0] * 3
    assert solution.table["(value)"] == pytest.approx(np.ravel(values[:3]))
    assert np.isnan([solution.value(0, 3), *solution.policy(0, 0.5)]).all()


def test_the_shortest_path_and_its_ties(problems, tmp_path):
    solution = ocdsl.load(problems / "shortest_path.oc").solve()
    assert (solution.objective, solution.to_dict()["control"]) == (11, {"there": "C"})
    assert solution.diagnostics["ties"] == ["there = C", "there = D"]
    assert solution.value([1, 1, 1, 2, 2, 2, 3, 3], np.arange(2, 10)).tolist() == [11, 7, 8, 4, 7, 6, 3, 4]
    solution.save(tmp_path / "run.npz")
    assert ocdsl.load_solution(tmp_path / "run.npz").to_dict() == solution.to_dict()


MIXED = (
    "param K = 0, p = 0, g = 0.9, M = [[1, 0], [-1, 1], [0, -1]]; time t in 2..7; "
    "state a in -2..3 periodic ~ choice([-2, 1], [0.3, 0.7]); "
    "state b in {0.1, 0.2, 0.3, 0.4} = free; control m[2] in {M}; control quit in 0..1; "
    "noise k ~ binomial(2 + quit, p[a + 3]); noise s ~ bernoulli(b); next(a) = a + m[1] + k; "
    "next(b) = b + m[2]*s/10; require a + m[1] != 2 or t > 4; require at(5, a) != 3; "
    "stop when quit == 1 and a > 0; "
    "maximize total(g^t*K[a + 3, k + 1]*t) + final(a*b/t) - at(4, a^2) + initial(b) + 2"
)


@pytest.mark.parametrize(("seed", "interpreted"), [(0, 1e6), (1, 1e6), (2, 0)])
def test_every_feature_at_once(seed, interpreted, monkeypatch):
    monkeypatch.setattr("ocdsl.methods.discrete.tabulation._INTERPRETED", interpreted)
    rng = np.random.default_rng(seed)
    prizes, p = rng.normal(size=(6, 4)), rng.uniform(size=6)

    @functools.cache
    def value(t, a, b):
        if not 1 <= b <= 4 or (t, a) == (5, 3):
            return -np.inf
        options = [a * b / 10 / t] if t == 7 or a > 0 else []
        for quit, (da, db) in [(q, m) for q in (0, 1) for m in [(1, 0), (-1, 1), (0, -1)]] if t < 7 else ():
            if (a + da != 2 or t > 4) and not (quit and a > 0):
                options.append(
                    sum(
                        stats.binom.pmf(k, 2 + quit, p[a + 2])
                        * (b / 10 if s else 1 - b / 10)
                        * (0.9**t * prizes[a + 2, k] * t + value(t + 1, (a + da + k + 2) % 6 - 2, b + db * s))
                        for k in range(3 + quit)
                        for s in (0, 1)
                    )
                )
        return max(options) - a * a * (t == 4)

    exact = 2 + max(b / 10 + 0.3 * value(2, -2, b) + 0.7 * value(2, 1, b) for b in range(1, 5))
    solution = parsed(MIXED, K=prizes, p=p).solve()
    assert abs(solution.objective - exact) <= solution.error < 1e-8
    assert sum(solution.terms.values()) == pytest.approx(exact, abs=1e-9)


def test_a_poisson_rate_that_the_control_sets_and_values_in_the_money_of_their_time():
    solution = parsed(
        "time t in 0..3; state idle in 0..0 = 0; control r in 1..3; noise n ~ poisson(r); next(idle) = 0; "
        "minimize total(0.5^t*(n - 3)^2)"
    ).solve()
    assert abs(solution.objective - 3 * 1.75) <= solution.error
    assert (solution.value(2, 0), solution.diagnostics["ties"]) == (pytest.approx(3), ["r = 2", "r = 3"])


def test_a_quotient_is_not_rounded_below_a_whole_number():
    text = "time t in 0..1; state x in 0..98 = 49; next(x) = x; minimize total(floor(x/49))"
    assert parsed(text).solve("dp").objective == 1


@pytest.mark.parametrize(
    ("law", "cost", "message"),
    [
        ("choice([0, 1], [0.9, 0.1 + 0.8*x*u])", "w", "add up to 1.8 at x = 1, u = 1"),
        ("bernoulli(2*x)", "w", "between 0 and 1 at x = 1, u = 0"),
        ("bernoulli(0.5)", "log(w - x + 0.5)", "undefined at x = 1, u = 0"),
    ],
)
def test_a_mistake_names_its_state_and_control(law, cost, message):
    text = f"time t in 0..2; state x in 0..1 = 0; control u in 0..1; noise w ~ {law}; next(x) = w; "
    text += f"minimize total({cost})"
    with pytest.raises(ocdsl.ProblemError, match=message):
        parsed(text).solve()


def test_what_has_no_answer_or_is_too_large():
    head = "time t in 0..2; control u in 0..1; "
    with pytest.raises(ocdsl.SolveError) as failure:
        parsed(head + "state x in 0..1 = 0; next(x) = x + 1; minimize total(u)").solve()
    assert failure.value.status == "infeasible"
    with pytest.raises(ocdsl.ProblemError, match=r"1e\+12 states .* GB"):
        parsed(head + "state x[12] in 0..9 = 0; next(x) = x; minimize total(u)").solve("dp")


def test_a_small_problem_waits_for_no_compiler(problems):
    code = f"import ocdsl, sys; ocdsl.load({str(problems / 'inventory.oc')!r}).solve()"
    code += "; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("horizon", "objective"),
    [
        ("0..3", "total(cost) + total(t*stock[1]) + final(sum(stock))"),
        ("0..3", "total(0.9^t*cost)"),
        ("0..inf", "total(0.9^t*cost)"),
        ("0..inf", "average(cost) + average(order)"),
        ("0..inf", "total(cost) + final(7)\nstop when stock[2] == 4 and order == 0"),
    ],
)
def test_shared_afterstates_change_nothing(horizon, objective, monkeypatch):
    problem = ocdsl.parse(f"""
        time t in {horizon}
        state stock[2] in 0..4 = [2, 1]
        control order in 0..2, sent in 0..1
        noise demand[2] ~ binomial(2, [0.5, 0.2 + stock[2]/10])
        next(stock) = max(stock - demand + [order - sent, sent], 0)
        require sent <= stock[1], demand[2] < 2 or stock[2] + sent + order > 0
        let cost = (order^2 + sqrt(stock[1] - sent) + 3*sum(max(demand - stock - [order - sent, sent], 0)))/2
        minimize {objective}
    """)
    plain = problem.solve()
    monkeypatch.setattr("ocdsl.methods.discrete.tabulation._INTERPRETED", 0)
    monkeypatch.setattr("ocdsl.methods.discrete.mdp._SMALL_STATES", 0)
    monkeypatch.setattr("ocdsl.methods.discrete.induction.MOST_TABLED", 0)
    shared = problem.solve()
    assert shared.table["(value)"] == pytest.approx(plain.table["(value)"], rel=2e-6)
    assert shared.terms == pytest.approx(plain.terms, rel=2e-6)
    assert shared.diagnostics.get("transitions", 0) < plain.diagnostics.get("transitions", 1)


def test_a_count_with_no_upper_end_is_listed():
    text = """
        time t in 0..30
        state q in 0..TOP = 0
        control fast in 0..1
        noise comes ~ bernoulli(0.4), goes ~ bernoulli(0.3 + 0.4*fast)
        next(q) = clip(q + comes - goes, 0, TOP)
        maximize -total(q + 2*fast) - final(q^2)
    """
    listed, tabled = (ocdsl.parse(text.replace("TOP", top)).solve() for top in ("inf", "60"))
    assert (listed.method, listed.objective) == ("dp", pytest.approx(tabled.objective, rel=1e-12))
    assert listed.value(9, range(10)) == pytest.approx(tabled.value(9, range(10)))
    assert np.isnan(listed.value(9, 10))
