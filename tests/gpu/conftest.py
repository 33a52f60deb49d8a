"""A real GPU if there is one. Else the same CUDA source runs on an emulated warp, with a mock of CuPy."""

import collections
import ctypes
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ocdsl_codegen.gpu import driver

HERE = Path(__file__).parent
GUARD, RUBBISH = 256, 0xFF  # as a float that is NaN
TYPES = {"float": "float32", "double": "float64"}


class Memory:
    """Starts as rubbish, has a guard on each side, and is rubbish again once it is dropped."""

    def __init__(self, size, freed):
        self.size, self.bytes = size, np.full(size + 2 * GUARD, RUBBISH, np.uint8)
        self.ptr = self.bytes.ctypes.data + GUARD
        weakref.finalize(self, lambda held: (held.fill(RUBBISH), freed.append(held)), self.bytes)

    @property
    def intact(self):
        return self.bytes[:GUARD].min() == self.bytes[-GUARD:].min() == RUBBISH


class StandIn:
    """The calls of CuPy that `Driver` makes. Copies and launches are put off until the host waits."""

    def __init__(self, folder):
        self.folder, self.queue, self.live = folder, [], weakref.WeakSet()
        self.freed, self.pinned = collections.deque(maxlen=64), weakref.WeakValueDictionary()
        self.warp = ctypes.CDLL(self.built((HERE / "warp.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)
        runtime = SimpleNamespace(
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
            memcpyAsync=self.copy,
            memsetAsync=self.fill,
            streamSynchronize=self.synchronize,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            Device=lambda: SimpleNamespace(compute_capability="emulated"),
            nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
            compiler=SimpleNamespace(compile_using_nvrtc=self.compile),
            Module=lambda: Module(self),
            alloc=self.alloc,
            get_current_stream=lambda: SimpleNamespace(ptr=0),
        )

    def path(self):
        return str(self.folder / f"{len(list(self.folder.iterdir()))}.so")

    def built(self, source, *flags):
        path = self.path()
        command = ["g++", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", path]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return path

    def compile(self, source, options):
        name, listed = re.search(r"__global__ .* (kernel_\w+)\((.*)\) \{", source).groups()
        declared = [re.match(r"(const )?\w+( \*)?", parameter)[0] for parameter in listed.split(", ")]
        types = ["void *" if "*" in type else type for type in declared]
        values = ", ".join(f"*({type} *)values[{n}]" for n, type in enumerate(declared))
        source += f'extern "C" void call_{name}(void **values) {{ {name}({values}); }}\n'
        source += f'extern "C" const char *types() {{ return "{",".join(types)}"; }}\n'
        path = self.built(source, *options, "-Og", "-include", str(HERE / "cuda.h"))
        return Path(path).read_bytes(), None

    def alloc(self, size):
        self.live.add(memory := Memory(size, self.freed))
        return memory

    def empty_pinned(self, size, dtype):
        array = np.full(size, RUBBISH, dtype)
        self.pinned[id(array)] = array
        return array

    def holds(self, address, size):
        return any(m.ptr <= address <= m.ptr + m.size - size for m in self.live)

    def copy(self, target, source, size, kind, stream):
        device, host = (target, source) if kind == 1 else (source, target)

        def done():
            assert self.holds(device, size)
            assert any(0 <= host - a.ctypes.data <= a.nbytes - size for a in self.pinned.values())
            ctypes.memmove(target, source, size)

        self.queue.append(done)

    def fill(self, address, value, size, stream):
        assert self.holds(address, size)
        self.queue.append(lambda: ctypes.memset(address, value, size))

    def synchronize(self, stream):
        queue, self.queue = self.queue, []
        for step in queue:
            step()
        assert all(memory.intact for memory in self.live), "a kernel wrote outside its arrays"


class Module:
    def __init__(self, cupy):
        self.cupy = cupy

    def load(self, binary):
        path = Path(self.cupy.path())
        path.write_bytes(binary)
        self.library = ctypes.CDLL(str(path))
        self.library.types.restype = ctypes.c_char_p

    def get_function(self, name):
        body, types = getattr(self.library, f"call_{name}"), self.library.types().decode().split(",")

        def launch(grid, block, values):
            assert block == (32,) and 0 < grid[0] < 2**31
            wanted = ["uint64" if t == "void *" else TYPES.get(t, t.removesuffix("_t")) for t in types]
            assert [value.dtype.name for value in values] == wanted
            cells = [np.array(value) for value in values]

            def done():
                arrays = [int(v) for v, t in zip(values, types, strict=True) if t == "void *"]
                assert all(self.cupy.holds(address, 1) for address in arrays)
                pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
                assert not self.cupy.warp.launch(body, pointers, grid[0]), "lanes met at different barriers"

            self.cupy.queue.append(done)

        return launch


@pytest.fixture(scope="session")
def cupy_modules(tmp_path_factory):
    try:
        driver.Driver()
    except driver.NoGpu:
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("needs a GPU, or g++ on Linux")
        stand_in = StandIn(tmp_path_factory.mktemp("emulated"))
        return {"cupy": stand_in, "cupyx": stand_in}
    return {}


@pytest.fixture
def gpu(cupy_modules, monkeypatch):
    """Makes the device cuda work, and gives the list of what is then asked of it."""
    for name, module in cupy_modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    calls, found = [], driver.driver()

    def noted(name, method):
        return lambda *args: (calls.append((name, args[-1])), method(*args))[1]

    for name in ("memory", "pinned", "send", "fetch", "launch"):
        monkeypatch.setattr(driver.Driver, name, noted(name, getattr(type(found), name)))
    yield calls
    driver.driver.cache_clear()


@pytest.fixture
def emulated(gpu, cupy_modules):
    if not cupy_modules:
        pytest.skip("there is a real GPU")
