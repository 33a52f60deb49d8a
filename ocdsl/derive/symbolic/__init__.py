"""A problem's optimality conditions, in its own names: derived on the graph, finished and shown by sympy.

A form is a function that writes on a `Page`, or raises `Unfit`. To add one, list it in `FORMS`.
"""

from collections.abc import Callable

from ocdsl.derive.structure import Feature, Unfit
from ocdsl.derive.symbolic import closed
from ocdsl.derive.symbolic.belief import write_belief
from ocdsl.derive.symbolic.bellman import bellman
from ocdsl.derive.symbolic.densities import Diffusion, kolmogorov
from ocdsl.derive.symbolic.derivation import Derivation
from ocdsl.derive.symbolic.glossary import write_glossary
from ocdsl.derive.symbolic.hjb import Hjb, linear_bellman
from ocdsl.derive.symbolic.page import Page
from ocdsl.derive.symbolic.parts import write_parts
from ocdsl.derive.symbolic.pmp import Principle
from ocdsl.derive.symbolic.riccati import Regulator
from ocdsl.derive.symbolic.scope import Scope
from ocdsl.derive.symbolic.special_arcs import write_special_arcs
from ocdsl.derive.symbolic.transversality import Transversality
from ocdsl.model.errors import ProblemError, suggestion
from ocdsl.model.model import Model

__all__ = ["FORMS", "Derivation", "derive"]

_DENSITIES = {"fokker-planck", "kolmogorov", "backward-drift"}


def _hamiltonian(page: Page) -> None:
    if page.scope.noises and not page.scope.model.time.discrete:
        Hjb(page.scope).write_hamiltonian(page)
        return
    principle = Principle(page.scope)
    for phase in page.phases():
        principle.write_hamiltonian(page, phase)


def _pmp(page: Page) -> None:
    principle = Principle(page.scope)
    for phase in page.phases():
        principle.write_hamiltonian(page, phase)
        principle.write_equations(page, phase)
        write_special_arcs(page, principle, phase)
    Transversality(principle).write(page)
    closed.write_extremal(page, principle)


FORMS: dict[str, Callable[[Page], object]] = {
    "belief": write_belief,
    "hamiltonian": _hamiltonian,
    "pmp": _pmp,
    "hjb": lambda page: Hjb(page.scope).write(page),
    "bellman": bellman,
    "linear-bellman": linear_bellman,
    "riccati": lambda page: closed.write_cost_to_go(page, Regulator(page)),
    "fokker-planck": lambda page: Diffusion(page.scope).fokker_planck(page),
    "kolmogorov": kolmogorov,
    "backward-drift": lambda page: Diffusion(page.scope).backward_drift(page),
    "parts": write_parts,
}


def derive(model: Model, form: str | None = None) -> Derivation:
    """One form, or all that apply. Raises Unfit if that leaves none."""
    if form is not None and form not in FORMS:
        raise ProblemError(
            f"unknown form '{form}'; {suggestion(form, FORMS, 'use one of ' + ', '.join(FORMS))}"
        )
    scope = Scope(model)
    pages: dict[str, Page] = {}
    refused: dict[str, Unfit] = {}
    # The Hamiltonian is part of the minimum principle, and under noise of the HJB equation.
    for name in [form] if form else [name for name in FORMS if name != "hamiltonian"]:
        try:
            FORMS[name](page := Page(scope))
            pages[name] = page
        except Unfit as why:
            refused[name] = why
    expected = [form] if form else _expected(scope)
    if not pages:
        raise refused[expected[0]]
    return _assembled(scope, pages, refused, [name for name in expected if name in refused])


def _expected(scope: Scope) -> list[str]:
    """The forms that a problem of this kind usually has, whose absence is worth a line."""
    if scope.has(Feature.NO_OBJECTIVE):
        return ["kolmogorov" if scope.model.time.discrete else "fokker-planck"]
    if scope.model.time.discrete:
        return ["bellman"]
    return ["hjb", *["linear-bellman"] * bool(scope.model.controls)] if scope.noises else ["pmp", "hjb"]


def _assembled(
    scope: Scope, pages: dict[str, Page], refused: dict[str, Unfit], missed: list[str]
) -> Derivation:
    whole = Page(scope)
    if scope.maximize and pages.keys() - _DENSITIES:
        whole.section("Convention")
        whole.say("The objective is maximised, so its negative is the cost that is minimised here.")
    for page in pages.values():
        whole.sections += page.sections
        whole.results |= {name: value for name, value in page.results.items() if name not in whole.results}
    closed.write_shared(whole, pages.keys())
    whole.section("Forms that do not apply")
    for name in missed:
        whole.say(f"There is no {name} form: {refused[name].reason} (line {refused[name].span.line}).")
    write_glossary(whole, whole.sections[:])
    sections = [section for section in whole.sections if section.blocks]
    return Derivation(scope, sections, whole.results, list(pages), refused)
