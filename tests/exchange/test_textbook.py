"""Classic finite problems as a student writes them, through the commands that follow a solve."""

import csv

import pytest

import ocdsl

FOREST = (
    "enum Act = {wait, cut}; param p = 0.1; time t in 0..inf; state age in 1..3 = 1; control act in Act; "
    "noise fire ~ bernoulli(p); next(age) = 1 if act == cut or fire == 1 else min(age + 1, 3); "
    "maximize total(0.9^t*([0, 1, 2][age] if act == cut else 4*(age == 3)))"
)
GAMBLER = (
    "time t in 0..inf; state x in 0..100 = 25; control stake in 1..50; noise heads ~ bernoulli(0.4); "
    "require stake <= min(x, 100 - x); next(x) = x + stake*(2*heads - 1); stop when x == 0 or x == 100; "
    "maximize final(x == 100)"
)
SECRETARY = (
    "time t in 1..11; state best in 0..1 = 1; control hire in {0, 1}; noise record ~ bernoulli(1/(t + 1)); "
    "next(best) = record; stop when hire == 1; maximize final(best*t/10 if t <= 10 else 0)"
)
KNAPSACK = (
    "param weight = [5, 4, 6, 3], worth = [10, 40, 30, 50]; time i in 1..5; state room in 0..10 = 10; "
    "control take in 0..1; next(room) = room - take*weight[i]; maximize total(take*worth[i])"
)


def parsed(text):
    return ocdsl.parse(text.replace("; ", "\n"))


@pytest.mark.parametrize(
    ("text", "exact"),
    [(GAMBLER, 0.4**2), (SECRETARY, 0.3 * sum(1 / k for k in range(3, 10))), (KNAPSACK, 90)],
    ids=["gambler", "secretary", "knapsack"],
)
def test_closed_forms_also_by_way_of_arrays(text, exact, tmp_path):
    parsed(text).to_arrays().save(tmp_path / "arrays.npz")
    for problem in (parsed(text), ocdsl.load(tmp_path / "arrays.npz")):
        assert problem.solve().objective == pytest.approx(exact)


def test_labels_reach_sweeps_and_files(tmp_path):
    table = parsed(FOREST).sweep({"p": [0.1, 2]})
    assert (table["objective"][0], table["act"][0]) == (pytest.approx(26.244), "wait")
    assert "wait" in str(table)
    table.plot(tmp_path / "sweep.png")
    table.rows[0].solution.save(tmp_path / "forest.table.csv")
    with (tmp_path / "forest.table.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["act"] for row in rows] == ["wait"] * 3
    assert [float(row["(value)"]) for row in rows] == pytest.approx([26.244, 29.484, 33.484])
