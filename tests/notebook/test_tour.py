"""The example notebook, run by a real kernel."""

import base64
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TOUR = Path(__file__).parents[2] / "examples" / "tour.ipynb"
MORE = [
    "%%oc not a name\ntime t in [0, 1]",
    "%%oc idle\ntime t in [0, 1]\nstate x = 0\ncontrol u, v\nx' = u\nminimize integral(u^2)",
    "problem.solve('riccati')",
    "%%oc far\ntime t in [0, 1]\nstate x = 0\ncontrol u in [0, 1]\nx' = u\nrequire final(x) == 2\n"
    "minimize integral(u)",
    "far.solve()",
]


def test_the_tour(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(TOUR, as_version=4)
    notebook.cells += [nbformat.v4.new_code_cell(s, metadata={"tags": ["raises-exception"]}) for s in MORE]
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)

    def outputs(part):
        return next(
            cell.outputs for cell in notebook.cells if cell.cell_type == "code" and part in cell.source
        )

    def shown(part, kind):
        (only,) = outputs(part)  # so no plot appears twice
        return only.data[kind]

    def mistake(part):
        (only,) = outputs(part)
        return only.traceback

    assert r"\text{maximize} & \displaystyle x(T)" in shown("maximize final(x)", "text/latex")
    assert r"\sin" in shown("derive", "text/markdown")

    page = shown("problem.solve()", "text/html")
    assert float(re.search(r"objective</th><td[^>]*>([\d.]+)", page)[1]) == pytest.approx(4, abs=1e-5)
    assert base64.b64decode(re.search('base64,([^"]+)', page)[1]).startswith(b"\x89PNG")

    rows = re.findall(r">direct</td><td[^>]*>([\d.]+)", shown("sweep", "text/html"))
    assert list(map(float, rows)) == pytest.approx([2, 4, 6, 8], abs=1e-5)
    assert re.search("riccati</th><td[^>]*>applies", shown("check()", "text/html"))
    agreed = re.search(r"Confirmed: .* agree on ([\d.]+)", shown("verify", "text/html"))
    assert float(agreed[1]) == pytest.approx(1.5)

    assert mistake("thrsut") == [
        "<problem>:5:10: error: unknown name 'thrsut'",
        "  5 | speed' = thrsut",
        "    |          ^^^^^^ did you mean 'thrust'?",
    ]
    assert mistake("not a name")[0].startswith("error: 'not a name' cannot name a problem")
    assert "warning" in outputs("idle")[0].text
    assert "'riccati'" in mistake("'riccati'")[0]
    assert mistake("far.solve()")[0].startswith("no answer from direct (infeasible)")
