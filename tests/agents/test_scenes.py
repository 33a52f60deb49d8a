"""Pictures of joints and agents show what the problem says, also after saving."""

from pathlib import Path

import numpy as np
import pytest

import ocdsl

PROBLEMS = Path(__file__).parents[2] / "problems"


def drawn(solution, folder):
    solution.save(folder / "run.npz")
    figure = ocdsl.load_solution(folder / "run.npz").plot(folder / "run.svg")
    return {line.get_label(): line for line in figure.axes[0].lines}


def test_an_arm_has_its_links_and_its_target(tmp_path):
    text = """
    param size = [1, 2, 0.5]
    time t in [0, 1]
    state a[3] = 0.2
    control u[3]
    noise W[3] ~ wiener(0.01)
    da = u*dt + dW
    let turned[i] = sum(a[j] for j in 1..i) for i in 1..3
    let miss = size @ sin(turned) - 2
    maximize -final(50*(1 - size @ cos(turned))^2 + 50*miss*miss) - integral(u @ u)
    """
    found = ocdsl.parse(text).solve("variational", starts=2)
    (arm,) = found.diagnostics["chains"]
    assert np.linalg.norm(np.diff(arm["joints"][-1], axis=0), axis=1) == pytest.approx([1, 2, 0.5])
    assert arm["joints"][-1, -1] == pytest.approx([1, 2], abs=0.05)
    assert drawn(found, tmp_path)["target"].get_xydata().tolist() == [[1, 2]]


def test_an_arm_in_space_written_as_a_sum_of_vectors():
    text = """
    time t in [0, 1]
    state a[5] = 0, b[5] = 0
    control u[5], v[5]
    noise W[5] ~ wiener(0.01), V[5] ~ wiener(0.01)
    da = u*dt + dW
    db = v*dt + dV
    let tip = sum([cos(a[i])*cos(b[i]), sin(a[i])*cos(b[i]), sin(b[i])] for i in 1..5)
    minimize integral(u @ u + v @ v) + 100*norm(final(tip) - [3, 1, 2])^2
    """
    (arm,) = ocdsl.parse(text).solve("variational", starts=1).diagnostics["chains"]
    assert arm["target"].tolist() == [3, 1, 2]
    assert arm["joints"][-1, -1] == pytest.approx([3, 1, 2], abs=0.05)


def test_agents_on_a_line_have_their_targets(tmp_path):
    lines = drawn(ocdsl.load(PROBLEMS / "agents_on_a_line.oc").solve(), tmp_path)
    assert lines["target"].get_xydata().tolist() == [[1, -1], [1, 1]]


def test_hunters_have_their_hares_and_stags(tmp_path):
    small = {"side": 5, "moves": 3, "starts": [[1, 2], [3, 5]], "stags": [[3, 3]], "hares": [[1, 1], [5, 1]]}
    found = ocdsl.load(PROBLEMS / "stag_hunt.oc").with_params(**small).solve("kl", inference="bp")
    lines = drawn(found, tmp_path)
    assert lines["counts for one alone"].get_xydata().tolist() == small["hares"]
    assert lines["counts for a pair"].get_xydata().tolist() == small["stags"]
