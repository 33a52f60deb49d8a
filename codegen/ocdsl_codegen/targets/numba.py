"""A kernel as a module that needs only numba.

The body is one intrinsic, so numba has nothing to type and its compile time does not grow with the model.
"""

from ocdsl_codegen.kernel import Argument, Kernel
from ocdsl_codegen.targets.llvm import print_llvm

_MODULE = '''\
"""A generated kernel of {lanes} lanes. Any numba function can call `task`."""

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

ARGUMENTS = [{types}]
# How many array entries make one entry of the kernel's: scratch has one for each lane.
WIDTHS = [{widths}]
BODY = r"""
{body}
"""


@intrinsic
def task(typing, index, {names}):
    def generate(context, builder, signature, args):
        module = binding.parse_assembly(BODY)
        module.triple, module.data_layout = builder.module.triple, builder.module.data_layout
        context.active_code_library.add_llvm_module(module)
        values = [args[0]]
        for kind, width, arg in zip(ARGUMENTS, WIDTHS, args[1:]):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, arg)
                size = builder.udiv(array.nitems, array.nitems.type(width))
                values += [array.data, builder.trunc(size, ir.IntType(32))]
            else:
                values.append(arg)
        shape = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(cgutils.get_or_insert_function(builder.module, shape, "{symbol}"), values)

    return types.void(types.int32, *ARGUMENTS), generate


@intrinsic
def claim(typing, queue):
    def generate(context, builder, signature, args):
        counter = context.make_array(queue)(context, builder, args[0]).data
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(queue), generate


SIGNATURE = (types.int64[::1], types.int64, types.boolean, *ARGUMENTS)


@njit(nogil=True, no_cfunc_wrapper=True, _nrt=False)
def run(queue, tasks, once, {names}):
    """Runs tasks from the counter that threads share, and says whether any may be left."""
    while True:
        index = claim(queue)
        if index >= tasks:
            return False
        task(index, {names})
        if once:
            return index + 1 < tasks
'''


def print_numba(kernel: Kernel, symbol: str) -> str:
    """The module's source. `symbol` names the body, and must differ between the kernels of one process."""
    return _MODULE.format(
        lanes=kernel.lanes,
        types=", ".join(map(_type, kernel.arguments)),
        widths=", ".join(str(kernel.lanes if a.kind == "scratch" else 1) for a in kernel.arguments),
        names=", ".join(argument.symbol for argument in kernel.arguments),
        body=print_llvm(kernel, symbol),
        symbol=symbol,
    )


def _type(argument: Argument) -> str:
    if argument.kind == "scalar":
        return f"types.{argument.type}"
    return f'types.Array(types.{argument.type}, 1, "C", readonly={argument.kind == "input"})'
