"""Gives the process another exit status than 1, if a certain error is what ends it."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys

#: That of a job which fails in the same way after a restart. It is EX_DATAERR.
RESTART_IS_FUTILE = 65
FUTILE = "The last run failed at this step too, so restarting will not help"
_STATUS = "tf_hooks_exit_status"


def use_if_uncaught(error: BaseException, status: int) -> None:
    vars(error)[_STATUS] = status


# Registered on import, so that it comes after the functions that the script registers.
@atexit.register
def _exit() -> None:
    status = getattr(getattr(sys, "last_value", None), _STATUS, None)
    if status is not None:
        logging.shutdown()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
