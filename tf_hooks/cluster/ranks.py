"""The rank that a launcher other than TensorFlow's has given this process."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

# The nearest launcher comes first: horovodrun may use mpirun, and either may run inside a Slurm job.
_VARIABLES = (
    ("HOROVOD_RANK", ("HOROVOD_SIZE",)),
    ("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",)),
    ("PMI_RANK", ("PMI_SIZE",)),
    ("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")),
)


class Rank(NamedTuple):
    number: int
    size: int
    #: The variable that holds the number.
    variable: str


def of_this_process() -> Rank | None:
    """Returns None where no launcher has set one.

    Raises:
        ValueError: If the variables do not make a rank.
    """
    for variable, size_variables in _VARIABLES:
        if _text(variable):
            number = _whole_number(variable)
            size_variable = next(filter(_text, size_variables), None)
            if size_variable is None and number == 0:
                return Rank(0, 1, variable)
            if size_variable is None:
                raise ValueError(f"{variable} is {number}, and {size_variables[0]} is not set. Set both, or neither.")
            size = _whole_number(size_variable)
            if number >= size:
                raise ValueError(
                    f"{variable} is {number}, and {size_variable} is {size}. Ranks count from 0, so it must be less."
                )
            return Rank(number, size, variable)
    return None


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _whole_number(variable: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", _text(variable)):
        raise ValueError(f"{variable} must be a whole number from 0. Received: {os.environ[variable]!r}.")
    return int(_text(variable))
