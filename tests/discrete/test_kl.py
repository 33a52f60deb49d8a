"""KL control, against published values and the linear equations for ψ = exp(-J/λ)."""

import numpy as np
import pytest

import ocdsl

TABLES = (
    "param Q = 0, V = 0, n = 2, lambda = 1; state s in 1..n = 1; "
    "noise w ~ choice([k for k in 1..n], Q[s]); next(s) = w; "
)


def parsed(text, **params):
    return ocdsl.parse(text.replace("; ", "\n"), **params)


def chains(count, size=6):
    """Sparse, often periodic, and irreducible."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        links = np.roll(np.eye(size), 1, 1) + rng.random((size, size)) * (
            rng.random((size, size)) < seed / 12
        )
        yield links / links.sum(1, keepdims=True), rng.uniform(0, 2, size), rng.choice([0.3, 1, 5])


def test_the_lectures_chain(problems, tmp_path):
    ocdsl.load(problems / "kl_chain.oc").solve().save(tmp_path / "kl.npz")
    solution = ocdsl.load_solution(tmp_path / "kl.npz")
    exact = [4.288304289, 4.290271975, 2.722971293, 1.617663676, 1.235398872]
    assert solution.value(0, range(1, 6)) == pytest.approx(exact, abs=1e-9)
    assert solution.law(0, 2) == pytest.approx([0.3596820394, 0.3082977093, 0.3320202513], abs=1e-9)
    assert solution.control["p(step)"] == pytest.approx(solution.law(0, 2))
    assert sum(solution.terms.values()) == pytest.approx(solution.objective)


@pytest.mark.parametrize(("horizon", "cost", "best"), [("4", "total", 2.5), ("inf", "average", 0)])
@pytest.mark.parametrize("price", [0.001, 0])
def test_a_low_price_gives_the_best_path(problems, horizon, cost, best, price):
    text = (problems / "kl_chain.oc").read_text().replace("0..T", f"0..{horizon}").replace("total", cost)
    solution = ocdsl.parse(text, **{"lambda": price}).solve("kl")
    assert best <= solution.objective + solution.error <= best + 4 * price + 1e-9
    assert solution["x"][4] == pytest.approx(5)


@pytest.mark.parametrize("compiled", [False, True])
def test_first_exit_and_average_against_the_linear_equation(compiled, monkeypatch):
    monkeypatch.setattr("ocdsl.methods.discrete.mdp._SMALL_STATES", 0 if compiled else 600)
    for chances, costs, price in chains(5):
        given = {"Q": chances, "V": costs, "n": 6, "lambda": price}
        kernel = np.exp(-costs / price)[:, None] * chances
        exit = "stop when s == n; minimize total(V[s]) + lambda*total(kl(w)) + final(2)"
        solution = parsed(TABLES + "time t in 0..inf; " + exit, **given).solve()
        psi = np.linalg.solve(np.eye(5) - kernel[:5, :5], kernel[:5, 5] * np.exp(-2 / price))
        assert solution.value(0, range(1, 6)) == pytest.approx(
            -price * np.log(psi), abs=solution.error + 1e-12
        )
        assert min(solution.terms.values()) > -1e-9

        solution = parsed(
            TABLES + "time t in 0..inf; maximize -average(V[s] + lambda*kl(w))", **given
        ).solve()
        roots, vectors = np.linalg.eig(kernel)
        law = chances * abs(vectors[:, roots.real.argmax()])
        assert solution.objective == pytest.approx(
            price * np.log(roots.real.max()), abs=solution.error + 1e-12
        )
        assert solution.law(0, range(1, 7)) == pytest.approx(law / law.sum(1, keepdims=True), abs=1e-7)


def test_a_discount_is_the_limit_of_long_horizons():
    chances, costs, price = list(chains(5))[-1]
    text = TABLES + "time t in 2..END; minimize total(0.8^t*(V[s] + lambda*kl(w)))"
    given = {"Q": chances, "V": costs, "n": 6, "lambda": price}
    long, endless = (parsed(text.replace("END", end), **given).solve() for end in ("150", "inf"))
    assert endless.objective == pytest.approx(long.objective, abs=1e-11)
    assert endless.value(5, 3) == pytest.approx(long.value(5, 3), abs=1e-10)


def test_a_control_and_a_noise_that_is_not_chosen():
    solution = parsed(
        "time t in 0..1; state x in -9..9 = 0; control u in -1..1; noise w[2] ~ bernoulli([0.3, 0.5 + u/4]); "
        "noise gust ~ choice([-1, 1]); next(x) = x + u + w[1] - 2*w[2] + gust; require w[1] + w[2] < 2; "
        "minimize total(0.7*kl(w) + u^2/5) + final((x - 2)^2)"
    ).solve()

    def cost(u):
        p = 0.5 + u / 4
        chances, ends = np.array([0.7 * (1 - p), 0.7 * p, 0.3 * (1 - p)]), u + np.array([0, -2, 1])
        return u**2 / 5 + 1 - 0.7 * np.log(chances @ np.exp(-((ends - 2) ** 2) / 0.7))

    assert (solution.objective, solution.control["u"]) == pytest.approx(min((cost(u), u) for u in (-1, 0, 1)))
    assert solution.law(0, 0)[3] == 0


def test_an_absorbing_goal_needs_no_stop_and_endless_gain_is_refused():
    text = (
        "param c = 0.1; time t in 0..inf; state x in 0..1 = 1; noise w ~ bernoulli(0.5); next(x) = x*w; "
        "minimize total(kl(w) + c*x)"
    )
    for c in (0.1, 0, -0.6):
        assert parsed(text, c=c).solve().objective == pytest.approx(np.log(2 * np.exp(c) - 1), abs=1e-10)
    with pytest.raises(ocdsl.SolveError) as failure:
        parsed(text, c=-0.7).solve()
    assert failure.value.status == "unbounded"


def test_the_average_chooses_among_classes_and_the_cheapest_way():
    solution = parsed(
        "time t in 0..inf; state x in -3..3 = 0; noise w ~ choice([-1, 1]); "
        "next(x) = x if abs(x) == 3 else x + w; minimize average(kl(w) + (2 if x == -3 else 1))"
    ).solve()
    assert solution.value(0, [-3, -2, 3]) == pytest.approx([2, 1, 1])
    assert solution.law(0, 0) == pytest.approx([1 / 3, 2 / 3])  # the walk, given that it ends at 3


@pytest.mark.parametrize(
    ("chances", "objective", "message"),
    [
        ("[0.5, 0.5]", "maximize total(kl(w))", "must be a cost"),
        ("[0.5, 0.5]", "minimize total(kl(w)^2)", "multiplied by a price"),
        ("[0.5, 0.5]", "minimize total((x - 0.5)*kl(w))", "negative at x = 0"),
        ("[0.5, 0.5 + x]", "minimize total(kl(w))", "add up to 2 at x = 1"),
    ],
)
def test_mistakes(chances, objective, message):
    text = (
        f"time t in 0..2; state x in 0..1 = 0; noise w ~ choice([0, 1], {chances}); next(x) = w; {objective}"
    )
    with pytest.raises(ocdsl.ProblemError, match=message):
        parsed(text).solve("kl")
