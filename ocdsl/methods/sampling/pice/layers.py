"""Dense layers in kernel IR. Tiles of sums stay in registers, so that each load feeds several products."""

from collections.abc import Iterator

from ocdsl.lowering.kernel import Window
from ocdsl_codegen import F64, Kernel, Value, fma, lane_sum

_ROW, _TILE = 10, (2, 5)  # with two vectors to a value, each takes 20 registers


def multiply(k: Kernel, vector: Window, rows: int, matrix: Window, columns: int, result: Window) -> None:
    """The matrix lies row by row, and is the same for every path."""
    for first, count in _tiles(k, columns, _ROW):
        totals = [k.variable(k.value(0, result.array.type)) for _ in range(count)]
        for i in k.each(rows):
            entry, weights = vector[i], matrix.array.run(matrix.offset + i * columns + first, count)
            for total, weight in zip(totals, weights, strict=True):
                total.value = fma(entry, weight, total.value)
        for j, total in enumerate(totals):
            result[first + j] = total.value


def add_products(
    k: Kernel,
    sums: Window,
    left: tuple[Window, int],
    right: tuple[Window, int],
    steps: Value,
    *,
    weights: Window | None = None,
    stride: Value | int = 1,
) -> None:
    """Adds the outer products of two vectors, over the paths and the steps.

    A vector is a window and its length. The next entry in memory is the same one at the next step.
    """
    (a, rows), (b, columns) = left, right
    for top, height in _tiles(k, rows, _TILE[0]):
        for first, width in _tiles(k, columns, _TILE[1]):
            totals = [[k.variable(k.value(0, a.array.type)) for _ in range(width)] for _ in range(height)]
            with k.loop(steps) as count:
                step = count * stride
                factors = [shifted(a, step)[top + i] for i in range(height)]
                factors = [factor * weights[step] for factor in factors] if weights else factors
                for j in range(width):
                    entry = shifted(b, step)[first + j]
                    for row, factor in zip(totals, factors, strict=True):
                        row[j].value = fma(factor, entry, row[j].value)
            for i, row in enumerate(totals):
                for j, total in enumerate(row):
                    sums[(top + i) * columns + first + j] += lane_sum(total.value).astype(F64)


def shifted(vector: Window, step: Value | int) -> Window:
    return Window(vector.array, vector.offset + step, vector.stride)


def _tiles(k: Kernel, count: int, length: int) -> Iterator[tuple[Value | int, int]]:
    """The start and length of each: a loop over the whole ones, and then the rest."""
    whole, rest = divmod(count, length)
    if whole > 1:
        with k.loop(whole) as tile:
            yield tile * length, length
    elif whole:
        yield 0, length
    if rest:
        yield whole * length, rest
