"""A program as a CUDA file behind the C header. Routines run on the host, and kernels on the device."""

from ocdsl_codegen.kernel import Argument, Kernel
from ocdsl_codegen.targets import cuda
from ocdsl_codegen.targets.c import braced, c_type
from ocdsl_codegen.targets.standalone.c99 import CFiles
from ocdsl_codegen.targets.standalone.routine import Call, Parameter, Routine
from ocdsl_codegen.targets.standalone.scalar import wrapped

_SUPPORT = """\
#include <cuda_runtime.h>
#include <math.h>

#define ALIGNED

namespace {
const cudaStream_t stream = cudaStreamPerThread;

/* An array on the device, for one launch. One that is there already is used in place. */
template <class T> struct Staged {
    const T *given;
    T *device = nullptr;
    size_t bytes;
    cudaError_t &error;

    Staged(const T *given, size_t count, cudaError_t &error)
        : given(given), bytes(count * sizeof(T)), error(error) {
        cudaPointerAttributes place = {};
        if (given && !error) error = cudaPointerGetAttributes(&place, given);
        if (place.type == cudaMemoryTypeDevice || place.type == cudaMemoryTypeManaged) device = (T *)given;
        else if (!error && bytes) error = cudaMallocAsync((void **)&device, bytes, stream);
        copy(device, given);
    }
    ~Staged() {
        if (device && device != given) cudaFreeAsync(device, stream);
    }
    void copy(T *to, const T *from) {
        if (error || !to || !from || to == from) return;
        error = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
    }
    void fetch() { copy((T *)given, device); }
};
}"""


class CudaFiles(CFiles):
    def prelude(self, kernels: list[Kernel]) -> str:
        return f"{cuda.PRELUDE}\n{_SUPPORT}"

    def locals(self, routine: Routine) -> list[Parameter]:
        return [p for p in routine.of("local") if p.kind != "scratch"]

    def kernel(self, kernel: Kernel) -> str:
        """With a launcher that takes arrays of the host or of the device, and waits for the result."""
        declared, passed, staging, fetching = ["int32_t tasks"], ["tasks"], [], []
        for a in cuda.parameters(kernel):
            type, name = c_type(a.type), a.symbol
            if a.kind == "scalar":
                declared.append(f"{type} {name}")
                passed.append(name)
                continue
            declared += [f"const {type} *{name}", f"int32_t n{name}"]
            passed += [f"d{name}.device", f"n{name}"]
            count = f"(size_t)n{name}" + f" * {cuda.WARP} * tasks" * (a.kind == "scratch")
            staging.append(f"Staged<{type}> d{name}({name}, {count}, error);")
            fetching += [f"d{name}.fetch();"] * (a.kind == "output")
        body = ["cudaError_t error = cudaSuccess;", *staging, "if (error) return error;"]
        body += wrapped(f"{kernel.name}<<<tasks, {cuda.WARP}, 0, stream>>>({', '.join(passed)});", "", "    ")
        body += [
            "error = cudaGetLastError();",
            *fetching,
            "return error ? error : cudaStreamSynchronize(stream);",
        ]
        launcher = braced(f"static cudaError_t launch_{kernel.name}({', '.join(declared)})", body)
        return "\n".join(["static " + cuda.cuda_function(kernel, kernel.name), *launcher])

    def launch(self, call: Call, tasks: str, values: dict[Argument, list[str]]) -> list[str]:
        passed = [tasks]
        for a in cuda.parameters(call.callee):
            passed += ["nullptr", values[a][1]] if a.kind == "scratch" else values[a]
        return wrapped(f"if (launch_{call.callee.name}({', '.join(passed)})) return -1;", "", "    ")
