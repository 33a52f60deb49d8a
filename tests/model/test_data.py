import numpy as np
import pytest

import ocdsl

CLEAN = "height,density\n0,1.225\n1000,1.112\n2000,-1.5e-1\n"


def loaded(tmp_path, content, call='load("air.csv", "density")'):
    (tmp_path / "air.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    (tmp_path / "p.oc").write_text(f"param data = {call}, k = 1\ntime t in [0, 1]")
    return ocdsl.load(tmp_path / "p.oc")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", ", ").replace("density", "Density "),
        "Standard atmosphere\n\n" + CLEAN.replace("\n1000", "\n,\n1000") + "\n\n",
        CLEAN.replace("density\n", "density\nm,kg/m³\n"),
        "# " + CLEAN.replace("1.112", '"1.112"'),
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    np.testing.assert_array_equal(loaded(tmp_path, content).params["data"], [1.225, 1.112, -0.15])
    assert loaded(tmp_path, content, 'load("air.csv")').params["data"][1].tolist() == [1000, 1.112]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.112", "n/a"), "line 3: 'n/a' is not a number"),
        (CLEAN.replace(",1.112", ""), "line 3: a cell is empty"),
        (CLEAN.replace(".", ","), "3 columns under 2 headings"),
        (CLEAN.replace("1.112", '"1,112"'), "decimal mark or group thousands"),
        ("height;density\n0;1,225\n1.000;1,112\n", "line 3: the mark in '1.000'"),
        (CLEAN.replace("density", "densty"), "did you mean 'densty'"),
        (CLEAN.replace("height", "density"), "2 columns named"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("density\n", "empty"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        loaded(tmp_path, content)


def test_npy_is_read_without_pickle(tmp_path):
    np.save(tmp_path / "a.npy", np.eye(2, dtype=int))
    np.testing.assert_array_equal(loaded(tmp_path, "", 'load("a.npy")').params["data"], np.eye(2))
    for bad in (np.array([{}], dtype=object), np.array([1j])):
        np.save(tmp_path / "b.npy", bad)
        with pytest.raises(ocdsl.ProblemError, match="cannot read"):
            loaded(tmp_path, "", 'load("b.npy")')


def test_a_problem_keeps_the_data_that_it_read(tmp_path):
    problem = loaded(tmp_path, CLEAN)
    (tmp_path / "air.csv").unlink()
    assert problem.with_params(k=2).params["data"][0] == 1.225
