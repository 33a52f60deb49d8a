"""Published problems, solved with default options, with their guesses and without."""

import re

import pytest

import ocdsl

# The optimum, how far off that figure itself may be, and the relative tolerance. Each file names its source.
OPTIMA = {
    "alp_rider": (2030.855489, 1e-6, 1e-5),
    "brachistochrone": (0.824759143157, 1e-12, 5e-6),
    "bryson_denham": (4, 0, 5e-6),
    "bryson_max_range": (1.712314875, 1e-8, 5e-6),
    "cart_pole": (57.94478031, 1e-7, 5e-6),
    "double_integrator_min_time": (2, 0, 5e-6),
    "fuller": (0.2683938385, 1e-8, 2e-5),
    "goddard_cops": (1.012836918, 1e-8, 2e-6),
    "goddard_three_phase": (18550.8718638, 1e-6, 5e-6),
    "hanging_chain": (5.068480111, 1e-8, 5e-6),
    "hypersensitive": (3.362056948, 1e-7, 5e-6),
    "particle_steering": (0.5545708783, 1e-9, 5e-6),
    "shuttle_reentry": (34.14118428, 1e-7, 5e-6),
    "van_der_pol_state_bound": (2.953701334, 1e-7, 5e-6),
}
OTHER_LOCAL_OPTIMA = {"cart_pole": 58.80766746, "alp_rider": 2030.85658}  # each holds at tol = 1e-9


@pytest.mark.parametrize("guessed", [True, False], ids=["guessed", "unaided"])
@pytest.mark.parametrize("name", OPTIMA)
def test_published_optimum(problems, name, guessed):
    text = (problems / f"{name}.oc").read_text()
    solution = ocdsl.parse(text if guessed else re.sub(r"(?m)^guess .*$", "", text)).solve()
    optimum, doubt, rtol = OPTIMA[name]
    if not guessed:
        optimum = min(
            optimum, OTHER_LOCAL_OPTIMA.get(name, optimum), key=lambda v: abs(v - solution.objective)
        )
    assert solution.method == "direct"
    assert solution.objective == pytest.approx(optimum, rel=rtol)
    assert solution.diagnostics["hamiltonian_variation"] < 1e-5
    assert solution.diagnostics["hamiltonian_gap"] < 1e-6 * optimum
    miss = solution.objective - optimum
    # The alp rider has many local optima close together, and some are a little below the published one.
    assert (miss if name == "alp_rider" else abs(miss)) <= solution.error + doubt
