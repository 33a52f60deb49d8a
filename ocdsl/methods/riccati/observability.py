"""The directions of the state that a cost sees, now or later.

Each number is judged against the sizes of the terms that cancel in it, so a small weight or an odd unit
never passes for zero.
"""

from collections import deque
from collections.abc import Iterator
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from ocdsl.model.expr import Array

_UNSEEN = 1e-10  # of the terms that cancel in a number
_LONGEST_CHAIN = 12  # rounding leaves the modes of a longer one far from parallel
_Complex = NDArray[np.complex128]
_Mode = tuple[complex, _Complex]


def observed(rows: Array, row_sizes: Array, matrix: Array, sizes: Array) -> Array:
    """Orthonormal rows that span `rows`, and their products with all the powers of the matrix."""
    basis = _krylov(rows, row_sizes, matrix, sizes)
    # Powers amplify rounding along a fast mode until it seems to be seen, so modes are also tested alone.
    while len(basis):
        reduced = basis @ matrix @ basis.T, abs(basis) @ sizes @ abs(basis.T)
        hidden = _hidden(rows @ basis.T, row_sizes @ abs(basis.T), *reduced)
        if not hidden.size:
            break
        basis = np.linalg.qr(hidden, "complete")[0][:, hidden.shape[1] :].T @ basis
    return basis


def _krylov(rows: Array, row_sizes: Array, matrix: Array, sizes: Array) -> Array:
    n = len(matrix)
    basis, magnitudes, count = np.zeros((n, n)), np.zeros((n, n)), 0
    pending = deque(zip(rows, row_sizes, strict=True))
    while pending and count < n:
        row, size = pending.popleft()
        known = basis[:count]
        for _ in range(2):
            row = row - (known @ row) @ known
        size = size + (magnitudes[:count] @ size) @ magnitudes[:count]
        if (abs(row) > _UNSEEN * size).any():
            basis[count] = row = row / np.linalg.norm(row)
            magnitudes[count] = abs(row)
            pending.append((row @ matrix, magnitudes[count] @ sizes))
            count += 1
    return basis[:count] if count < n else np.eye(n)


def _hidden(rows: Array, row_sizes: Array, matrix: Array, sizes: Array) -> Array:
    """Orthonormal columns that span some modes which the rows do not see (the test of Hautus, 1969)."""
    rates, modes = (part.astype(complex) for part in np.linalg.eig(matrix))
    faint = (abs(rows @ modes) <= _UNSEEN**0.5 * row_sizes @ abs(modes)).all(axis=0)
    for span in _chains(matrix, rates[faint], modes[:, faint]):
        escape = matrix @ span - span @ (span.T @ matrix @ span)
        if all(
            (abs(value).max(axis=1) <= _UNSEEN * size @ abs(span).max(axis=1)).all()
            for value, size in ((rows @ span, row_sizes), (escape, sizes))
        ):
            return span
    found = np.zeros((len(matrix), 0))
    for rate, mode in _candidates(rows, matrix, rates, modes):
        mode = np.where(abs(mode) > 1e-14, mode, 0)
        if (abs(rows @ mode) > _UNSEEN * row_sizes @ abs(mode)).any():
            continue
        if (abs(matrix @ mode - rate * mode) > _UNSEEN * (sizes @ abs(mode) + abs(rate * mode))).any():
            continue
        parts = np.column_stack([mode.real, mode.imag] if rate.imag else [mode.real])
        new, strengths, _ = np.linalg.svd(parts - found @ (found.T @ parts), full_matrices=False)
        if strengths.min() > 1e-3:  # one that is nearly known waits until the others are gone
            found = np.hstack([found, new])
    return found


def _chains(matrix: Array, rates: _Complex, modes: _Complex) -> Iterator[Array]:
    """Orthonormal columns that span each Jordan chain of three or more among these modes.

    Rounding splits k such modes by its k-th root, too far to find them one by one. But they stay nearly
    parallel, and their polynomial is accurate.
    """
    for group in np.unique(abs(modes.T.conj() @ modes) > 0.999, axis=0):
        if 2 < group.sum() <= _LONGEST_CHAIN:
            whole = np.isin(rates, [rates[group], rates[group].conj()])
            factors = ((matrix - rate * np.eye(len(matrix))) / abs(matrix).max() for rate in rates[whole])
            if np.isfinite(product := reduce(np.matmul, factors).real).all():
                yield np.linalg.svd(product)[2][-whole.sum() :].T


def _candidates(rows: Array, matrix: Array, rates: _Complex, modes: _Complex) -> Iterator[_Mode]:
    """The eigenvectors; and, for a repeated eigenvalue, those mixes of its modes that the rows see least."""
    yield from zip(rates, modes.T, strict=True)
    norms = np.linalg.norm(rows, axis=1)
    rows, largest = rows[norms > 0] / norms[norms > 0, None], abs(matrix).max() or 1
    for group in np.unique(abs(rates - rates[:, None]) <= 1e-4 * largest, axis=0):
        if group.sum() < 2 or np.linalg.matrix_rank(rows @ modes[:, group], 1e-3) == group.sum():
            continue
        rate = rates[group].mean()
        rate = rate if abs(rate.imag) > 1e-12 * largest else rate.real
        stacked = np.vstack([(matrix - rate * np.eye(len(matrix))) / largest, rows])
        _, strengths, directions = np.linalg.svd(stacked, full_matrices=False)
        yield from ((rate, direction.conj()) for direction in directions[strengths < _UNSEEN])
