"""The gallery has every bundled problem. `benchmarks/gallery.py` solves them all."""

import pytest

import ocdsl


@pytest.mark.parametrize("name", ocdsl.examples())
def test_a_bundled_problem_checks_and_is_in_the_gallery(name, problems):
    problem, docs = ocdsl.load(problems / f"{name}.oc"), problems.parent / "docs"
    assert not problem.warnings
    assert any(verdict.applies for verdict in problem.check().methods.values())
    assert f"(pictures/{name}.png)" in (docs / "gallery.md").read_text("utf-8")
    assert (docs / "pictures" / f"{name}.png").is_file()


def test_the_kolmogorov_equation_in_discrete_time(problems):
    assert "ψ(k, x) = E_{w} [ψ(k + 1, x - dt*x + w)]" in ocdsl.load(problems / "smoothing.oc").derive().text()
