"""The registry. With no method named, the first one that fits runs."""

from typing import Any

from ocdsl.methods.grid.hjb import HJB
from ocdsl.methods.method import Method
from ocdsl.methods.riccati import RICCATI
from ocdsl.methods.sampling import PATH_INTEGRAL
from ocdsl.methods.trajectory import DIRECT
from ocdsl.methods.trajectory.indirect import PMP

METHODS: dict[str, Method[Any]] = {
    method.name: method for method in (RICCATI, DIRECT, PMP, PATH_INTEGRAL, HJB)
}
