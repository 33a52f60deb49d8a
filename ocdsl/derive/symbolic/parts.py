"""Independent parts: the law of their end states is a product, times a factor for the end cost."""

import sympy as sp

from ocdsl.derive.divergence import divergence
from ocdsl.derive.parts import Parts, independent_parts
from ocdsl.derive.parts.targets import agents
from ocdsl.derive.structure import Feature, Unfit, cost
from ocdsl.derive.symbolic.notation import Applied, Expectation, Notation, Partial
from ocdsl.derive.symbolic.page import Page, joined
from ocdsl.derive.temperature import linearly_solvable
from ocdsl.model.flat import element_name
from ocdsl.model.graph import ZERO
from ocdsl.model.model import Model

_MOST_NAMED = 6  # elements of one part


class Product(Notation):
    """(term, index, last)"""

    text, latex = "prod({0} for {1} in 1..{2})", r"\prod_{{{1}=1}}^{{{2}}} {0}"


def write_parts(page: Page) -> None:
    scope, model = page.scope, page.scope.model
    parts, targeted = _found(model)
    terminal = cost(model).terminal
    if terminal is ZERO and not parts.endings:
        raise Unfit((model.objective or model.time).span, "nothing is asked of the parts at the end")
    chosen = scope.has(Feature.KL)
    (divergence if chosen else linearly_solvable)(model)
    page.section("Independent parts")
    page.say(
        f"The problem has {len(parts)} parts whose dynamics, noises and running costs are independent. ",
        "They meet only at the end. The first has ",
        *joined(_names(model, parts, 0)),
        ", and the last has ",
        *joined(_names(model, parts, len(parts) - 1)),
        ".",
    )
    letters = {
        "temperature": ("λ", "θ", "κ"),
        "desirability": ("ψ", "Ψ", "χ"),
        "part": ("a", "b", "m"),
        "part's state": ("X", "S", "ξ"),
        "end state": ("Y", "Z", "η"),
        "passage": ("K", "σ", "r"),
        "end cost": ("G", "Φ", "C"),
        "end law": ("P", "Q", "q"),
    }
    lam, psi, a, x, y, rho, phi, p = (
        scope.lower(scope.letter(role, *wishes)) for role, wishes in letters.items()
    )
    own = Applied(rho, a, Applied(y, a), Applied(x, a), scope.lower(model.time.symbol))
    page.say(
        *(
            "Let ",
            Applied(x, a),
            " be the state of part ",
            a,
            ", and ",
            Applied(y, a),
            " its state at the end. ",
        ),
        *(
            "Let ",
            own,
            f" be the {'chance' if model.time.discrete else 'density'} of that end without control, ",
        ),
        *("with each path weighted by the exponential of minus its own running cost over ", lam),
        ", the price of the divergence. " if chosen else ". ",
        *("Under the optimal control, the end states have the law ", p, ", which ", psi, " normalises:"),
    )
    page.keep("end_law", page.equate(Applied(p, y), Product(own, a, len(parts)) * sp.exp(-phi / lam) / psi))
    page.equate(phi, scope.lower(terminal), remark=("(at the end)",))
    if parts.endings:
        page.say(
            f"The law is zero unless the end states {'are targets, and ' * targeted}meet what is required."
        )
    if chosen:
        page.say(
            "Each part moves by its declared law, given its end state; that end is drawn from its marginal."
        )
        return
    page.say("So a part's control is the mean, over its own end state, of the control that leads there:")
    slope = Partial(sp.log(psi), Applied(x, a))
    page.keep(
        "part_slope", page.equate(slope, Expectation(Partial(sp.log(own), Applied(x, a)), Applied(y, a)))
    )


def _found(model: Model) -> tuple[Parts, bool]:
    try:
        return agents(model).parts, True
    except Unfit:
        return independent_parts(model), False


def _names(model: Model, parts: Parts, number: int) -> list[str]:
    states, controls = parts[number].states, parts[number].controls
    names = [element_name(model.x, k) for k in states[:_MOST_NAMED]]
    names += [element_name(model.u, k) for k in controls[:_MOST_NAMED]]
    rest = len(states) + len(controls) - len(names)
    return names + [f"{rest} more"] * bool(rest)
