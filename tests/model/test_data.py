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
        "# " + CLEAN.replace(",", " "),
        CLEAN.replace(",", " ").replace("density\n", "density\n# density only\n"),
        "Density 1976\n" + CLEAN.replace(",", " "),
        "Rows,3\nExported,2024-01-05\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";").replace("\n", ";\r") + ";;\r",
        CLEAN.replace("density\n", "density\n[-],%\n").replace("-1.5", "−1.5"),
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
        (CLEAN.replace(".", ","), "line 2: there are 3 columns here, and 2 above"),
        (CLEAN.replace("1.112", '"1,112"'), "decimal mark or group thousands"),
        ("height;density\n0;1,225\n1.000;1,112\n", "line 2: the mark in '1,225'"),
        (CLEAN.replace("\n0,1.225", "\n#N/A,#DIV/0!"), "line 2: '#DIV/0!' is not a number"),
        ("density\nNaN\n1\n2\n", "line 2: 'NaN' is not a number"),
        ("density\nabout 3\n1\n2\n", "line 2: 'about 3' is not a number"),
        ('density\n1\n""\n2\n', "line 3: a cell is empty"),
        ("gas,density\nair,n/a\nneon,0.9\n", "line 2: 'n/a' is not a number"),
        ("gas,density\nair,1.2\nneon,0.9\nTotal,2.1\n", "line 4: the row 'Total'"),
        ('density,gas\n1.2,"air\n0.9,neon\n', "stray quote"),
        ("height density heat\n0 1.2 3\n1.1 3\n2 1.0 3\n", "line 3: there are 2 columns"),
        ("# Density table\n# height density\n0 1.2\n", "2 columns named"),
        (CLEAN.replace("density", "densty"), "did you mean 'densty'"),
        (CLEAN.replace("height", "density"), "2 columns named"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("density\n", "empty"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        loaded(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#REF!,2\n3,4\n", "line 1: '#REF!'"),
        ("nan,nan\n3,4\n", "line 1: 'nan'"),
        ("1,2,checked\n3,4\n", "line 1: 'checked'"),
        ("1,2\n3,4,5\n", "line 2: there are 3 columns"),
        ("a,b,c\n1,2,\n3,4,\n", "line 2: a cell is empty"),
        ("mass\n1,5\n2,25\n", "decimal commas"),
        ("mass\nabout 3\n4\n", "line 2: 'about 3'"),
        ("1.200;0,5\n3;4\n", "line 1: the mark in '1.200'"),
    ],
)
def test_a_matrix_loses_no_row_or_column(tmp_path, content, message):
    with pytest.raises(ocdsl.ProblemError, match=message):
        loaded(tmp_path, content, 'load("air.csv")')


def test_a_column_among_others_that_are_no_plain_numbers(tmp_path):
    content = 'town,people,2020\n"Oslo; west","1,200",0.125\n"Two\nlines",85,1.250\n"Rome; east",7,3\n'
    assert loaded(tmp_path, content, 'load("air.csv", "2020")').params["data"].tolist() == [0.125, 1.25, 3]


@pytest.mark.parametrize("end", ["\r\n", "\r", " \n\n"])
def test_a_problem_as_people_save_it(tmp_path, problems, end):
    text = (problems / "spring.oc").read_text(encoding="utf-8")
    (tmp_path / "p.OC").write_bytes(("\ufeff" + text.replace("\n", end)).encode())
    assert ocdsl.load(tmp_path / "p.OC").model.expressions == ocdsl.parse(text).model.expressions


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
