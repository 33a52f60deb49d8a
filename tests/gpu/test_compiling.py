"""NVIDIA's own compilers take every kind of kernel. They need no GPU."""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ocdsl
from ocdsl.methods.sampling import pice
from ocdsl.methods.sampling.diffusion import diffusion
from ocdsl.methods.sampling.mppi.rollouts import RolloutsKernel
from ocdsl.methods.sampling.mppi.scope import task
from ocdsl.methods.sampling.mppi.update import UpdateKernel
from ocdsl.methods.sampling.pice.choice import chosen
from ocdsl.methods.sampling.pice.kernel import LearningKernel
from ocdsl.methods.sampling.rollout import RolloutKernel
from ocdsl.methods.simulation.kernel import LoopKernel
from ocdsl.methods.simulation.loop import closed, held
from ocdsl_codegen import F32, F64
from ocdsl_codegen.gpu.driver import OPTIONS
from ocdsl_codegen.rows import merging
from ocdsl_codegen.targets.cuda import PRELUDE, cuda_function, print_cuda

MODEL = ocdsl.parse("""
time t in [0, 1]
state x = 0.5, v = 0
control u
noise W
x' = v
dv = (u - sin(x)/(2 + cos(x)))*dt + dW
minimize integral(u^2/2 + x^2) + final(mod(x, 3)^2.3)
""").model
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(scope="module")
def source():
    built = diffusion(MODEL)
    builders = [
        RolloutKernel(built.process, F64, 32),
        LearningKernel(built, chosen(MODEL, pice.Options(layers=1, width=4)), None, F32, 32),
        RolloutsKernel(task(MODEL, own_noise=False, nominal=False), F32, 32),
        UpdateKernel(F32),
        LoopKernel(closed(MODEL, (held(MODEL),)), F64, 32),
    ]
    kernels = [*(builder.kernel for builder in builders), merging(2, 32)]
    return PRELUDE + "".join(f'extern "C" {cuda_function(kernel, kernel.name)}' for kernel in kernels)


def nvcc(source, folder, *flags):
    (folder / "kernels.cu").write_text(source)
    command = ["nvcc", "-arch=sm_90", "-Werror", "all-warnings", *OPTIONS, *flags, "kernels.cu", "-o", "out"]
    done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@needs_nvcc
def test_nvcc_has_no_warning(source, tmp_path):
    assert nvcc(source, tmp_path, "-cubin", "-Xptxas", "-v").count("Compiling entry function") == 6


@needs_nvcc
def test_plain_float32_paths_stay_in_registers(tmp_path):
    kernel = RolloutKernel(diffusion(MODEL).process, F32, 32).kernel
    report = nvcc(
        print_cuda(kernel, {"tracks": 1, "routes": 0, "records": 0}), tmp_path, "-cubin", "-Xptxas", "-v"
    )
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64  # so that 32 warps fit a multiprocessor


def test_nvrtc_needs_no_header(source):
    wheels = [path for folder in sys.path for path in Path(folder).glob("nvidia/*/lib/libnvrtc.so.1?")]
    if not wheels:
        pytest.skip("needs the package nvidia-cuda-nvrtc")
    for builtins in wheels[0].parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc, program, log = ctypes.CDLL(str(wheels[0])), ctypes.c_void_p(), ctypes.create_string_buffer(2**22)
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    # CuPy adds the last two.
    options = [option.encode() for option in (*OPTIONS, "-arch=sm_90", "--device-as-default-execution-space")]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.value.decode()) == (0, "")
