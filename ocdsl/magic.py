"""`%load_ext ocdsl` gives IPython and Jupyter the cell `%%oc`."""

import keyword
import sys
from typing import Any

from ocdsl.model.errors import ProblemError
from ocdsl.problem import Problem, parse


def register(shell: Any) -> None:
    def oc(line: str, cell: str) -> Problem:
        """Read the rest of the cell as a .oc file: `%%oc` defines `problem`, and `%%oc NAME` defines NAME."""
        name = line.partition("#")[0].strip() or "problem"
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ProblemError(f"'{name}' cannot name a problem; write %%oc alone, or with one Python name")
        # The first line is the magic's, so messages count lines as the editor does.
        shell.user_ns[name] = problem = parse(f"\n{cell}")
        for warning in problem.warnings:
            print(problem.model.source.render(warning), file=sys.stderr)
        return problem

    shell.register_magic_function(oc, "cell")
