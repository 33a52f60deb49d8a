"""Each file in `bad/` stands beside the exact messages that it gets."""

import random
import re
from pathlib import Path

import pytest

import ocdsl

BAD = sorted((Path(__file__).parent / "bad").glob("*.oc"))


def messages(text):
    try:
        problem = ocdsl.parse(text)
    except ocdsl.ProblemError as error:
        assert error.diagnostics and all(d.message and d.fix for d in error.diagnostics)
        return str(error)
    return "\n".join(map(problem.model.source.render, problem.check().warnings))


@pytest.mark.parametrize("path", BAD, ids=lambda path: path.stem)
def test_golden(path, golden):
    golden(path.with_suffix(".txt"), messages(path.read_text(encoding="utf-8")) + "\n")


WORDS = """x u t dt dW i n 0 1 -1 2.5 inf pi [ ] ( ) , = == <= .. ^ * / @ ' ~ if else for in and not
[1,2] [[1,0],[0,1]] final(x) next(x) integral(u) at(1,x) sum(x) {1,2} 1..3 x[1] free periodic "a"
state param let require during""".split()


def mutated(text, rng):
    tokens = re.findall(r"\w+(?:\.\d+)?|\n|[^\w\s]+| +", re.sub("#.*", "", text))
    for _ in range(rng.choice([1, 1, 2, 3])):
        k = rng.randrange(len(tokens))
        operands = [j for j, token in enumerate(tokens) if token[:1].isalnum()]
        match rng.randrange(5):
            case 0:
                tokens[k] = ""
            case 1:
                tokens[k] += f" {rng.choice(WORDS)} "
            case 2:
                tokens[rng.choice(operands)] = rng.choice(WORDS)
            case _:
                tokens[rng.choice(operands)] = tokens[rng.choice(operands)]
    return "".join(tokens)


@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_file_gets_a_verdict_or_a_diagnostic(seed, problems):
    rng = random.Random(seed)
    paths = [*sorted(problems.glob("*.oc")), *sorted((Path(__file__).parent / "tour").glob("*.oc")), *BAD]
    texts = [path.read_text(encoding="utf-8") for path in paths]
    outcomes = [messages(mutated(rng.choice(texts), rng)) for _ in range(300)]
    assert 10 < sum("error" in outcome for outcome in outcomes) < 295


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent / "tour").glob("*.oc")), ids=lambda path: path.stem
)
def test_the_tour_of_the_language_is_accepted(path):
    """Each file's first line is its class."""
    report = ocdsl.load(path).check()
    assert (f"# {report.problem_class}", report.warnings) == (path.read_text("utf-8").splitlines()[0], ())
