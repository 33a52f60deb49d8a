"""Anderson's (1965) acceleration of a fixed-point iteration."""

from collections import deque

import numpy as np

from ocdsl.model.expr import Array

_MEMORY = 6
_SETBACK = 3  # a residual this many times the least so far clears the memory


class Mixer:
    def __init__(self) -> None:
        self._past: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)
        self._least = np.inf

    def __call__(self, point: Array, step: Array, residual: Array, weights: Array) -> Array:
        """The mix of the latest stepped points whose weighted residual is least."""
        size = float(np.linalg.norm(residual * weights))
        if size > _SETBACK * self._least:
            self._past.clear()
            self._least = size
        self._least, stepped = min(self._least, size), point + step
        self._past.append((stepped, residual))
        if len(self._past) < 2 or not size:
            return stepped
        points, residuals = (np.array(rows) for rows in zip(*self._past, strict=True))
        residuals *= weights
        products = residuals @ residuals.T
        ridge = 1e-10 * np.trace(products) * np.eye(len(products))
        shares = np.linalg.solve(products + ridge, np.ones(len(products)))
        mixed: Array = shares / shares.sum() @ points
        # A mix that goes against the step is heading for a fixed point that is unstable.
        return mixed if ((mixed - point) * weights) @ residuals[-1] > 0 else stepped
