"""A kernel as CUDA C++, for nvcc or NVRTC. A lane is a thread, and a task is a warp.

Every thread computes the uniform values for itself. Lanes meet only in reductions and in outputs.
"""

import math
from collections.abc import Mapping

from ocdsl_codegen.kernel import Argument, Kernel
from ocdsl_codegen.targets import c
from ocdsl_codegen.values import F32, F64, U64, Region, Value

WARP = 32
_MOST_LOCAL = 1024  # bytes; a thread's own memory is reserved for every thread that the GPU could hold

PRELUDE = """\
#ifdef __CUDACC_RTC__
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <stdint.h>
#endif
#pragma nv_diag_suppress 177, 550 /* values that nothing reads */

namespace lanes {
const unsigned all = 0xffffffffu;

template <class To, class From> __device__ __forceinline__ To view(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* The upper half meets the lower until one lane is left. Sums commute, so every lane has that result. */
template <class T> __device__ __forceinline__ T reduce_add(T x) {
    for (int half = 16; half > 0; half /= 2) x += __shfl_xor_sync(all, x, half);
    return x;
}

template <class T> __device__ __forceinline__ T reduce_min(T x) {
    for (int half = 16; half > 0; half /= 2) {
        const T upper = __shfl_xor_sync(all, x, half);
        x = x < upper ? x : upper;
    }
    return __shfl_sync(all, x, 0); /* the lanes may differ in the sign of a zero */
}

template <class T> __device__ __forceinline__ T reduce_or(T x) { return __any_sync(all, x) != 0; }

__device__ __forceinline__ uint64_t wide_product(uint32_t a, uint32_t b) {
    return (uint64_t)__umulhi(a, b) << 32 | a * b;
}

/* For rare inputs, and kept out of the hot code. */
template <class T> static __device__ __noinline__ T slow_sin(T x, bool rare, T fast) {
    return rare ? sin(x) : fast;
}
template <class T> static __device__ __noinline__ T slow_cos(T x, bool rare, T fast) {
    return rare ? cos(x) : fast;
}
template <class T> static __device__ __noinline__ T slow_fmod(T x, T y, bool rare, T fast) {
    return rare ? fmod(x, y) : fast;
}
}
"""


def print_cuda(kernel: Kernel, fixed: Mapping[str, int] | None = None) -> str:
    """A file that defines `extern "C" __global__ void NAME(int32_t tasks, ...)`, for a kernel of 32 lanes.

    Launch it as `NAME<<<warps, 32>>>(tasks, ...)`, with any number of warps: they share the tasks out.
    The rest of the parameters are `parameters(kernel)`. An array is a device pointer and an `int32_t` size.
    A scratch needs `size * 32 * warps` entries, and an input at least `least_size`.
    Scalars that are `fixed` ignore what is passed, so the compiler drops the branches that they rule out.
    Compile it as C++17, without fast maths or flushing to zero.
    """
    return f'{PRELUDE}\nextern "C" {cuda_function(kernel, kernel.name, fixed)}'


def cuda_function(kernel: Kernel, name: str, fixed: Mapping[str, int] | None = None) -> str:
    """The `__global__` function alone, for a file that has the `PRELUDE` and perhaps other kernels."""
    if kernel.lanes != WARP:
        raise ValueError(f"a CUDA kernel has {WARP} lanes, not {kernel.lanes}")
    return _Printer(kernel, fixed or {}).function(name)


def parameters(kernel: Kernel) -> list[Argument]:
    """The arguments that a launch passes: all but the short scratches, which each thread has for itself."""
    return [argument for argument in kernel.arguments if not _is_local(argument)]


def _is_local(argument: Argument) -> bool:
    return argument.length is not None and argument.length * argument.type.itemsize <= _MOST_LOCAL


def _is_word(value: Value) -> bool:
    """Whether it surely fits 32 bits."""
    return any(
        v.op == "constant" and v.detail < 2**32 for v in (value.args if value.op == "and" else [value])
    )


def _parameter(argument: Argument) -> str:
    type, name = c.c_type(argument.type), argument.symbol
    # `restrict` would let an access to an output move across a barrier.
    return {
        "scalar": f"{type} {name}",
        "input": f"const {type} *__restrict__ {name}, int32_t n{name}",
        "output": f"{type} *{name}, int32_t n{name}",
        "scratch": f"{type} *__restrict__ {name}, int32_t n{name}",
    }[argument.kind]


class _Printer(c.Printer):
    def __init__(self, kernel: Kernel, fixed: Mapping[str, int]) -> None:
        super().__init__(kernel)
        self.fixed = fixed
        self.apart = False  # whether each lane is in a pass of its own through a loop

    def function(self, name: str) -> str:
        body = ["const int32_t lane = threadIdx.x;"]
        for a in self.kernel.arguments:
            if _is_local(a):
                body.append(f"{c.c_type(a.type)} {a.symbol}[{max(a.length or 0, 1)}];")
            elif a.kind == "scratch":  # an entry's lanes lie side by side, so a warp reads them at once
                body.append(f"{a.symbol} += (int64_t)blockIdx.x * n{a.symbol} * {WARP} + lane;")
        task = [f"{c.c_type(v.type)} {symbol};" for v, symbol in self.variables.items()]
        task += self.region(self.kernel.body)
        body += c.braced("for (int32_t task = blockIdx.x; task < tasks; task += gridDim.x)", task)
        passed = ", ".join(["int32_t tasks", *map(_parameter, parameters(self.kernel))])
        return "\n".join([*c.braced(f"__global__ void __launch_bounds__({WARP}) {name}({passed})", body), ""])

    def name(self, value: Value) -> str:
        if value.op == "constant" and value.type.kind == "f" and not math.isfinite(value.detail):
            bits = int(value.detail.view(f"u{value.type.itemsize}"))
            return f"lanes::view<{c.c_type(value.type)}>({bits:#x}{'u' if value.type == F32 else 'ull'})"
        return super().name(value)

    def region(self, region: Region) -> list[str]:
        printed = (o for o in region.operations if o in self.live and o.op != "index")
        return [line for operation in printed for line in self.statement(operation)]

    def statement(self, o: Value) -> list[str]:
        if o.op in ("reduce", "redo"):
            return [
                f"const {c.c_type(o.type)} {self.name(o)} = {self.expression(o, [*map(self.name, o.args)])};"
            ]
        if o.op == "loop" and o.detail.independent and not self.apart:
            return self.spread(o)
        if o.op == "store" and not self.apart:
            return ["__syncwarp();", self.store(o), "__syncwarp();"]
        return super().statement(o)

    def spread(self, loop: Value) -> list[str]:
        index, count = self.name(loop.detail.operations[0]), self.name(loop.args[0])
        self.apart = True
        body = self.region(loop.detail)
        self.apart = False
        head = f"for (int32_t {index} = lane; {index} < {count}; {index} += {WARP})"
        return ["__syncwarp();", *c.braced(head, body), "__syncwarp();"]

    def store(self, o: Value) -> str:
        """Between barriers: every lane has read the old value, and will see the new one."""
        index, value, inside = map(self.name, o.args)
        place, condition = self.place(o, [index]), inside if o.varying else f"lane == 0 && {inside}"
        if (term := self.increment(o)) is not None:
            # Not for a race: the warp goes on without waiting for the old value.
            return f"if ({condition}) atomicAdd(&{place}, {self.name(term)});"
        return f"if ({condition}) {place} = {value};"

    def increment(self, store: Value) -> Value | None:
        """The x of a uniform `output[i] += x`, if nothing was stored since the load."""
        index, total, _ = store.args
        if store.varying or store.type != F64 or total.op != "add":
            return None
        old, term = total.args
        if old.op != "load" or old.detail is not store.detail or old.region is not store.region:
            return None
        clamped, operations = old.args[0], store.region.operations
        same = clamped.op == "select" and clamped.args[2].op == "select" and clamped.args[2].args[2] is index
        between = operations[operations.index(old) : operations.index(store)]
        return term if same and not any(o.op in ("store", "loop", "when") for o in between) else None

    def place(self, o: Value, args: list[str]) -> str:
        if not isinstance(o.detail, Argument):
            return self.variables[o.detail]
        strided = o.detail.kind == "scratch" and not _is_local(o.detail)
        return f"{o.detail.symbol}[{f'(int64_t){args[0]} * {WARP}' if strided else args[0]}]"

    def expression(self, o: Value, args: list[str]) -> str:
        match o.op:
            case "argument" if o.detail.name in self.fixed:
                return str(int(self.fixed[o.detail.name]))
            case "size" if _is_local(o.detail):
                return str(max(o.detail.length, 1))
            case "view":
                return f"lanes::view<{c.c_type(o.type)}>({args[0]})"
            case "reduce":
                return f"lanes::reduce_{o.detail}({args[0]})"
            case "redo":
                # A branch that the whole warp takes needs no point at which to meet again.
                slow = f"lanes::slow_{o.detail}({', '.join(args[3:])}, {args[1]}, {args[2]})"
                return f"{args[0]} ? {slow} : {args[2]}"
            case "fma" if o.args[2] is self.kernel.value(-0.0, o.type):
                # A product that must not be fused with a later sum.
                return f"__{'f' if o.type == F32 else 'd'}mul_rn({args[0]}, {args[1]})"
            case "mul" if o.type == U64 and all(map(_is_word, o.args)):
                return f"lanes::wide_product({args[0]}, {args[1]})"
        return super().expression(o, args)
