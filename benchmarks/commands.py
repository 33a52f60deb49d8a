"""Whole-process time and peak memory of the commands that solve nothing, and of refusals.

Run: python benchmarks/commands.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OCDSL = Path(sys.executable).with_name("ocdsl")
ARM = """
param n = 500, nu = 0.1, target = [3, 4]
time t in [0, 2]
state theta[n] = 0
control u[n]
noise W[n] ~ wiener(nu)
dtheta[i] = u[i]*dt + dW[i] for i in 1..n
let miss = [sum(cos(theta)), sum(sin(theta))] - target
minimize integral(u @ u/2) + final(5*miss @ miss)
"""
TIME = "time t in [0, 1]\n"
CASES = {
    "--help": ("--help", "", 0),
    "check, 500-joint arm": ("check", ARM, 0),
    "derive, 500-joint arm": ("derive", ARM, 0),
    "refuse 9^9^9^9": ("check", TIME + "param a = 9^9^9^9", 2),
    "refuse 10^7 states": ("check", TIME + "state x[10^7] = 0\nx' = 0", 2),
    "refuse 10^10 entries": ("check", TIME + "param A = eye(10^5)", 2),
    "refuse 10^6 brackets": ("check", TIME + "param a = " + "(" * 10**6 + "1" + ")" * 10**6, 2),
    "refuse an 11 MB file": ("check", TIME + "param a = 1\n" * 917_000, 2),
}


def run(command, status):
    """Seconds and megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, code, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(code) == status, command
    return time.perf_counter() - start, usage.ru_maxrss / 1000


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "problem.oc")
    for name, (word, text, status) in CASES.items():
        path.write_text(text)
        seconds, megabytes = zip(*(run([OCDSL, word, path], status) for _ in range(7)), strict=True)
        print(f"{name:<24}{statistics.median(seconds):6.2f} s{max(megabytes):7.0f} MB")
