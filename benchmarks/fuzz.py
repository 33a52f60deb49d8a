"""Fuzzes the front end: parsing, building, warnings and every method's `fit`. It needs atheris.

Run `python benchmarks/fuzz.py FOLDER -max_total_time=60`; the flags are libFuzzer's. The corpus grows in
FOLDER/corpus. A fault is any exception but a ProblemError, a Python warning, or a run of over 3 seconds.
The search goes on after one, and FOLDER/faults gets a short problem for each place that fails.
"""

import hashlib
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import atheris

ROOT = Path(__file__).parent.parent
SECONDS, MEMORY = 3, 4 * 2**30
TOKEN = re.compile(r"[A-Za-z_]\w*|\d+(?:\.\d+)?|\.\.|[<>=!]=|\S")
EXTREMES = "0 -1 1 2 0.5 inf -inf 1e308 1e-320 2^63 1000 t pi [] [1,2] [[1]] (0..0) {1} (1>0)".split()


def seeds():
    """The problems, the tests' files, and the problems that the tests spell out."""
    texts = [path.read_text() for top in ("problems", "tests") for path in (ROOT / top).rglob("*.oc")]
    for path in (ROOT / "tests").rglob("*.py"):
        blocks = path.read_text().split('"""')[1::2]
        texts += [block for block in blocks if re.search(r"^\s*time \w+ in", block, re.MULTILINE)]
    return [re.sub(r"#.*\n", "\n", text).strip() for text in texts if len(text) < 2000]


SEEDS = seeds()
LINES = [line for text in SEEDS for line in text.splitlines() if line.strip()]
FUNCTIONS = sorted({name for text in SEEDS for name in re.findall(r"\b(\w+)\(", text)})
VALID = {}  # as an ordered set


def mutated(data, most, seed):
    """Mostly by tokens and lines, since a change of bytes seldom gets past the parser."""
    rng, text = random.Random(seed), data.decode(errors="ignore")
    if text not in VALID and rng.random() < 0.9:  # mistakes pile up, and hide all that follows the builder
        text = rng.choice(list(VALID) or SEEDS)
    tokens, lines = list(TOKEN.finditer(text)), text.splitlines()
    if not tokens or rng.random() < 0.1:
        return atheris.Mutate(data, most)
    if rng.random() < 0.25:
        k = rng.randrange(len(lines))
        lines[k : k + rng.randrange(2)] = rng.choice([[], [rng.choice(LINES)]])
        return "\n".join(lines).encode()[:most]
    operands = [t for t in tokens if t[0][0].isalnum() and not re.match(r"\(| [\w(]", text[t.end() :])]
    token = rng.choice(operands if operands and rng.random() < 0.85 else tokens)
    old, other, extreme = token[0], rng.choice(operands or tokens)[0], rng.choice(EXTREMES)
    choices = [extreme, extreme, other, other, f"{rng.choice(FUNCTIONS)}({old})", f"{old}[{extreme}]"]
    choices += [f"({old} {rng.choice('+ - * / ^ @ < == and'.split())} {e})" for e in (other, extreme)]
    choices += [f"({old} if {other} > 0 else {extreme})", f"{rng.choice(FUNCTIONS)}({old}, {other})"]
    new = rng.choice(choices) if old[0].isalnum() else rng.choice(tokens)[0]
    return (text[: token.start()] + new + text[token.end() :]).encode()[:most]


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


def fault(text):
    """Where it fails and the traceback, or None."""
    from ocdsl.model.build.data import DataFiles
    from ocdsl.model.errors import ProblemError
    from ocdsl.model.recipe import Recipe
    from ocdsl.problem import Problem
    from ocdsl_grammar import parse

    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            str(Problem(Recipe(parse(text, "fuzz.oc"), DataFiles(None))).check())
        VALID[text] = None
    except ProblemError:
        pass
    except (Exception, TooSlow) as error:
        last = [f for f in traceback.extract_tb(error.__traceback__) if "ocdsl" in f.filename][-1]
        return f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}", traceback.format_exc()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return None


def main():
    corpus, faults = (Path(sys.argv[1], name) for name in ("corpus", "faults"))
    for folder in (corpus, faults):
        folder.mkdir(parents=True, exist_ok=True)
    for text in SEEDS:
        (corpus / hashlib.sha1(text.encode()).hexdigest()).write_text(text)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.signal(signal.SIGVTALRM, too_slow)

    def run(data):
        text = data.decode(errors="ignore")
        if found := fault(text):
            path = faults / f"{found[0]}.oc"
            if not path.exists() or len(text) < len(path.read_text()):
                path.write_text(text)
                path.with_suffix(".txt").write_text(found[1])

    with atheris.instrument_imports(include=["ocdsl", "ocdsl_grammar"]):
        import ocdsl.problem  # noqa: F401

        flags = [f"-artifact_prefix={faults}/", "-max_len=2000", "-len_control=0", "-rss_limit_mb=0"]
        atheris.Setup([sys.argv[0], str(corpus), *flags, *sys.argv[2:]], run, custom_mutator=mutated)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
