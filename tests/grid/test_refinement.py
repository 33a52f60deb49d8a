"""What the grid methods share: the domain, the error, the tables, and the closed loop."""

import numpy as np
import pytest

import ocdsl
from ocdsl.methods.closed_loop import simulate
from ocdsl.methods.grid.domain import lattice_for
from ocdsl.results.tables import GridValue, OutsideGridWarning
from ocdsl.results.text import describe, measured

SCALAR = "time t in [0, 1]\nstate x {}\ncontrol u\nnoise W ~ wiener({})\ndx = u*dt + dW\n"
QUADRATIC = SCALAR.format("= 1", 1) + "minimize integral(u^2/2) + final(x^2)"


def test_a_far_target_is_found_with_no_domain():
    problem = ocdsl.parse(SCALAR.format("= 0", 0.01) + "minimize integral(u^2/2) + final(5*(x - 40)^2)")
    solution = problem.solve("hjb")
    assert solution.objective == pytest.approx(problem.solve("riccati").objective, rel=1e-5)
    assert solution.diagnostics["upper"][0] > 40 * 10 / 11


def test_a_domain_that_is_too_small_shows_in_the_error():
    text = SCALAR.format("= 0", 1) + "minimize integral(u^2/2) + final(cos(3*x))"
    true = ocdsl.parse(text).solve("hjb")
    with pytest.raises(ocdsl.SolveError, match="above tol") as failure:
        ocdsl.parse(text + "\ndomain x in [-0.7, 0.7]").solve("hjb", tol=1e-3)
    cramped = failure.value.solution
    assert cramped.diagnostics["domain_error"] > abs(cramped.objective - true.objective) / 3 > 1e-3


def test_a_random_start_is_averaged_over():
    solution = ocdsl.parse(QUADRATIC.replace("= 1", "~ normal(0, 1)")).solve("hjb")
    assert abs(solution.objective - (1 / 3 + np.log(3) / 2)) <= solution.error < 1e-4


def test_the_grid_stops_where_the_problem_is_undefined(problems):
    assert 0 < lattice_for(ocdsl.load(problems / "log_state.oc").model, 33).lower[0] < 0.05


def test_tables_are_right_to_the_edges_flag_what_lies_beyond_and_can_be_saved(tmp_path):
    ocdsl.parse(QUADRATIC + "\ndomain x in [-4, 4]").solve("hjb").save(tmp_path / "grid.npz")
    solution, x = ocdsl.load_solution(tmp_path / "grid.npz"), np.array([-4, 0.37, 4])
    np.testing.assert_allclose(solution.value(0.5, x), x**2 / 2 + np.log(2) / 2, rtol=1e-3)
    np.testing.assert_allclose(solution.policy(0.5, x)[:, 0], -x, rtol=1e-3)
    for function in (solution.value, solution.policy):
        with pytest.warns(OutsideGridWarning):
            function(0, 4.1)
        with pytest.raises(ocdsl.ProblemError, match="outside the times"):
            function(2, 0)


def test_a_table_is_smooth_across_a_periodic_seam():
    angles = np.linspace(-np.pi, np.pi, 64, endpoint=False)
    table = GridValue(np.zeros(1), np.array([-np.pi]), np.array([np.pi]), np.ones(1), np.sin(angles)[None])
    x = np.array([np.pi - 0.005, -np.pi + 0.005, 7.0])
    np.testing.assert_allclose(table(np.zeros(3), x[:, None]), np.sin(x), atol=1e-5)


def test_too_large_a_grid_is_refused_with_its_memory():
    text = "param n = 3\ntime t in [0, 1]\nstate x[n] = 0\ncontrol u[n]\nx' = u\nminimize integral(u @ u)"
    with pytest.raises(ocdsl.ProblemError, match="GB"):
        ocdsl.parse(text).solve("hjb", points=2000)
    with pytest.raises(ocdsl.ProblemError, match=r"9 states needs about 10\^6 GB"):
        ocdsl.parse(text, n=9).solve("hjb")


@pytest.mark.parametrize("name", ["multiplicative_noise", "two_ovens", "scalar_riccati"])
def test_the_closed_loop_costs_what_riccati_says(name, problems):
    problem = ocdsl.load(problems / f"{name}.oc")
    solution = problem.solve("riccati")
    runs = simulate(problem.model, solution.policy, 4000, 200, seed=0)
    assert runs.cost == pytest.approx(solution.objective, abs=3 * runs.error + 1e-9)
    assert runs.violation_fraction == 0


def test_when_a_picked_grid_fails_the_next_method_runs(monkeypatch):
    from ocdsl.methods.grid import refinement

    def unresolved(self):
        raise ocdsl.SolveError("not converged", "too coarse")

    monkeypatch.setattr(refinement._Refinement, "answer", unresolved)
    problem = ocdsl.parse(SCALAR.format("= 0", 1) + "minimize integral(u^2/2) + final(cos(x))")
    solution = problem.solve(seed=1)
    assert solution.method == "path_integral" and "hjb: too coarse" in solution.reason
    with pytest.raises(ocdsl.SolveError):
        problem.solve("hjb")


def test_a_far_reward_is_found_by_the_grid_and_never_hidden_by_the_sampler():
    reward = "maximize final(6*exp(-4*(x + 3.5)^2) + 0.7*exp(-4*(x - 1)^2)) - integral(u^2/4)"
    problem, y = ocdsl.parse(SCALAR.format("= 0.4", 0.05) + reward), np.linspace(-6, 3, 90_001)
    exponents = (6 * np.exp(-4 * (y + 3.5) ** 2) + 0.7 * np.exp(-4 * (y - 1) ** 2)) / 0.025 - (
        y - 0.4
    ) ** 2 / 0.1
    exact = 0.025 * (np.logaddexp.reduce(exponents) + np.log(1e-4 / np.sqrt(0.1 * np.pi)))
    solution = problem.solve("hjb")
    assert abs(solution.objective - exact) <= solution.error < 0.01
    guided = problem.solve("path_integral", seed=1)
    assert abs(guided.objective - exact) <= 3 * guided.error < 0.01
    with pytest.raises(ocdsl.SolveError, match="a constant control does better"):
        problem.solve("path_integral", seed=1, samples=100_000, guide="none")


def test_an_objective_of_zero_is_an_answer():
    text = "time t in [0, 1]\nstate x = 0\ncontrol u\nx' = u\nminimize integral(x^2 + u^2)"
    assert ocdsl.parse(text).solve("hjb").objective == pytest.approx(0, abs=1e-9)


def test_risk_is_taken_over_a_random_start_too():
    text = (
        SCALAR.format("~ normal(1, 0.3)", 1) + "minimize risk_sensitive(0.3, integral(u^2/2) + final(x^2/2))"
    )
    problem = ocdsl.parse(text)
    solution = problem.solve("hjb")
    assert abs(solution.objective - problem.solve("riccati").objective) <= solution.error < 1e-3


WANDER = "time t in [0, {}]\nstate x = 0\ncontrol u {}\nnoise W ~ wiener({})\ndx = u*dt + dW\n"


@pytest.mark.parametrize(
    ("end", "controls", "cost"),
    [
        ("inf", "", "integral(exp(-t/5)*(u^2/2 - exp(-x^2) - 60*exp(-(x - 15)^2)))"),
        (2, "", "integral(u^2/2 - 900*exp(-(x - 12)^2)) + final(10*x^2)"),
        (1, "in {-30, 0, 30}", "integral(u^2/900) - final(5*exp(-(x - 20)^2/4))"),
    ],
    ids=["with no end", "there and back", "with separate controls"],
)
def test_a_far_well_that_no_constant_control_gains_from_is_found(end, controls, cost):
    text = WANDER.format(end, controls, 0.1) + "minimize " + cost
    found, told = (ocdsl.parse(text + domain).solve("hjb") for domain in ("", "\ndomain x in [-5, 30]"))
    assert abs(found.objective - told.objective) <= found.error + told.error < 0.01 * abs(told.objective)


def test_terms_add_up_to_the_objective_and_carry_their_errors():
    cost = "minimize integral(exp(-t/10)*x^2) + integral(exp(-t/10)*u^2) + 3"
    problem = ocdsl.parse(WANDER.format("inf", "", 1) + cost)
    solution, exact = problem.solve("hjb"), problem.solve("riccati")
    errors = solution.diagnostics["terms_error"]
    assert sum(solution.terms.values()) == pytest.approx(solution.objective, abs=1e-12)
    for label, value in exact.terms.items():
        assert abs(solution.terms[label] - value) <= errors[label] + 1e-12 < 0.3
        assert f"{label} = {measured(solution.terms[label], errors[label])}" in describe(solution)
    # The true mean is 0 throughout.
    error = solution.diagnostics["trajectory_error"]["x"]
    assert np.sqrt(np.mean(solution["x"] ** 2)) < 1.5 * error < 0.1
    assert f"± {error:.2g}" in describe(solution).splitlines()[-1]


@pytest.mark.parametrize(
    "cost",
    ["integral(exp(-t/10)*(x^2 + u^2))", "average(x^2 + 900*u^2)"],
    ids=["quick beside its discount", "slow to settle"],
)
def test_the_closed_loop_finds_its_own_time_scale(cost):
    problem = ocdsl.parse(WANDER.format("inf", "", 1) + "minimize " + cost)
    solution = problem.solve("riccati")
    runs = simulate(problem.model, solution.policy, 1000, 200, seed=0)
    assert abs(runs.cost - solution.objective) < 3 * runs.error < 0.1 * solution.objective


def test_the_closed_loop_stops_a_path_that_leaves_between_two_steps():
    """Brownian motion takes a mean time of 2 to leave (-1, 2), and does so at 2 a third of the time."""
    text = WANDER.format("inf", "", 1) + "stop when x <= -1 or x >= 2\nminimize integral(1) + final(x^2)"
    runs = simulate(ocdsl.parse(text).model, None, 10_000, 200, seed=0)
    for label, value in runs.terms.items():
        assert abs(value - 2) < 3 * runs.term_errors[label] < 0.06


def test_a_policy_that_rides_a_constraint_does_not_break_it():
    text = """
        time t in [0, 1]
        state w = 1
        control c in [0, 10]
        w' = -c
        require c <= w/3
        maximize integral(c)
    """
    solution = ocdsl.parse(text).solve("hjb")
    assert solution.objective == pytest.approx(1 - np.exp(-1 / 3), abs=solution.error + 1e-9)
    assert solution.diagnostics["violation_fraction"] == 0


def test_paths_that_overshoot_a_bound_do_not_blow_the_domain_up():
    solution = ocdsl.parse("""
        time t in [0, 2]
        state x = 2, m in [-1, 1] = 0
        control u in [-2, 2]
        noise W ~ wiener(0.5)
        dx = u*m*dt + dW
        dm = 2*(1 - m^2)*u*dW
        minimize integral(u^2/2) + final(x^2)
    """).solve("hjb", points=49)
    assert abs(solution.objective - 1.6) < solution.error < 0.3  # as in dual control
