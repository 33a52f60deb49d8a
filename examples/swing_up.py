"""Swings a pole up on a cart with generated code. It needs only NumPy and numba.

ocdsl generate problems/cart_pole_mppi.oc --target numba -o examples/cart_pole.py
python examples/swing_up.py
"""

import cart_pole
import numpy as np

DT = 0.02

params = cart_pole.with_params(goal=0.5)
state, memory = cart_pole.initial_state(params), np.zeros(cart_pole.MPPI_MEMORY)
for k in range(400):
    force = cart_pole.mppi(memory, k * DT, state, params, seed=1)
    state = cart_pole.step(k * DT, state, force, DT, params)

for name, value in zip(cart_pole.STATE_NAMES, state, strict=True):
    print(f"{name} = {value:.3f}")
