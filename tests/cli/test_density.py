import json

import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app


@pytest.fixture
def run(tmp_path, monkeypatch, problems):
    monkeypatch.chdir(tmp_path)

    def density(name, *flags):
        words = ["density", str(problems / f"{name}.oc"), *flags]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return density


def test_ornstein_uhlenbeck_with_every_output(run, tmp_path):
    flags = "--set k=2 --option points=161 --json --out rho.csv --out rho.npz --plot rho.png"
    result = run("ornstein_uhlenbeck", *flags.split())
    answer = json.loads(result.stdout)
    assert (result.exit_code, len(answer["axes"]["x"])) == (0, 161)
    assert answer["mean"][-1] == pytest.approx([np.exp(-2)], abs=1e-3)
    assert answer["sd"][-1] == pytest.approx([np.sqrt((1 - np.exp(-4)) / 4)], abs=1e-3)
    assert {path.name for path in tmp_path.iterdir()} == {"rho.csv", "rho.npz", "rho.png"}


def test_a_saved_policy_gives_the_moments_of_riccati(run, problems):
    solution = ocdsl.load(problems / "scalar_riccati.oc").solve("riccati")
    solution.save("run.npz")
    answer = json.loads(run("scalar_riccati", "--from", "run.npz", "--option", "points=161", "--json").stdout)
    assert answer["mean"][-1] == pytest.approx([solution["x"][-1]], abs=1e-3)
    assert answer["sd"][-1] == pytest.approx([solution.sd["x"][-1]], abs=1e-3)


def test_backward_and_killed_give_the_desirability(run, problems):
    solution = ocdsl.load(problems / "scalar_riccati.oc").solve("riccati")
    answer = json.loads(
        run("scalar_riccati", "--backward", "--killed", "--option", "points=321", "--json").stdout
    )
    psi = CubicSpline(answer["axes"]["x"], answer["values"][0])(solution["x"][0])
    assert -np.log(psi) == pytest.approx(solution.objective, rel=2e-3)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("ornstein_uhlenbeck", "--option points=many", "give a whole number"),
        ("ornstein_uhlenbeck", "--option steps=3", "no option 'steps'"),
        ("ornstein_uhlenbeck", "--out rho.txt", "must end in"),
        ("ornstein_uhlenbeck", "--from run.npz", "the policy is for x, u, but this problem has x"),
        ("spring", "", "spring.oc:4"),
    ],
)
def test_bad_input_exits_2(run, problems, name, flags, message):
    ocdsl.load(problems / "scalar_riccati.oc").solve("riccati").save("run.npz")
    result = run(name, *flags.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
