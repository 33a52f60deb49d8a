"""What Tab offers."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from ocdsl.cli.commands import app
from ocdsl.cli.completion import candidates

ROOT = typer.main.get_command(app)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("s", "solve sweep simulate"),
        ("--v", "--version"),
        ("solve --me", "--method"),
        ("solve ", ""),
        ("solve spring.oc --out ", ""),
        ("solve spring.oc --method p", "pmp path_integral pice policy_iteration prioritized_sweeping"),
        ("solve spring.oc --method=ri", "--method=riccati"),
        ("solve spring.oc --device ", "cpu cuda"),
        ("solve spring.oc --option ", "tol= steps= iterations="),
        ("solve --json --set T=3 spring.oc --method hjb --option tol=1 --option p", "points="),
        ("solve spring.oc --method=mppi --option precision=", "precision=float64 precision=float32"),
        ("solve spring.oc --method td --option l", "length= lambda="),
        ("solve missing.oc --option sa", "samples="),
        ("simulate spring.oc --method direct --option h", "horizon="),
        ("generate spring.oc --option sig", "sigma="),
        ("generate spring.oc --target c", "c cuda"),
        ("solve 'spring.oc' --set ", "T="),
        ("sweep portfolio.oc --over 'm", "mu="),
        ("solve missing.oc --set ", ""),
        ("derive spring.oc --form h", "hamiltonian hjb"),
        ("derive spring.oc --format l", "latex"),
        ("examples spr", "spring"),
        ("completion ", "bash zsh fish"),
        ("nonsense ", ""),
    ],
)
def test_candidates(line, expected, problems, monkeypatch):
    monkeypatch.chdir(problems)
    assert candidates(ROOT, f"ocdsl {line}") == expected.split()


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
def test_bash_gets_what_follows_the_last_equals_sign():
    script = """
        eval "$("$0" completion bash)"
        COMP_WORDBREAKS=' =' COMP_LINE='ocdsl derive spring.oc --format=l and more' COMP_POINT=33
        _ocdsl "$0"
        echo "${COMPREPLY[@]}"
    """
    program = Path(sys.executable).with_name("ocdsl")
    assert subprocess.check_output(["bash", "-c", script, program], text=True) == "latex\n"
