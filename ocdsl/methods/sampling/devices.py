"""Where paths are run: on the CPU, or on an NVIDIA GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ocdsl.methods.method import option
from ocdsl.model.errors import ProblemError

if TYPE_CHECKING:
    from ocdsl_codegen import Compiled, Kernel, OnGpu

Device = Literal["cpu", "cuda"]


def device_option() -> Any:
    return option("cpu", "cpu, or cuda to run the paths on an NVIDIA GPU")


def available(device: object) -> Device:
    """The device, if it can be used. Nothing falls back on another."""
    if not isinstance(device, str) or device not in ("cpu", "cuda"):
        raise ProblemError(f"the option 'device' cannot be {device!r}; give cpu or cuda")
    if device == "cpu":
        return "cpu"
    from ocdsl_codegen.gpu.driver import NoGpu, driver

    try:
        driver()
    except NoGpu as missing:
        raise ProblemError(f"the device cuda needs {missing}") from None
    return "cuda"


def lanes_on(device: Device) -> int | None:
    """For a kernel's builder. On the CPU it chooses for itself."""
    from ocdsl_codegen.targets.cuda import WARP

    return WARP if available(device) == "cuda" else None


def compiled_for(device: Device, kernel: Kernel, plain: Mapping[str, int] | None = None) -> Compiled | OnGpu:
    from ocdsl_codegen import OnGpu, compile_kernel

    return OnGpu(kernel, plain) if available(device) == "cuda" else compile_kernel(kernel)
