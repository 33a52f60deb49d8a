"""Factor graphs against the cost itself, and inference against enumeration and reference values."""

import itertools

import numpy as np
import pytest

import ocdsl
from ocdsl.derive.factors import EndCost
from ocdsl.derive.structure import Unfit, cost
from ocdsl.methods.agents.inference import Inference

CROWDS = "sum((sum(x[a] == z[j] for a in 1..n) - 1)^2 for j in 1..m)"
MEETINGS = "sum(c*(x[a] == x[b]) for a in 1..n, b in 1..n if a < b)"
CHAIN = "sum(abs(x[a] - x[a + 1]) for a in 1..n - 1)"


def factored(end, n=5, z=(-1, 0.5, 2)):
    model = ocdsl.parse(f"""
        param n = {n}, z = {list(z)}, m = {len(z)}, c = 0.7
        param J = [[sin(a + 2*b)*(abs(a - b) < 3) for b in 1..n] for a in 1..n]
        time t in [0, 1]
        state x[n] = 0
        control u[n]
        x' = u
        let k[j] = sum(x[a] == z[j] for a in 1..n) for j in 1..m
        minimize integral(u @ u) + final({end})
    """).model
    end = cost(model).terminal
    return model, end, EndCost(model, [end], np.arange(n)[:, None]).graph(model, [np.array(z, float)] * n)


def enumerated(graph, log_weights, temperature):
    n, m = log_weights.shape
    chosen = np.array(list(itertools.product(range(m), repeat=n)))
    costs = graph.costs(chosen)[0]
    scores = log_weights[np.arange(n), chosen].sum(axis=1) - costs / temperature
    log_z = np.logaddexp.reduce(scores)
    chances = np.exp(scores - log_z)
    marginals = np.array([np.bincount(column, chances, m) for column in chosen.T])
    return log_z, marginals, chances[chances > 0] @ costs[chances > 0]


@pytest.mark.parametrize(
    ("end", "form"),
    [
        ("sum(x[a]^2*a for a in 1..n) + 3", ""),
        (CROWDS, "counts"),
        (MEETINGS, "counts"),
        (CHAIN, "tables"),
        ("(k - 2) @ (k - 2)/2", "counts"),
        ("x @ J @ x", "tables"),
        ("sum(J[a, b]*(x[a] != x[b]) for a in 1..n, b in 1..n)", "tables"),
        ("-3*any(x[a] == 2 for a in 1..n) + all(x[a] > 0 for a in 1..n)", "counts"),
        ("abs(sum(a*x[a] for a in 1..n) - 1.3)", "counts"),
        ("(sum(sin(a*x[a]) for a in 1..n) - 1)^2", "tables"),
        ("-sum((x[a] == z[j])*(1/k[j]) for a in 1..n, j in 1..m)", "counts"),
        ("min(k[1], k[3])*(x[2] > 0)", "counts"),
        ("sum(k[j] >= 2 for j in 1..m) + (inf if k[1] > 2 else 0)", "counts"),
        ("0 if all(x[a] != x[a + 1] for a in 1..n - 1) else inf", "tables"),
        ("max(x) - min(sin(a*x[a]) for a in 1..n)", None),
        ("sum(sqrt(sum(x[a] == x[b] for b in 1..n)) for a in 1..n)", None),
        ("((x[1] == 2) + (x[3] == 2) + (x[4] == 2) - 2)^2 + x[1]*x[2]*x[5]", None),
        ("(max(x) <= 1) + 2*(min(x) < 0) + (inf if min(x) > 0 else 0)", "counts"),
        ("x[1 + (x[3] > 0)] + max(k)", None),
        (f"{CROWDS} + {CHAIN}", None),
    ],
)
def test_any_form_of_the_cost(end, form):
    model, expr, graph = factored(end)
    chosen = np.array(list(itertools.product(range(3), repeat=5)))
    wanted = model.at({model.x[0]: np.array([-1, 0.5, 2])[chosen]})(expr)
    assert graph.costs(chosen)[0] == pytest.approx(wanted, abs=1e-12)
    assert form is None or (bool(graph.tables), bool(graph.counts)) == (form == "tables", form == "counts")
    weights = np.random.default_rng(1).normal(size=(5, 3))
    weights[0, 1] = -np.inf
    for temperature in (1, 0.01):
        log_z, marginals, mean = enumerated(graph, weights, temperature)
        for kind in ("exact", "bp", "mean_field"):
            inference = Inference(graph, temperature, kind)
            found = inference(weights, iterations=150)
            assert found.exact or kind != "exact"
            if found.exact:
                assert (found.log_z, found.costs[0]) == pytest.approx((log_z, mean), abs=1e-7)
                assert found.marginals == pytest.approx(marginals, abs=1e-8)
            assert kind != "mean_field" or found.log_z <= log_z + 1e-8


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("exact", [-0.08999851566, -0.1409419983, 0.0009610925443, -0.1263164923]),
        ("bp", [-0.1564152732, -0.2133471636, 0.09251932867, -0.06832619141]),
        ("mean_field", [-0.3153991243, -0.5745185707, 0.4873116903, 0.04707522161]),
    ],
)
def test_four_agents_and_two_targets(kind, wanted):
    x, z = np.array([-0.6, -0.1, 0.2, 0.9]), np.array([-1, 1])
    graph = factored("(k - 2) @ (k - 2)", 4, (-1, 1))[2]
    found = Inference(graph, 1, kind)(-((x[:, None] - z) ** 2) / 2)
    assert found.marginals @ z - x == pytest.approx(wanted, abs=1e-7)


@pytest.mark.parametrize(
    "end", [CROWDS, f"-{MEETINGS}", "x @ J @ x/3", "0 if all(k[j] <= 3 for j in 1..m) else inf"]
)
@pytest.mark.parametrize("kind", ["bp", "mean_field"])
def test_particles_bound_the_error(end, kind, monkeypatch):
    graph, weights = factored(end, 7)[2], np.random.default_rng(2).normal(size=(7, 3)) / 3
    log_z, marginals, _ = enumerated(graph, weights, 0.5)
    monkeypatch.setattr("ocdsl.methods.agents.inference.AFFORDABLE", 0)
    inference = Inference(graph, 0.5, kind)
    found, draw = inference.checked(weights, inference(weights))
    room = np.log(3) if MEETINGS in end else 0.3  # parts that attract have a mode for each value
    assert abs(found.log_z - log_z) <= found.error <= abs(found.log_z - log_z) + room
    assert abs(found.marginals - marginals).max() <= found.marginal_error
    assert np.isfinite(graph.costs(draw[None]))


def test_many_agents_with_few_targets_stay_exact():
    from scipy.stats import multinomial

    inference = Inference(factored(CROWDS, 60)[2], 50)
    k = np.array([(a, b, 60 - a - b) for a in range(61) for b in range(61 - a)])
    z = multinomial.pmf(k, 60, [0.2, 0.3, 0.5]) @ np.exp(-((k - 1) ** 2).sum(axis=1) / 50)
    found = inference(np.log([[0.2, 0.3, 0.5]] * 60))
    assert found.exact
    assert found.log_z == pytest.approx(np.log(z))


def test_the_greatest_and_the_least_of_many():
    z, p = np.array([-1, 0.5, 2]), np.array([0.05, 0.9, 0.05])

    def within(low, high):
        return p[low : high + 1].sum() ** 30

    wanted = sum(
        (within(a, b) - within(a + 1, b) - within(a, b - 1) + within(a + 1, b - 1)) * np.exp(z[a] - z[b] ** 2)
        for a in range(3)
        for b in range(a, 3)
    )
    found = Inference(factored("max(x)^2 - min(x)", 30)[2], 1)(np.log([p] * 30))
    assert found.exact
    assert found.log_z == pytest.approx(np.log(wanted))


@pytest.mark.parametrize(
    "end",
    [
        "sum(a*x[a]/sum(x[a] == x[b] for b in 1..n) for a in 1..n)",
        "sum(1/k[1 + (x[a] > 0) + (x[a] > 1)] for a in 1..n)",
        "sum(any(x[a] == x[b] for b in 1..n if a != b) for a in 1..n)",
        "sum(min(abs(x[a] - z[j]) for a in 1..n) for j in 1..m)",
        "0 if max(k) <= 15 else inf",
        "sum((x[a] - sum(x)/n)^2 for a in 1..n)",
    ],
)
def test_forms_too_wide_for_a_table(end):
    model, expr, graph = factored(end, 20)
    random = np.random.default_rng(3)
    chosen = np.array([random.choice(3, 20, p=p) for p in random.dirichlet([0.3] * 3, 200)])
    wanted = model.at({model.x[0]: np.array([-1, 0.5, 2])[chosen]})(expr)
    assert graph.costs(chosen)[0] == pytest.approx(wanted, abs=1e-10)


def test_a_hundred_agents_and_targets():
    z = np.linspace(-5, 5, 100)
    graph = factored(CROWDS, 100, z.tolist())[2]
    with pytest.raises(ocdsl.ProblemError, match=r"100 parts needs up to .* entries"):
        Inference(graph, 1, "exact")
    weights = -((np.random.default_rng(0).uniform(-5, 5, (100, 1)) - z) ** 2) / 2
    inference = Inference(graph, 1)
    cold, warm = inference(weights, 1e-6), inference(weights * 1.001, 1e-6)
    assert (inference.kind, cold.converged, warm.converged) == ("bp", True, True)
    assert warm.iterations < cold.iterations


def test_what_nothing_satisfies():
    graph = factored("0 if all(k[j] <= 1 for j in 1..m) else inf")[2]
    assert Inference(graph, 1)(np.zeros((5, 3))).log_z == -np.inf


def test_refusals():
    with pytest.raises(Unfit, match=r"table would have .* entries"):
        factored("sqrt(1 + sum(sin(a*x[a])^2 for a in 1..n))", 40)
    with pytest.raises(Unfit, match="not a number"):
        factored("log(k[1] - 1)")
