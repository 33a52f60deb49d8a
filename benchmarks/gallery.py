"""Check, derive, solve and plot each bundled problem as it stands, and write docs/gallery.md.

python benchmarks/gallery.py [--keep FOLDER] [NAME ...]

It fails if a step does, or if a problem's steps take over a minute together. With --keep, solutions are
saved in that folder, and one that is there already is only drawn again.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import ocdsl
from ocdsl.bundled import title

DOCS = Path(__file__).parents[1] / "docs"
LIMIT = 60  # seconds
SCALE, COLOURS = 0.5, 128
IN_README = "spring"  # it is kept at its full size
FAMILIES = {
    "Deterministic problems": "direct pmp",
    "Linear-quadratic problems": "riccati",
    "On a grid": "hjb linear_bellman",
    "Path integrals and smoothing": "path_integral laplace smoother",
    "Learned controllers": "pice",
    "Model predictive control": "mppi",
    "Dynamic programming": "dp value_iteration policy_iteration kl",
    "Learning from experience": "monte_carlo td actor_critic q_learning dyna prioritized_sweeping",
    "Many joints and agents": "variational coordination",
}
OPENING = """# Gallery

Each bundled problem, with the picture that `ocdsl solve problems/NAME.oc --seed 1 --plot NAME.png` draws.
[reports.md](reports.md) says how to read the pictures. `python benchmarks/gallery.py` writes this page.
It fails if a problem does not check, derive, solve and plot within a minute."""


def failure(problem: Path, saved: Path, picture: Path) -> str:
    """Of the commands as a user runs them, each in a process of its own."""
    deadline = time.monotonic() + LIMIT
    for command, *flags in (
        ["check"],
        ["derive"],
        ["solve", "--seed=1", f"--out={saved}", f"--plot={picture}"],
    ):
        call = [sys.executable, "-c", "from ocdsl.cli import main; main()", command, problem, *flags]
        try:
            done = subprocess.run(call, capture_output=True, text=True, timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return f"{command} ran past {LIMIT} s"
        if done.returncode:
            return f"{command} failed: {done.stderr.strip()}"
    return ""


def shrink(picture: Path, name: str) -> None:
    with Image.open(picture) as image:
        size = [round(side * (1 if name == IN_README else SCALE)) for side in image.size]
        small = image.convert("RGB").resize(size, Image.Resampling.BOX)
    palette = small.quantize(COLOURS, Image.Quantize.MAXCOVERAGE, kmeans=1000, dither=Image.Dither.NONE)
    palette.save(DOCS / "pictures" / f"{name}.png", optimize=True)


def entry(problem: Path, method: str) -> str:
    comments = itertools.takewhile(lambda line: line.startswith("#"), problem.read_text("utf-8").splitlines())
    pieces = " ".join(line.lstrip("# ") for line in comments).split("`")
    pieces[::2] = [re.sub(r"[*_<\[$]", r"\\\g<0>", prose) for prose in pieces[::2]]
    heading, picture = f"### [{problem.name}](../problems/{problem.name})", f"pictures/{problem.stem}.png"
    return f"{heading}\n\n{'`'.join(pieces)} Solved by `{method}`.\n\n![{title(problem)}]({picture})"


def write_page(methods: dict[Path, str]) -> None:
    parts = [OPENING]
    for family, members in FAMILIES.items():
        entries = [entry(problem, method) for problem, method in methods.items() if method in members.split()]
        parts += [f"## {family}", *entries] if entries else []
    (DOCS / "gallery.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def main() -> int:
    problems = ocdsl.examples()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these; the page is left as it is")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    given = parser.parse_args()
    if unknown := set(given.names) - problems.keys():
        parser.error(f"there is no problem '{min(unknown)}'")
    names, methods = given.names or list(problems), {}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in names:
            saved, picture, began = folder / f"{name}.npz", Path(scratch, f"{name}.png"), time.monotonic()
            if saved.exists():
                ocdsl.load_solution(saved).plot(picture)
            elif reason := failure(problems[name], saved, picture):
                print(f"{name:<28}{reason}", flush=True)
                continue
            methods[problems[name]] = method = ocdsl.load_solution(saved).method
            print(f"{name:<28}{method:<18}{time.monotonic() - began:5.1f} s", flush=True)
            shrink(picture, name)
    if len(methods) == len(problems):
        write_page(methods)
    return len(methods) < len(names)


if __name__ == "__main__":
    sys.exit(main())
