"""Densities against closed forms and published values."""

import json

import numpy as np
import pytest
from scipy.stats import lognorm, norm

import ocdsl
from ocdsl.derive.structure import Unfit
from ocdsl.methods.grid.linear.density import density

LINE = "time t in [0, 1]\nstate x = 1\nnoise W\ndx = dW\n"
STEERED = (
    "time t in [0, 1]\nstate x = 1\ncontrol u\nnoise W\ndx = u*dt + dW\nminimize integral(u^2/2) + final(x^2)"
)


def follow(text, **options):
    return density(ocdsl.parse(text).model, **options)


def matches(found, exact):
    assert abs(found.values[-1] - exact).sum() / exact.sum() <= found.error < 2e-3


def test_ornstein_uhlenbeck(problems):
    found = density(ocdsl.load(problems / "ornstein_uhlenbeck.oc").model)
    x = found.axes["x"]
    matches(found, norm.pdf(x, 0.367879, 0.432332**0.5))
    assert found.mass == pytest.approx(1, abs=1e-9)
    assert (found.mean[-1, 0], found.sd[-1, 0] ** 2) == pytest.approx((0.367879, 0.432332), abs=2e-5)
    near = abs(x - 0.4) < 1.5
    assert found.backward_drift[-1, near, 0] == pytest.approx(1.313035 * x[near] - 0.850918, abs=3e-3)


@pytest.mark.parametrize(("horizon", "mode"), [(3, 2.19), (10, -1.12)])
def test_thinking_ahead_changes_its_mind(problems, horizon, mode):
    found = density(ocdsl.load(problems / "two_wells.oc", T=horizon, x0=1.5).model, killed=True)
    assert found.mode[-1, 0] == pytest.approx(mode, abs=0.02)
    assert np.trapezoid(found.values[-1], found.axes["x"]) == pytest.approx(1)


def test_the_killed_mass_and_the_backward_equation_give_the_cost(problems):
    model = ocdsl.load(problems / "two_wells.oc", x0=2).model
    assert -np.log(density(model, killed=True).mass[-1]) == pytest.approx(-1.8814, abs=1e-3)
    psi = density(model, killed=True, backward=True)
    assert -np.log(np.interp(2, psi.axes["x"], psi.values[0])) == pytest.approx(-1.8814, abs=1e-3)


@pytest.mark.parametrize("method", ["riccati", "linear_bellman"])
def test_under_a_policy(method):
    problem = ocdsl.parse(STEERED)
    found = density(problem.model, policy=problem.solve(method).policy, points=161)
    assert found.mass == pytest.approx(1, abs=1e-9)
    assert (found.mean[-1, 0], found.sd[-1, 0] ** 2) == pytest.approx((1 / 3, 1 / 3), abs=2e-3)


def test_a_reflecting_state_settles():
    found = follow("time t in [0, 5]\nstate x in [0, 1] reflecting = 0\nnoise W\ndx = dt + dW")
    matches(found, 2 * np.exp(2 * found.axes["x"]) / (np.exp(2) - 1))


def test_a_periodic_state_wraps():
    found = follow("time t in [0, 1]\nstate x in [0, 4] periodic = 3.9\nnoise W\ndx = dt + dW")
    matches(found, sum(norm.pdf(found.axes["x"] + 4 * turn, 4.9) for turn in range(-2, 4)))


def test_stopped_paths_leave():
    assert follow(LINE + "stop when x <= 0").mass[-1] == pytest.approx(2 * norm.cdf(1) - 1, abs=2e-4)


def test_noise_that_grows_with_the_state():
    found = follow(LINE.replace("dW", "0.3*x*dW"))
    x = found.axes["x"]
    matches(found, lognorm.pdf(x, 0.3, scale=np.exp(-0.045)))
    near = abs(x - 1) < 0.5
    assert found.backward_drift[-1, near, 0] == pytest.approx((x * (np.log(abs(x)) - 0.045))[near], abs=3e-3)


@pytest.mark.parametrize(("law", "variance"), [("normal(1, 2)", 5), ("uniform(-2, 4)", 4)])
def test_random_starts(law, variance):
    found = follow(LINE.replace("= 1", f"~ {law}"))
    assert (found.mean[-1, 0], found.sd[-1, 0] ** 2) == pytest.approx((1, variance), abs=2e-3)


@pytest.mark.parametrize(
    ("dynamics", "covariance"),
    [("dx = y*dt\ndy = dA", [1 / 3, 1 / 2, 1]), ("dx = dA\ndy = dB - 2*dA", [1, -2, 5])],
)
def test_two_states(dynamics, covariance):
    found = follow("time t in [0, 1]\nstate x = 0, y = 0\nnoise A, B\n" + dynamics, points=81)
    x, y = np.meshgrid(*found.axes.values(), indexing="ij")
    assert found.sd[-1] ** 2 == pytest.approx(covariance[::2], rel=0.01)
    assert np.average(x * y, weights=found.values[-1]) == pytest.approx(covariance[1], rel=0.03)
    assert found.values.min() >= 0


@pytest.mark.parametrize(
    ("goal", "exact"),
    [
        ("", lambda x: norm.pdf(x, 1)),
        ("require final(x) > 2", lambda x: norm.cdf(x, 2)),
        ("require final(x) == 2", lambda x: norm.pdf(x, 2)),
        ("maximize final(1 - x^2)", lambda x: -(x**2)),
    ],
)
def test_backward(goal, exact):
    found = follow(LINE + goal, backward=True)
    assert found.values[0] == pytest.approx(exact(found.axes["x"]), abs=1e-3, rel=1e-3)


def test_backward_with_two_states():
    text = "time t in [0, 1]\nstate x = 0, y = 0\nnoise W\ndx = y*dt\ndy = dW\nminimize final(x^2)"
    found = follow(text, backward=True, points=41)
    x, y = np.meshgrid(*found.axes.values(), indexing="ij")
    exact = (x + y) ** 2 + 1 / 3
    assert abs(found.values[0] - exact).sum() / exact.sum() <= found.error < 0.1


SPACE = (
    "time t in [0, 1]\nstate x = 1, y = 0, z = 0\nnoise A, B, C\ndx = -x*dt + dA\ndy = dB\ndz = dC + dB/2\n"
)


def test_three_states(tmp_path):
    found = follow(SPACE, points=25)
    x, y, z = np.meshgrid(*found.axes.values(), indexing="ij")
    exact = norm.pdf(x, 0.367879, 0.432332**0.5) * norm.pdf(y) * norm.pdf(z - y / 2)
    assert abs(found.values[-1] - exact).sum() / exact.sum() <= found.error < 0.3
    assert found.mass == pytest.approx(1, abs=1e-9)
    assert found.sd[-1] ** 2 == pytest.approx([0.432332, 1, 1.25], rel=0.03)
    assert len(found.plot(tmp_path / "d.png").axes) == 4


def test_too_many_points_are_refused_with_the_memory():
    with pytest.raises(ocdsl.ProblemError, match="GB"):
        follow(SPACE, points=301)


def test_killing_at_a_wall_with_slits():
    found = follow(STEERED + "\nrequire at(0.5, 2 < x < 3)", killed=True)
    assert found.mass[-1] == pytest.approx(norm.cdf(2 * 2**0.5) - norm.cdf(2**0.5), rel=1e-3)


def test_output(tmp_path):
    found = follow(LINE, points=41)
    for name in ("d.json", "d.csv", "d.npz"):
        found.save(tmp_path / name)
    found.plot(tmp_path / "d.png")
    assert json.loads((tmp_path / "d.json").read_text()) == found.to_dict()
    assert (np.load(tmp_path / "d.npz")["values"] == found.values).all()
    assert (np.loadtxt(tmp_path / "d.csv", delimiter=",", skiprows=1)[:, 2] == found.values.ravel()).all()
    assert "mean x" in str(found) and (tmp_path / "d.png").stat().st_size


@pytest.mark.parametrize(
    ("text", "reason"),
    [(LINE.replace("[0, 1]", "[0, inf]"), "infinite"), (LINE.replace("dW", "dt"), "no noise")],
)
def test_refusals(text, reason):
    with pytest.raises(Unfit, match=reason):
        follow(text)
