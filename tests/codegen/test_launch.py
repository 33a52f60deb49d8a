"""Threads, forks, Ctrl-C and the cache."""

import os
import subprocess
import sys

import pytest

from ocdsl_codegen import cache, share

KERNEL = """
import os, signal, sys, threading
import numpy as np
from ocdsl_codegen import *
from ocdsl_codegen.compiler import compilations

def build(constant):
    k = Kernel("walk", 16)
    out, rows, scale = k.output("out", F64), k.scratch("rows", F64, 1), k.scalar("scale", F64)
    with k.paths(k.scalar("blocks", I32)) as path:
        rows[0] = Noise(k.value(1, U64), k.value(0, U32), path).normals(k.value(0, I32), F64)[0]
        out[2 * k.task] += lane_sum(rows[0])
    out[2 * k.task + 1] = scale * constant
    return compile_kernel(k)

def launch(kernel, tasks=64, blocks=50, scale=1, threads=2, out=None):
    out = np.zeros((tasks, 2)) if out is None else out
    kernel(tasks, {"out": out, "blocks": blocks, "scale": scale}, threads)
    return out
"""
REPORT = "print(launch(build({}), scale={})[0, 1], len(compilations))"


def start(folder, code):
    environment = os.environ | {"OCDSL_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", KERNEL + code]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.split()


@pytest.fixture(scope="module")
def walk():
    names = {}
    exec(KERNEL, names)
    return names


def test_results_do_not_depend_on_the_threads(walk):
    kernel = walk["build"](1)
    alone = walk["launch"](kernel, threads=1)
    assert alone.all()
    for threads in (2, 3, 100):
        assert (walk["launch"](kernel, threads=threads) == alone).all()


def test_an_output_that_would_be_copied_is_refused(walk):
    with pytest.raises(TypeError, match="contiguous"):
        walk["launch"](walk["build"](1), out=walk["np"].zeros((64, 4))[:, ::2])


@pytest.mark.parametrize(("blocks", "work"), [(1, 1), (16, 1e4), (16, 1e6), (10**7, 1e5), (1000, 1e10)])
def test_shares_cover_the_blocks_with_little_waste(blocks, work):
    tasks, each = share(blocks, work)
    assert (tasks - 1) * each < blocks <= tasks * each
    assert each == 1 or each * work < 1e9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_ctrl_c(tmp_path):
    code = """
kernel = build(1)
before = launch(kernel)
if os.fork() == 0:
    os._exit(not ((launch(kernel) == before).all() and threading.active_count() == 2))
print(os.wait()[1])
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    launch(kernel, tasks=10**6, blocks=10**5)  # an hour's work
except KeyboardInterrupt:
    print((launch(kernel) == before).all())
"""
    assert finish(start(tmp_path, code)) == ["0", "True"]


def test_the_cache_is_shared_never_stale_and_mends_itself(tmp_path):
    together = [start(tmp_path, REPORT.format(3, 1)) for _ in range(4)]
    assert [finish(process)[0] for process in together] == ["3.0"] * 4
    (entry,) = (tmp_path / "kernels").iterdir()
    # A new argument compiles nothing; a new constant under the same name does.
    both = f"{REPORT.format(3, 2)}; {REPORT.format(4, 2)}"
    assert finish(start(tmp_path, both)) == ["6.0", "0", "8.0", "1"]
    whole = entry.read_bytes()
    entry.write_bytes(whole[:2000] + bytes(100) + whole[2100:])
    assert finish(start(tmp_path, both)) == ["6.0", "1", "8.0", "1"]


def test_a_cache_that_cannot_be_used_is_a_miss(tmp_path, monkeypatch, walk):
    monkeypatch.setenv("OCDSL_CACHE_DIR", str(tmp_path))
    cache.write("a", b"code")
    assert cache.read("a") == b"code"
    (cache.directory() / "a").rename(cache.directory() / "b")
    (cache.directory() / "c").write_bytes(b"")
    (cache.directory() / "d").mkdir()
    cache.write("d", b"code")
    assert [cache.read(key) for key in "abcd"] == [None] * 4
    assert len(list(cache.directory().iterdir())) == 3
    # Nobody can write below a file, whatever their rights.
    monkeypatch.setenv("OCDSL_CACHE_DIR", str(cache.directory() / "c"))
    assert walk["launch"](walk["build"](17))[0, 1] == 17
