"""The hash table of afterstates."""

import numpy as np

from ocdsl.methods.discrete.loops import Integers
from ocdsl.model.expr import Array


def recognise(
    columns: Array,
    pairs: Integers,
    keys: Integers,
    examples: Integers,
    slots: Integers,
    count: int,
    rows: Integers,
) -> tuple[Integers, int]:
    """Numbers the distinct keys from 1, in a hash table that may grow. A stop or a barred pair gets 0."""
    known, bits, width = count, columns.view(np.int64), keys.shape[1]
    if len(slots) < 1.5 * (count + len(pairs)):
        slots, known = np.zeros(1 << int(np.log2(8 * (count + len(pairs)))), np.int32), 1
    mask = np.uint64(len(slots) - 1)
    for k in range(known - count, len(pairs)):  # the keys so far come first, if the table is new
        if k >= 0 and (columns[k, 0] == np.inf or columns[k, 1]):
            rows[k] = 0
            continue
        code = np.uint64(0)
        for j in range(width):
            code = (code ^ np.uint64(keys[count + k, j] if k < 0 else bits[k, j + 2])) * np.uint64(
                0x9E3779B97F4A7C15
            )
            code ^= code >> np.uint64(32)
        slot = (code * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) & mask
        while slots[slot]:
            same = k >= 0
            for j in range(width if same else 0):
                same &= keys[slots[slot], j] == bits[k, j + 2]
            if same:
                break
            slot = (slot + np.uint64(1)) & mask
        if k < 0:
            slots[slot] = count + k
            continue
        if not slots[slot]:
            slots[slot], examples[count] = count, pairs[k]
            for j in range(width):
                keys[count, j] = bits[k, j + 2]
            count += 1
        rows[k] = slots[slot]
    return slots, count
