import itertools

import numpy as np
import pytest
import sympy as sp

import ocdsl
from ocdsl.lowering.held import standard
from ocdsl.lowering.sympy import Lowering, cases
from ocdsl.model.calculus import partial
from ocdsl.model.graph import const, get, index, substitute

HEAD = """
param n = 6, E = 0.7, I = 1.3, lambda = 2, lambda_ = 3, xs = [0, 1, 2], ys = [1, 3, 4]
param A = [[sin(i*j + i) for j in 1..n] for i in 1..n], S = A + transpose(A), D = diag([i for i in 1..n])
time t in [0, 1]
state x[n] = 0, y = 0
x' = 0
y' = 0
"""
EXPRESSIONS = [
    "E*y + I^2 - lambda/lambda_",
    "-2*mod(y - 7, 3) + floor(3*y) + ceil(y) + sign(y - 1)",
    "abs(y - 1) + min(y, 0.5, E) + max(y, 2) + clip(3*y, 0, 1) + wrap(10*y)",
    "atan2(y, -E) + asin(y/2) + tanh(y)^2/sqrt(y) + exp(t*log(E))",
    "(y if y > 0.7 and not t > 0.9 else -y) + (y < 0.6 or t >= 2)",
    "(inf if y > 5 else 0) + y",
    "x @ A @ x + x @ S @ x + x @ D @ x",
    "sum((x[i+1] - x[i])^2 for i in 1..n-1)",
    "sum(x[i]*x[j]/(i + j) for i in 1..n, j in 1..n if i < j)",
    "sum(x[i] * (1 if i == 1 else 2 if i < 4 else 3) for i in 1..n)",
    "sum(x[mod(i, n) + 1]*sin(x[i]) for i in 1..n)",
    "prod(x) + max(x) - min(x) + all(x[i] > 0.55 for i in 1..n) + any(x[i] > 0.9 for i in 1..n)",
    "norm(tanh(A @ tanh(A @ x))) + trace(A) + x @ eye(n) @ x",
    "x @ inv(D + S @ S) @ x + det(A)",
    "interp(y, xs, ys) * y",
    "[y, 2*y, y^2][1 + (t > 0.6)]",
]


def lowering(model):
    count = itertools.count()
    return Lowering(model, lambda *wishes: f"{wishes[0]}_{next(count)}")


def value(lower, expr, point):
    known = {lower.array(s): v for s, v in (point | dict(lower.model.param_values)).items()}
    known |= {name: lower.model.value(d.source) for name, d in lower.data.items() if d.source.op != "interp"}
    numbers = {}
    for name, array in known.items():
        for at, number in np.ndenumerate(array):
            numbers[name[tuple(k + 1 for k in at)] if at else name] = sp.Float(number)
    expr = standard(lower.written_out(expr))
    while expr.has(sp.Sum, sp.Product):
        expr = expr.replace(
            lambda e: isinstance(e, sp.Sum | sp.Product),
            lambda e: (sp.Add if isinstance(e, sp.Sum) else sp.Mul)(
                *(
                    e.function.subs(dict(zip(e.variables, at, strict=True)))
                    for at in itertools.product(*(range(a, b + 1) for _, a, b in e.limits))
                )
            ),
        )
    return float(expr.xreplace(numbers))


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_an_expression_and_its_derivatives_keep_their_values(text):
    model = ocdsl.parse(f"{HEAD}let e = {text}").model
    (x, y), e, lower = model.x, model.lets["e"], lowering(model)
    lower.symmetric.add(sp.IndexedBase("S"))
    lower.diagonal.add(sp.IndexedBase("D"))
    rng = np.random.default_rng(0)
    point = {x: rng.uniform(0.5, 1, 6), y: 0.8, model.time.symbol: 0.7}
    at = model.at(point)
    for expr in (e, partial(e, y)):
        assert value(lower, lower(expr), point) == pytest.approx(at(expr), rel=1e-12)
    i = index(1, 6)
    slope = partial(e, x, [i])
    ((letter, _, _),) = lower.indices([i])
    element = lower(slope, [i]).xreplace({letter: sp.Integer(2)})
    assert value(lower, element, point) == pytest.approx(at(substitute(slope, {i: const(2)})), rel=1e-12)


def test_names_that_sympy_reserves_are_plain_symbols():
    model = ocdsl.parse(f"{HEAD}let e = E*I + lambda - lambda_").model
    assert lowering(model)(model.lets["e"]).free_symbols == set(
        map(sp.Symbol, ["E", "I", "lambda", "lambda_"])
    )


def test_sharing_is_kept():
    lets = "".join(f"let a{k + 1} = sin(a{k})*a{k} + a{k}\n" for k in range(400))
    model = ocdsl.parse(f"{HEAD}let a0 = y\n{lets}").model
    lower = lowering(model)
    result = lower(model.lets["a400"])
    assert sum(sp.count_ops(known.value) for known in lower.definitions.values()) < 400 * 30
    numbers = {sp.Symbol("y"): sp.Float(-0.5)}
    for name, known in lower.definitions.items():
        numbers[name] = known.value.xreplace(numbers)
    assert float(result.xreplace(numbers)) == pytest.approx(model.at({model.x[1]: -0.5})(model.lets["a400"]))


def test_a_range_is_cut_where_its_formula_changes():
    text = "time t in [0, 1]\nstate x[50] = 0\nx[1]' = 1\nx[i]' = x[i-1] for i in 2..49\nx[50]' = 2"
    i = index(1, 50)
    found = cases(i, get(ocdsl.parse(text).model.states[0].dynamics[0].rate, i))
    assert [found[0].data, found[1].data[2:], found[2].data] == [1, (2, 49), 50]


def test_a_huge_exponent_is_not_worked_out():
    model = ocdsl.parse(f"{HEAD}let e = ((2*y)^1000)^9000000").model
    assert lowering(model)(model.lets["e"]).has(sp.Float)
