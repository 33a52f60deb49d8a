"""The IR means the same on every back end, and refuses what has no meaning."""

import numpy as np
import pytest

from ocdsl_codegen import BOOL, F32, F64, I32, I64, U32, Kernel, any_lane, lane_min, lane_sum, select
from ocdsl_codegen.kernel import walk


def test_a_loop_carries_values_and_leaves_early(run):
    k = Kernel("collatz", 8)
    lengths, turns = k.output("lengths", I32), k.output("turns", I32)
    with k.paths(2) as path:
        n, length = k.variable(path + 1), k.variable(k.value(0, I32))
        with k.loop(10**9):
            now = n.value
            k.exit_if(~any_lane(now > 1))
            n.value = select(now > 1, select((now & 1).eq(0), now >> 1, 3 * now + 1), now)
            length.value += (now > 1).astype(I32)
            turns[k.task] += 1
        lengths[path.astype(I32)] = length.value
    out, count = np.full(29, -1, np.int32), np.zeros(2, np.int32)
    run(k, 2, {"lengths": out[:27], "turns": count})
    known = [0, 1, 7, 2, 5, 8, 16, 3, 19, 6, 14, 9, 9, 17, 17, 4, 12, 20, 20, 7, 7, 15, 15, 10, 23, 10, 111]
    assert list(out) == [*known, -1, -1]  # the stores past the end were dropped
    assert list(count) == [16 + 19, 20 + 111]


def test_scratch_is_each_paths_own_and_gathers_are_clamped(run):
    k = Kernel("memory", 8)
    table, out, rows = k.input("table", F32), k.output("out", F32), k.scratch("rows", F32)
    with k.loop(rows.size) as row:
        rows[row] = (10 * row + k.lane).astype(F32)
    out[k.lane], out[k.lane + 8], out[k.lane + 16] = table[k.lane - 2], rows[k.lane - 2], rows[1]
    out[24] = table[99] + k.input("empty", F32)[0]
    result = np.zeros(25, np.float32)
    run(k, 1, {"table": [5, 6, 7], "out": result, "rows": 4, "empty": []})
    assert list(result) == [5, 5, 5, 6, 7, 7, 7, 7, 0, 1, 2, 13, 24, 35, 36, 37, *range(10, 18), 7]


@pytest.mark.parametrize("width", [1, 64])
def test_reductions_have_one_order(run, width):
    k = Kernel("reductions", width)
    x, out = k.input("x", F32)[k.lane], k.output("out", F32)
    out[0], out[1] = lane_sum(x), lane_min(x)
    for place, limit in ((2, -1e9), (3, 1e9)):
        with k.when(any_lane(x > limit)):
            out[place] = 1
    values = np.random.default_rng(0).normal(0, 1e3, width).astype(np.float32)
    result, total = np.zeros(4, np.float32), values
    run(k, 1, {"x": values, "out": result})
    while len(total) > 1:
        total = total[: len(total) // 2] + total[len(total) // 2 :]
    assert list(result) == [total[0], values.min(), 1, 0]


def test_casts_saturate_and_integers_wrap(run):
    k = Kernel("casts", 8)
    x, out = k.input("x", F64)[k.lane], k.output("out", I64)
    whole = x.astype(I32)
    results = [whole, whole + 1, whole.view(U32) >> 31, whole >> 31, x.astype(F32).view(U32), x.astype(BOOL)]
    for row, value in enumerate(results):
        out[k.lane + 8 * row] = value.astype(I64)
    values, result = np.array([1.9, -1.9, 0, 1e30, -1e30, np.inf, -0.0, np.nan]), np.zeros((6, 8), np.int64)
    run(k, 1, {"x": values, "out": result})
    top = 2**31 - 1
    expected = np.array([1, -1, 0, top, -top - 1, top, 0, -top - 1], np.int32)
    bits = values.astype(np.float32).view(np.uint32)
    assert np.array_equal(result, [expected, expected + 1, expected < 0, expected >> 31, bits, values != 0])


def test_no_name_reaches_the_code(run):
    names = ["lambda", "lambda_", "int", "np", "task", "θ", "φ", '"""\nimport os', "*/ %x {0}", "KERNEL_BODY"]
    k = Kernel('1 */ """ \\', 2)
    k.output("out", F64)[0] = sum(k.scalar(name, F64) * 2**n for n, name in enumerate(names))
    result = np.zeros(1)
    run(k, 1, dict.fromkeys(names, 1) | {"out": result})
    assert result[0] == 2 ** len(names) - 1


def test_work_is_shared_and_leaves_loops_but_not_branches():
    k = Kernel("placing", 4)
    a, out = k.scalar("a", F64), k.output("out", F64)
    with k.loop(3) as i:
        square = a * a
        with k.when(i.eq(1)):
            cube = a * a * a
            out[0] = cube
        unused = square / 7
    assert square.region is k.body and not square.varying
    assert cube.region.conditional
    assert sum(operation.op == "mul" for operation in walk(k.body)) == 2
    assert unused not in k.live()


def test_mistakes_are_refused_while_building():
    k = Kernel("mistakes", 4)
    x = k.scalar("x", F64)
    with k.loop(2) as i:
        pass
    mistakes = [
        lambda: x + x.astype(F32),
        lambda: k.lane + 0.5,
        lambda: k.lane / 2,
        lambda: bool(x < 1),
        lambda: i + 1,
        lambda: k.when(k.lane < 2).__enter__(),
        lambda: k.exit_if(x < 1),
        lambda: k.variable(k.lane, varying=False),
        lambda: k.output("out", I32).__setitem__(0, k.lane),
        lambda: Kernel("odd", 3),
    ]
    for mistake in mistakes:
        with pytest.raises((TypeError, ValueError)):
            mistake()
