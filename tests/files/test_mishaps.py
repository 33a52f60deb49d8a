"""Ctrl-C, a full disk, a closed pipe and a damaged cache lose nothing and show no traceback."""

import json
import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

import ocdsl
from ocdsl.results.files import write_atomically, write_together
from ocdsl_codegen import cache
from ocdsl_codegen.compiler import compilations, compile_function

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and POSIX signals")

# No file can grow past this size, and a write fails as on a full disk.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))"
PRESS = """
import os, signal, {0}
def pressed(*arguments, original={0}.{1}, **keywords):
    os.kill(os.getpid(), signal.SIGINT)
    return original(*arguments, **keywords)
{0}.{1} = pressed
"""


@pytest.fixture
def solve(problems, tmp_path):
    def run(*flags, before="", stdout=subprocess.PIPE):
        start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
        script = f"{start}\n{before}\nimport ocdsl.cli; ocdsl.cli.main()"
        command = [sys.executable, "-B", "-c", script, "solve", problems / "inventory.oc", "--json", *flags]
        return subprocess.run(command, cwd=tmp_path, stdout=stdout, stderr=subprocess.PIPE, text=True)

    return run


def test_on_a_full_disk_the_answer_is_printed_and_what_fits_is_saved(solve, tmp_path):
    (tmp_path / "run.npz").write_text("earlier")
    done = solve("--out", "run.npz", "--out", "run.csv", before=FULL_DISK.format(1000))
    assert (done.returncode, done.stderr) == (2, "error: cannot write 'run.npz': File too large\n")
    assert json.loads(done.stdout)["objective"] == pytest.approx(3.7)
    assert (tmp_path / "run.npz").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["run.csv", "run.npz"]


def test_the_file_is_written_when_standard_output_fails(solve, tmp_path):
    with open("/dev/full", "w") as full:
        done = solve("--out", "full.npz", stdout=full)
    assert done.returncode == 2
    assert done.stderr == "error: cannot write to standard output: No space left on device\n"
    reader, writer = os.pipe()
    os.close(reader)
    done = solve("--out", "closed.npz", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, "")
    for name in ("full.npz", "closed.npz"):
        assert ocdsl.load_solution(tmp_path / name).objective == pytest.approx(3.7)


def test_ctrl_c_ends_a_solve_at_once_and_lets_a_write_finish(solve, tmp_path):
    done = solve("--out", "run.npz", before=PRESS.format("ocdsl.methods.driver", "answer"))
    assert (done.returncode, done.stdout, done.stderr, os.listdir(tmp_path)) == (-signal.SIGINT, "", "", [])
    done = solve("--out", "run.npz", before=PRESS.format("numpy", "savez"))
    assert (done.returncode, done.stderr, os.listdir(tmp_path)) == (-signal.SIGINT, "", ["run.npz"])
    assert ocdsl.load_solution(tmp_path / "run.npz").objective == json.loads(done.stdout)["objective"]


@pytest.mark.parametrize(("presses", "left"), [(1, b"new"), (2, b"old")])
def test_a_second_ctrl_c_gives_up_the_write(presses, left, tmp_path):
    def write(file):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        file.write(b"new")

    (tmp_path / "a").write_bytes(b"old")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_atomically(tmp_path / "a", write)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [left]


def test_files_that_belong_together_change_together(tmp_path):
    def fail(file):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.c").write_bytes(b"old")
    with pytest.raises(ocdsl.ProblemError, match=r"a\.h': No space"):
        write_together({tmp_path / "a.c": lambda file: file.write(b"new"), tmp_path / "a.h": fail})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_link_a_mode_and_a_pipe_stay_what_they_are(tmp_path):
    private, link, pipe = (tmp_path / name for name in ("p" * 250, "link", "pipe"))
    private.touch(0o600)
    link.symlink_to(private)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_together(dict.fromkeys((link, pipe), lambda file: file.write(b"new")))
        assert reader.read() == private.read_bytes() == b"new"
    assert link.is_symlink() and pipe.is_fifo() and stat.S_IMODE(private.stat().st_mode) == 0o600


def first(values):
    return values[0]


def test_a_plain_function_is_cached_and_the_cache_mends_itself(tmp_path, monkeypatch):
    def compiles(values):
        before = len(compilations)
        assert compile_function(first)(values) == values[0]
        return len(compilations) > before

    monkeypatch.setenv("OCDSL_CACHE_DIR", str(tmp_path))
    assert compiles(np.ones(1))
    assert not compiles(np.zeros(2))
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(entry.read_bytes()[:500])
    assert compiles(np.ones(1))
    assert not compiles(np.ones(1))
    assert compiles(np.arange(3))
    monkeypatch.setenv("OCDSL_CACHE_DIR", str(entry))  # nobody can write below a file
    assert compiles(np.ones(1))
