import csv
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app
from ocdsl.methods.trajectory.formulation import Formulation

# The optimum is u = -a*mu/(1 + mu*T) throughout, at a cost of a^2*mu/(1 + mu*T).
TEXT = """param mu = 1, weight = mu, T = 1, a = 1, most = 9
time t in [0, T]
state x = a
control u in [-most, most]
x' = u
require final(x) <= 5
maximize -integral(u^2) - final(weight*x^2)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.oc").write_text(TEXT)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_one_formulation_serves_a_grid(monkeypatch):
    made, real = [], Formulation.__init__
    monkeypatch.setattr(Formulation, "__init__", lambda *args: made.append(1) or real(*args))
    seen = []
    table = ocdsl.parse(TEXT).sweep(
        {"a": [1, 2], "mu": np.array([1, 3, 10])}, progress=lambda *a: seen.append(a[1:])
    )
    a, mu = table["a"], table["mu"]
    assert (a.tolist(), mu.tolist()) == ([1, 1, 1, 2, 2, 2], [1, 3, 10] * 2)
    assert (abs(table["objective"] + a**2 * mu / (1 + mu)) <= table["error"]).all()
    assert table["u"] == pytest.approx(-a * mu / (1 + mu), abs=1e-5)
    assert (len(made), seen) == (1, [(k, 6) for k in range(6)])
    last = table.rows[-1].solution
    assert not last.variables
    assert last.notes == ocdsl.parse(TEXT, a=2, mu=10).solve().notes
    assert last.policy(0, [1]) == pytest.approx([-10 / 11], abs=1e-5)


@pytest.mark.parametrize("values", ["1..3", "linspace(1, 3, 3)", "[a, 2*a, 3]", "[k for k in 1..3]"])
def test_ways_to_write_the_values(run, values):
    result = run("sweep", "p.oc", "--over", f"T={values}", "--set", "mu=2", "--json")
    rows = json.loads(result.stdout)["rows"]
    assert (result.exit_code, [row["params"] for row in rows]) == (0, [{"T": 1}, {"T": 2}, {"T": 3}])
    assert [row["objective"] for row in rows] == pytest.approx([-2 / 3, -2 / 5, -2 / 7])


def test_a_param_that_sets_a_size_and_one_that_is_an_array():
    text = "param n = 1, c = [1, 1]\ntime t in [0, 1]\nstate x[n] = 1\ncontrol u[n] in [-9, 9]\nx' = u\n"
    problem = ocdsl.parse(text + "minimize integral(sum(u^2)) + final(sum(x^2)) + dot(c, c)")
    table = problem.sweep({"n": "1..2", "c": [[0, 1], [2, 0]]})
    assert table["objective"] == pytest.approx([1.5, 4.5, 2, 5])
    assert np.isnan(table["u[2]"]).tolist() == [True, True, False, False]


def test_failed_rows_keep_their_status(run, tmp_path):
    result = run(
        "sweep", "p.oc", "--over", "most=[9, 0.5, -1, 8]", "--set", "a=6", "--out", "t.csv", "--plot", "t.svg"
    )
    assert result.exit_code == 1
    assert "row 2 (infeasible)" in result.stderr
    assert len(result.stdout.splitlines()) == 5
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["solved", "infeasible", "refused", "solved"]
    assert (rows[1]["objective"], float(rows[3]["objective"])) == ("", pytest.approx(-18))
    assert not any(name.startswith("-") for name in rows[0])
    assert (tmp_path / "t.svg").stat().st_size


def test_other_methods_sweep_with_one_seed():
    text = "param a = 1\ntime t in [0, 1]\nstate x = a\ncontrol u\nnoise W\ndx = u*dt + dW\n"
    problem = ocdsl.parse(text + "minimize integral(u^2/2) + final(x^2/2)")
    exact, sampled = problem.sweep({"a": [0, 1]}), problem.sweep({"a": [0, 1]}, "path_integral", seed=3)
    assert exact["objective"] == pytest.approx(np.log(2) / 2 + np.array([0, 0.25]))
    assert (abs(sampled["objective"] - exact["objective"]) < 4 * sampled["error"]).all()
    assert [row.solution.seed for row in sampled] == [3, 3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--over", "nu=[1]"], "has no param 'nu'"),
        (["--over", "mu=[1,"], "the values of mu"),
        (["--over", "mu=[1, b]"], "unknown name 'b'"),
        (["--over", "mu=3..1"], "mu"),
        (["--over", "mu=1..400", "--over", "a=1..400"], "160000 rows"),
        (["--over", "mu=[1]", "--over", "mu=[2]"], "twice"),
        (["--over", "mu=[1]", "--option", "tols=1"], "did you mean 'tol'"),
        (["--over", "mu=[1]", "--method", "riccati"], "does not apply"),
        (["--over", "mu=[1]", "--out", "t.npz"], "must end in .csv, .json"),
    ],
)
def test_bad_input(run, words, message):
    result = run("sweep", "p.oc", *words)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_saved_solution_picks_the_local_optimum(run, tmp_path):
    text = "param side = 1, w = 5\ntime t in [0, 1]\nstate x = 0\ncontrol u\nx' = u\nguess x = side*t\n"
    (tmp_path / "two.oc").write_text(text + "minimize integral(u^2) + final(w*(x^2 - 1)^2)")
    run("solve", "two.oc", "--set", "side=-1", "--out", "left.npz")
    answers = [
        json.loads(run("solve", "two.oc", "--json", *words).stdout) for words in ([], ["--from", "left.npz"])
    ]
    assert [answer["control"]["u"] for answer in answers] == pytest.approx([0.9**0.5, -(0.9**0.5)], abs=1e-5)
    rows = json.loads(run("sweep", "two.oc", "--over", "w=[2, 9]", "--from", "left.npz", "--json").stdout)[
        "rows"
    ]
    assert all(row["control"]["u"] < 0 for row in rows)
