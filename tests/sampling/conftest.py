"""Problems whose cost-to-go and control are known without sampling."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import integrate, linalg, stats

import ocdsl

Phi, phi = stats.norm.cdf, stats.norm.pdf


@dataclass
class Case:
    text: str
    objective: float
    control: list
    samples: int = 100_000

    def __post_init__(self):
        self.text = "\n".join(line.strip() for line in self.text.replace(";", "\n").splitlines())

    def scores(self, solution):
        """How many of their own errors the objective and each control are from the truth."""
        control, error = (
            np.concatenate([np.ravel(value) for value in named.values()])
            for named in (solution.control, solution.control_error)
        )
        return abs(solution.objective - self.objective) / solution.error, abs(control - self.control) / error

    @property
    def problem(self):
        return ocdsl.parse(self.text)


def scalar(text, psi, x=0.5, temperature=1, state="", end=1):
    """dx = u dt + dW with unit noise, from its desirability ψ."""
    head = f"time t in [0, {end}]; state x {state} = {x}; control u; noise W; dx = u*dt + dW;"
    slope = (math.log(psi(x + 1e-5)) - math.log(psi(x - 1e-5))) / 2e-5
    return Case(head + text, -temperature * math.log(psi(x)), [slope])


def mean(f, density, low=-12, high=12):
    return integrate.quad(lambda y: f(y) * density(y), low, high, epsabs=1e-13)[0]


def riccati(text, a, b, noise, q, r, g, x, cross=0, linear=0, end=1):
    """Costs (x'Qx + u'Ru)/2 + u'(cross x + linear) and x'Gx/2. `b`, `noise` and `r` are functions of t."""
    n = len(x)
    a, q, g = (linalg.block_diag(np.array(m, float).reshape(n, n), 0) for m in (a, q, g))

    def gain(t, p):
        inputs = np.pad(np.array(b(t), float), ((0, 1), (0, 0)))
        m = inputs.shape[1]
        s = inputs.T @ p + np.column_stack([np.broadcast_to(cross, (m, n)), np.broadcast_to(linear, m)])
        return s, np.linalg.solve(r(t), s)

    def rate(t, flat):
        p = flat.reshape(n + 1, n + 1)
        s, k = gain(t, p)
        change = p @ a + a.T @ p + q - s.T @ k
        change[n, n] += np.trace(np.array(noise(t)) @ p[:n, :n])
        return -change.ravel()

    p = integrate.solve_ivp(rate, (end, 0), g.ravel(), rtol=1e-10, atol=1e-12).y[:, -1].reshape(n + 1, n + 1)
    y = np.append(x, 1)
    return Case(text, y @ p @ y / 2, list(-gain(0, p)[1] @ y))


def fixed(value):
    return lambda t: value


def quadratic_end(x, alpha=2, left=1):
    return math.exp(-alpha * x**2 / (2 * (1 + alpha * left))) / math.sqrt(1 + alpha * left)


def wall(x):
    return 2 * Phi(x) - 1


def exit_side(x):
    return (math.sinh(1 + x) * math.exp(-2) + math.sinh(1 - x)) / math.sinh(2)


EFFORT = "minimize integral(u^2/2)"
COVARIANCE, GAINS = np.array([[1, 0.6], [0.6, 0.8]]), np.array([[1, 0], [0.5, 1], [0, -1]])
PLANE = "state x[2] = [{}, {}]; control u[2]; noise W[2]; dx = u*dt + dW;"
END_VARIANCE = np.array([[1 / 3, 1 / 2], [1 / 2, 1]])

CASES = {
    "end cost": scalar(f"{EFFORT} + final(x^2)", quadratic_end, 1),
    "wall": scalar(f"require x > 0; {EFFORT}", wall),
    "wall as a bound, stated twice": scalar(f"require 2*x >= 0; {EFFORT}", wall, state="in [0, inf]"),
    "wall as a cost": scalar("minimize integral(u^2/2 + 3*(inf if x < 0 else 0))", wall),
    "thin wall": scalar(f"require x < -1e-6 or x > 0; {EFFORT}", wall),
    "thin wall by abs": scalar(f"require abs(x + 1e-4) > 1e-4; {EFFORT}", wall),
    "wall across a seam": scalar(f"require x < 19; {EFFORT}", wall, state="in [0, 20] periodic"),
    "exit at a mirror": scalar(
        "stop when x >= 1; minimize integral(u^2/2 + 1/2)",
        lambda x: math.cosh(x) / math.cosh(1),
        state="in [0, 1] reflecting",
        end="inf",
    ),
    "targets in the plane": Case(
        "param Z = [[1, 0], [0, 1]]; time t in [0, 1];" + PLANE.format(0, 0) + "require final(x) in {Z};"
        "minimize integral(u @ u/2)",
        0.5 + math.log(math.pi),
        [0.5, 0.5],
        samples=10**6,
    ),
    "wall that ends": scalar(f"require t > 0.37 or x > 0; {EFFORT}", lambda x: wall(x / 0.37**0.5)),
    "rooms that touch": scalar(f"require 0 < x <= 0.6 or x > 0.6; {EFFORT}", wall),
    "moving wall": scalar(f"require x > -t; {EFFORT}", lambda x: Phi(x + 1) - math.exp(-2 * x) * Phi(1 - x)),
    "end condition": scalar(f"require final(x) >= 1; {EFFORT}", lambda x: Phi(x - 1)),
    "slits": scalar(
        f"require at(0.37, x < -0.5 or 1 < x < 2); {EFFORT} + final(x^2)",
        lambda x: sum(
            mean(lambda y: quadratic_end(y, left=0.63), stats.norm(x, 0.37**0.5).pdf, *slit)
            for slit in ((-9, -0.5), (1, 2))
        ),
    ),
    "waypoint": scalar(
        f"{EFFORT} + at(0.3, x^2) + 5 + initial(t)", lambda x: quadratic_end(x, left=0.3) / math.e**5
    ),
    "point targets": scalar(
        f"require final(x) in {{-1, 1}}; {EFFORT} + final(x)",
        lambda x: phi(x + 1) * math.e + phi(x - 1) / math.e,
    ),
    "periodic target on the seam": scalar(
        f"require final(x) == 0; {EFFORT}",
        lambda x: sum(phi(x + 3 * n) for n in range(-3, 4)),
        state="in [0, 3] periodic",
    ),
    "periodic": scalar(
        f"{EFFORT} - final(log(1.5 + cos(x)))",
        lambda x: 1.5 + math.cos(x) / math.e**0.5,
        6,
        state="in [0, 2*pi] periodic",
    ),
    "reflecting": scalar(
        f"require x >= 0; {EFFORT} + final(x)",
        lambda x: mean(lambda y: math.exp(-y), lambda y: phi(y - x) + phi(y + x), 0),
        state="in [0, inf] reflecting",
    ),
    "stop before the end": scalar(
        f"stop when x <= 0; {EFFORT} + final(2 if x <= 0 else 0)",
        lambda x: wall(x) + (1 - wall(x)) / math.e**2,
    ),
    "first exit": scalar(
        "stop when abs(x) >= 1; minimize integral(u^2/2 + 1/2) + final(2 if x >= 1 else 0)",
        exit_side,
        end="inf",
    ),
    "first exit at the bounds": scalar(
        f"stop when x <= -1 or x >= 1; {EFFORT} + final(t/2 + x + 1)",
        exit_side,
        state="in [-1, 1]",
        end="inf",
    ),
    "exit beside a wall": scalar(f"require x > 0; stop when x == 2; {EFFORT}", lambda x: x / 2, end="inf"),
    "exit with a long tail": scalar(
        "stop when x <= 0; minimize integral(u^2/2 + 0.0002) + final(1)",
        lambda x: math.exp(-1 - x / 50),
        end="inf",
    ),
    "exit that may never come": Case(
        f"time t in [0, inf]; state x = 0.5; control u; noise W; dx = (1 + u)*dt + dW; stop when x <= 0;"
        f"{EFFORT} - final(1)",
        -math.log(2 - 1 / math.e),
        [-2 * (1 - 1 / math.e) / (2 - 1 / math.e)],
    ),
    "exit from a ring": Case(
        "time t in [0, inf];" + PLANE.format(1.5, 0) + "stop when x @ x <= 1 or x @ x >= 4;"
        "minimize integral(u @ u/2) + final(0 if x @ x <= 1 else inf)",
        -math.log(math.log2(2 / 1.5)),
        [-1 / (1.5 * math.log(2 / 1.5)), 0],
    ),
    "fast exit": Case(
        "time t in [3, inf]; state x = 0.005; control u; noise W; dx = u*dt + dW; stop when abs(x) >= 0.01;"
        "minimize integral(u^2/2 + 5000)",
        math.log(math.cosh(1) / math.cosh(0.5)),
        [100 * math.tanh(0.5)],
    ),
    "slanted wall": Case(
        "time t in [0, 1];"
        + PLANE.format(0.3, 0.1)
        + "require 3*x[1] - 4*x[2] > -2; minimize integral(u @ u/2)",
        -math.log(wall(0.5)),
        list(np.array([0.6, -0.8]) * 2 * phi(0.5) / wall(0.5)),
    ),
    "random start": Case(
        f"time t in [0, 1]; state x ~ normal(0, 1); control u; noise W; dx = u*dt + dW;{EFFORT} + final(x^2)",
        1 / 3 + math.log(3) / 2,
        [0],
    ),
    "start of two values": Case(
        f"time t in [0, 1]; state x ~ choice([0, 3], [0.75, 0.25]); control u; noise W; dx = u*dt + dW;"
        f"{EFFORT} + final(x^2)",
        0.75 + math.log(3) / 2,
        [-0.5],
    ),
    "target that noise reaches through a velocity": Case(
        "time t in [0, 1]; state x = 0, v = 0; control u; noise W; x' = v; dv = u*dt + dW;"
        f"require final(x) == 0.5, final(v) == 0.5; {EFFORT}",
        -stats.multivariate_normal(cov=END_VARIANCE).logpdf([0.5, 0.5]),
        [np.linalg.solve(END_VARIANCE, [0.5, 0.5]).sum()],
        samples=300_000,
    ),
    "unstable drift": riccati(
        "time t in [0, 2]; state x = 0.3; control u; noise W; dx = (x + u)*dt + dW;"
        "minimize integral((x^2 + u^2)/2)",
        1,
        fixed([[1]]),
        fixed([[1]]),
        1,
        fixed([[1]]),
        0,
        [0.3],
        end=2,
    ),
    "stiff drift": replace(
        riccati(
            "time t in [0, 1]; state x = 1; control u; noise W; dx = (u - 100*x)*dt + dW;"
            "minimize integral(100*x^2 + u^2/2)",
            -100,
            fixed([[1]]),
            fixed([[1]]),
            200,
            fixed([[1]]),
            0,
            [1],
        ),
        samples=4000,
    ),
    "linear and cross terms": riccati(
        "time t in [0, 1]; state x = 1; control u; noise W ~ wiener(0.5); dx = 2*u*dt + dW;"
        "minimize integral(x^2 + 3*(u - 2)^2 + u*x - 12)",
        0,
        fixed([[2]]),
        fixed([[0.5]]),
        2,
        fixed([[6]]),
        0,
        [1],
        cross=1,
        linear=-12,
    ),
    "time-varying weight": riccati(
        "time t in [0, 1]; state x = 1; control u; noise W; dx = (1 + t)*u*dt + sqrt(1 + t)*dW;"
        "minimize integral((1 + t)*u^2/2) + final(x^2)",
        0,
        lambda t: [[1 + t]],
        lambda t: [[1 + t]],
        0,
        lambda t: [[1 + t]],
        2,
        [1],
    ),
    "full covariance, three states": riccati(
        f"param nu = {COVARIANCE.tolist()}, B = {GAINS.tolist()}; time t in [0, 1]; state x[3] = [1, 0, -1];"
        "control u[2]; noise W[2] ~ wiener(nu); dx = -x*dt + B @ (u*dt + dW);"
        "minimize integral(u @ inv(nu) @ u + x @ x/2)",
        -np.eye(3),
        fixed(GAINS),
        fixed(GAINS @ COVARIANCE @ GAINS.T),
        np.eye(3),
        fixed(2 * np.linalg.inv(COVARIANCE)),
        np.zeros((3, 3)),
        [1, 0, -1],
    ),
    "two controls, one noise, coupling that varies": riccati(
        "time t in [0, 1]; state x = 1; control a, b; noise W; dx = (a + b)*dt + dW/sqrt(1 + t/2);"
        "minimize integral(a^2 + t*a*b + b^2) + final(x^2)",
        0,
        fixed([[1, 1]]),
        lambda t: [[1 / (1 + t / 2)]],
        0,
        lambda t: [[2, t], [t, 2]],
        2,
        [1],
    ),
    "gain that varies with the state": Case(
        "time t in [0, 1]; state x = 1; control u; noise W; dx = (x/2 + u)*dt + sqrt(1 + x^2)*dW;"
        "minimize integral(u^2/(2*(1 + x^2))) + final(log(x + sqrt(1 + x^2))^2)",
        -math.log(quadratic_end(math.asinh(1))),
        [-2 / 3 * math.asinh(1) * 2**0.5],
    ),
    "a large family with walls": Case(
        "param n = 100; time t in [0, 1]; state x[n] in [0, inf] = 3; control u[n]; noise W[n];"
        "dx[i] = u[i]*dt + dW[i] for i in 1..n; minimize integral(u @ u/2)",
        -100 * math.log(wall(3)),
        [2 * phi(3) / wall(3)] * 100,
        samples=10_000,
    ),
}


@pytest.fixture(scope="session")
def cases():
    return CASES


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", CASES.values(), ids=CASES)
