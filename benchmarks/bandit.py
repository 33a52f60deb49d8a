"""`ocdsl solve problems/bandit.oc` at several sizes: the seconds and the memory of the whole process.

Run `python benchmarks/bandit.py` on an idle machine. A size is arms × pulls, as in `2x200`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

BANDIT = Path(__file__).parent.parent / "problems" / "bandit.oc"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["2x4", "2x60", "2x200", "2x400", "3x60", "5x25"])
    ocdsl = shutil.which("ocdsl", path=Path(sys.executable).parent) or "ocdsl"
    print(f"{'arms':>5}{'pulls':>7}{'beliefs':>14}{'objective':>14}{'seconds':>9}{'MB':>7}")
    for arms, pulls in (size.split("x") for size in parser.parse_args().sizes):
        command = [ocdsl, "solve", str(BANDIT), "--json", "--set", f"k={arms}", "--set", f"pulls={pulls}"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            answer = json.load(process.stdout)
            megabytes = os.wait4(process.pid, 0)[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        figures = f"{answer['diagnostics']['beliefs']:>14,}{answer['objective']:>14.8f}"
        print(f"{arms:>5}{pulls:>7}{figures}{time.perf_counter() - start:>9.2f}{megabytes:>7.0f}")


if __name__ == "__main__":
    main()
