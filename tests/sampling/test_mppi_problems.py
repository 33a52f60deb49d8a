"""The bundled problems that MPPI controls."""

import numpy as np
import pytest

import ocdsl

QUICK = {"seed": 1, "runs": 2, "iterations": 1, "precision": "float32", "threads": 1}


def test_the_pole_is_swung_up_and_held(problems):
    found = ocdsl.load(problems / "cart_pole_mppi.oc").solve(**QUICK)
    assert np.cos(found["theta"][found.t > 3]).max() < -0.98
    assert abs(found["x"]).max() < 2 and abs(found["x"][-1]) < 0.3


def test_the_acrobot_is_swung_up(problems):
    found = ocdsl.load(problems / "acrobot_mppi.oc").solve(**QUICK)
    assert found["height"][found.t < 2.5].max() > 2.5
    assert found["height"][found.t > 3].mean() > 2.2


def test_the_car_laps_on_the_track(problems):
    found = ocdsl.load(problems / "racing_car.oc").solve(samples=256, **QUICK)
    bearing = np.unwrap(np.arctan2(found["y"], found["x"]))
    assert bearing[-1] > 2 * np.pi
    assert abs(np.hypot(found["x"], found["y"]) - 10 - 1.5 * np.cos(3 * bearing)).max() < 1.5


def flown(problem, mouse=None):
    """Positions and velocities from t = 40 to 60 on a plant with no noise, and the mouse's positions."""
    controller, model = problem.controller(seed=1, samples=400, precision="float32"), problem.model
    p = np.array(model.value(model.states[0].start))
    v, mouse, path = 0 * p, np.array(mouse or []), []
    for k in range(600):
        u = controller(np.concatenate([p, v, mouse], axis=None), k / 10).reshape(-1, 2)
        if mouse.size:
            away = ((mouse - p) / ((mouse - p) ** 2).sum(axis=1, keepdims=True)).sum(axis=0)
            mouse = mouse + away / np.linalg.norm(away) / 10
        p, v = p + v / 10, v + u / 10
        path.append((p, v, mouse))
    return map(np.array, zip(*path[400:], strict=True))


def test_the_quadrotors_circle_together(problems):
    p, v, _ = flown(ocdsl.load(problems / "holding_pattern.oc"))
    assert np.linalg.norm(p, axis=2).mean() == pytest.approx(3.81, abs=0.2)
    assert np.linalg.norm(v, axis=2).mean() == pytest.approx(1.45, abs=0.15)
    assert len(np.unique(np.sign(p[..., 0] * v[..., 1] - p[..., 1] * v[..., 0]))) == 1
    first, second = np.triu_indices(5, 1)
    assert np.linalg.norm(p[:, first] - p[:, second], axis=2).min() > 3


def test_the_cats_keep_up_with_the_mouse(problems):
    p, _, mouse = flown(ocdsl.load(problems / "cat_and_mouse.oc"), [1, 0.5])
    assert np.linalg.norm(p - mouse[:, None], axis=2).mean() < 5


@pytest.mark.parametrize("lookahead", [3, 10])
def test_the_horizon_decides_between_two_wells(problems, lookahead):
    problem = ocdsl.load(problems / "two_wells_receding.oc", lookahead=lookahead)
    controller = problem.controller(seed=1, samples=200_000, warmup=3, precision="float32")
    best = ocdsl.load(problems / "two_wells.oc", T=lookahead).solve("linear_bellman").control["u"]
    assert controller([1.5]) == pytest.approx([float(best)], abs=0.08)
