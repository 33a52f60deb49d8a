import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import ocdsl
from ocdsl.cli.commands import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_solve_says_what_it_did_and_why(run, problems):
    result = run("solve", problems / "spring.oc")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "direct: the first that fits" in result.stdout
    assert "control 'u' is bounded (line 6)" in " ".join(result.stdout.split())


def test_json_with_a_param_set(run, problems):
    answer = strict(
        run("solve", problems / "spring.oc", "--set", "T=3*pi", "--option", "tol=1e-7", "--json").stdout
    )
    keys = "status method seed objective error control control_error terms variables trajectory diagnostics"
    assert set(keys.split()) <= answer.keys()
    assert (answer["status"], answer["objective"]) == ("solved", pytest.approx(6, abs=1e-6))
    assert list(answer["trajectory"]) == ["t", "x", "v", "u"]
    assert answer["terms"] == {"final(x)": pytest.approx(6)}


def test_the_seed_that_was_picked_repeats_the_run(run, problems):
    words = ("solve", problems / "delayed_choice.oc", "--option", "samples=20000", "--json")
    first = strict(run(*words).stdout)
    assert strict(run(*words, "--seed", first["seed"]).stdout)["objective"] == first["objective"]
    assert strict(run(*words).stdout)["seed"] != first["seed"]


def test_files_hold_the_answer(run, problems, tmp_path):
    outputs = ("--out", "a.csv", "--out", "a.json", "--out", "a.npz", "--plot", "a.png")
    assert run("solve", problems / "multiplicative_noise.oc", *outputs).exit_code == 0
    saved, rows = ocdsl.load_solution("a.npz"), list(csv.DictReader((tmp_path / "a.csv").open()))
    assert strict((tmp_path / "a.json").read_text()) == saved.to_dict()
    np.testing.assert_array_equal([float(row["x[2]"]) for row in rows], saved["x"][:, 1])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "a.json", "a.npz", "a.png"]


def test_no_answer_is_exit_1_and_still_json(run, tmp_path):
    (tmp_path / "far.oc").write_text(
        "time t in [0, 1]\nstate x = 0\ncontrol u in [0, 1]\nx' = u\n"
        "require final(x) == 2\nminimize integral(u)"
    )
    result = run("solve", "far.oc", "--json", "--out", "a.npz")
    assert (result.exit_code, strict(result.stdout)["status"]) == (1, "infeasible")
    assert "infeasible" in result.stderr
    assert not (tmp_path / "a.npz").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method riccati", "'riccati' does not apply: control 'u' is bounded"),
        ("--method drect", "did you mean 'direct'?"),
        ("--option tolerance=1", "no option 'tolerance'"),
        ("--option tol=-1", "cannot be -1"),
        ("--option tol=nan", "give a number"),
        ("--option steps=2.5", "whole number"),
        ("--option tol", "NAME=VALUE"),
        ("--set t=1", "did you mean 'T'?"),
        ("--set T=2pi", "2*pi"),
        ("--set T=-1", "the horizon runs from 0 to -1"),
        ("--set T=1/0", "division by zero"),
        ("--seed -1", "seed"),
        ("--out a.xlsx", ".csv, .json, .npz"),
        ("--plot nowhere/a.png", "no folder"),
        ("--from absent.npz", "cannot read"),
    ],
)
def test_bad_input_is_exit_2(run, problems, words, message):
    result = run("solve", problems / "spring.oc", *words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_unreadable_files(run, tmp_path):
    (tmp_path / "latin.oc").write_bytes("time t in [0, 1]\n# größe".encode("latin-1"))
    for name, message in {
        "latin.oc": "latin.oc:2: this is not UTF-8",
        "absent.oc": "cannot read",
        ".": "cannot read",
    }.items():
        result = run("check", name)
        assert result.exit_code == 2 and message in result.stderr


def test_check_gives_each_method_s_verdict(run, problems, tmp_path):
    methods = strict(run("check", problems / "spring.oc", "--json").stdout)["methods"]
    assert [(name, m["applies"], m["line"]) for name, m in methods.items()][:2] == [
        ("riccati", False, 6),
        ("direct", True, None),
    ]
    (tmp_path / "two.oc").write_text("time t in [0, T]\nstate x = y\nx' = 0")
    result = run("check", "two.oc", "--json")
    assert result.exit_code == 2
    assert [(d["line"], d["column"]) for d in strict(result.stdout)["diagnostics"]] == [(1, 15), (2, 11)]


def test_derive_in_each_format(run, problems):
    for name, sign in {"text": "p_x", "latex": "\\", "markdown": "$$"}.items():
        assert sign in run("derive", problems / "spring.oc", "--form", "pmp", "--format", name).stdout
    result = run("derive", problems / "spring.oc", "--form", "linear-bellman")
    assert result.exit_code == 2 and "no noise" in result.stderr


def test_examples_are_listed_and_copied_but_overwrite_nothing(run, problems, tmp_path):
    assert len(run("examples").stdout.splitlines()) == len(list(problems.glob("*.oc")))
    assert run("examples", "spring").exit_code == 0
    assert (tmp_path / "spring.oc").read_bytes() == (problems / "spring.oc").read_bytes()
    (tmp_path / "spring.oc").write_text("mine")
    assert run("examples", "spring").exit_code == run("examples", "sprng").exit_code == 2
    assert (tmp_path / "spring.oc").read_text() == "mine"


def test_methods_lists_the_options(run):
    assert "samples" in run("methods").stdout


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        ("--help", "numpy lark rich"),
        ("check delayed_choice.oc", "casadi matplotlib numba scipy sympy"),
        ("solve spring.oc", "matplotlib numba scipy sympy rich"),
    ],
)
def test_a_command_imports_only_what_it_needs(problems, words, unwanted):
    script = "import atexit, sys, ocdsl.cli; atexit.register(lambda: print(*sys.modules)); ocdsl.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *words.split()], cwd=problems, capture_output=True, check=True
    )
    assert not set(done.stdout.decode().splitlines()[-1].split()) & set(unwanted.split())
