"""What a generated file says about how to call it."""

from collections.abc import Collection

PYTHON = {
    "drift": "rate = {name}.drift(0.0, state, control, params)",
    "cost_to_go": "value, standard_error = {name}.cost_to_go(state, params, samples=10_000, seed=1)",
    "policy": "control = {name}.policy(0.0, state)",
    "mppi": "memory = np.zeros({name}.MPPI_MEMORY)  # one for each controller\n"
    "control = {name}.mppi(memory, 0.0, state, params)",
}
C = {
    "drift": "double rate[{name}_N_STATES];\n{name}_drift(0.0, state, control, NULL, rate);",
    "cost_to_go": "double value = {name}_cost_to_go(state, NULL, 10000, 200, 1);",
    "policy": "{name}_policy(0.0, state, control);",
    "mppi": "static double memory[{name}_MPPI_MEMORY];\n"
    "int status = {name}_mppi(memory, 0.0, state, NULL, 1, control);",
}


def python(name: str, entries: Collection[str]) -> str:
    head = f"""\
Each function can be called from Python or from @njit code, is compiled when it is first called, releases the
GIL and keeps no state. None stands for the problem's own values. Bad input raises ValueError.

    import numpy as np
    import {name}

    params = {name}.with_params()  # a copy of PARAMS; name=value changes one
    state, control = {name}.initial_state(params), np.zeros({name}.N_CONTROLS)"""
    return _with_examples(head, PYTHON, name, entries)


def c(name: str, entries: Collection[str], *, cuda: bool) -> str:
    building = (
        "Compile with nvcc -std=c++17, without fast maths. Paths run on the current device, the rest on the\n"
        "host. The controls and results of rollouts may lie on either. Status -1 is an error of CUDA's."
        if cuda
        else "Compile with -O3 -march=native, never with -ffast-math, and link with -lm."
    )
    head = f"""\
{building}

Arrays are stored row by row, and results must not overlap other arguments. NULL stands for the problem's
own values. A function that returns an int returns 0 on success. None keeps state, so threads may share them.

    double state[{name}_N_STATES], control[{name}_N_CONTROLS] = {{0}};
    {name}_initial_state(NULL, state);"""
    return _with_examples(head, C, name, entries)


def _with_examples(head: str, examples: dict[str, str], name: str, entries: Collection[str]) -> str:
    chosen = [text.format(name=name) for entry, text in examples.items() if entry in entries]
    return "\n    ".join([head, *(line for text in chosen for line in text.splitlines())])
