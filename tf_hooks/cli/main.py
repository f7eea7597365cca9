"""Parses the command line. A command's module, and with it TensorFlow, is imported only to run it."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import tf_hooks
from tf_hooks.common.formatting import printable
from tf_hooks.common.redaction import redacted

BAD_INPUT = 2
_WITHOUT_TENSORFLOW = ("role", "launch", "status", "save", "stop")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {printable(message)}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tf-hooks", description="Look into the status, checkpoints, dumps and faults of Keras jobs.")
    parser.add_argument("--version", action="version", version=f"tf-hooks {tf_hooks.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, json: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON, for scripts")
        return sub

    role = command("role", "show what TF_CONFIG makes of this process")
    role.add_argument("--is-chief", action="store_true", help="print nothing; status 0 on the chief, else 1")

    status = command("status", "show how a job is doing; status 1 unless it is running or has finished")
    status.add_argument("directory", metavar="DIR")
    status.add_argument("--watch", action="store_true", help="show it again and again, until the job has ended")

    command("save", "have a running job write a checkpoint now").add_argument("directory", metavar="DIR")
    command("stop", "have a running job save and stop").add_argument("directory", metavar="DIR")

    checkpoints = command("checkpoints", "list a folder's checkpoints with their results")
    checkpoints.add_argument("directory", metavar="DIR")

    average = command("average", "write the mean of the weights of several checkpoints")
    average.add_argument("sources", nargs="+", metavar="CHECKPOINT")
    average.add_argument("-o", "--output", required=True, metavar="FILE", help="a .safetensors or .npz file")

    inspect = command("inspect", "list the tensors of anything that warm_start reads")
    inspect.add_argument("path", metavar="PATH")
    inspect.add_argument("--health", action="store_true", help="add health pills; status 1 on a NaN or an Inf")

    diff = command("diff", "show what changed between two checkpoints")
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")

    dumps = command("dumps", "show what a folder of dumps holds")
    dumps.add_argument("directory", metavar="DIR")
    dumps.add_argument("--tensor", metavar="NODE", help="print this node's values")
    dumps.add_argument("--step", type=int, help="look at this step only")

    replay = command("replay", "reproduce a fault from its bundle; status 1 if it does not come back")
    replay.add_argument("bundle", metavar="BUNDLE")
    replay.add_argument(
        "--model",
        required=True,
        metavar="FILE.py:FUNCTION",
        help="your function (or module:function) that returns the compiled model",
    )

    report = command("report", "write one HTML page about a run")
    report.add_argument("directory", metavar="DIR")
    report.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: report.html")

    launch = command("launch", "run a command as a cluster on this machine", json=False)
    launch.add_argument("--workers", type=int, required=True, metavar="N", help="tasks that train, the chief included")
    launch.add_argument(
        "--ps", type=int, default=0, metavar="N", help="parameter servers; the chief is then one more task"
    )
    launch.add_argument("--evaluator", action="store_true", help="add an evaluator task")
    launch.add_argument(
        "--evaluator-gpus", type=int, default=0, metavar="N", help="GPUs for the evaluator (0); workers share the rest"
    )
    launch.add_argument(
        "--restarts", type=int, default=0, metavar="N", help="restart all tasks up to N times when one fails"
    )
    launch.add_argument(
        "--grace-secs", type=float, default=10, metavar="S", help="time for the others to end after a failure (10)"
    )
    launch.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def _import_tensorflow_quietly() -> None:
    """TensorFlow greets on stderr whatever its log level, and stderr is for our one line."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            importlib.import_module("tensorflow")
    except ImportError as error:
        raise ValueError(f"This command needs TensorFlow ({error}). Install tensorflow or tensorflow-cpu.") from None
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


@contextlib.contextmanager
def _warnings_said_by(say: Callable[[str], None]) -> Iterator[None]:
    """Our own warnings come through the logger, and those of libraries through Python."""

    class Saying(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            say(f"warning: {record.getMessage()}")

    logger, handler = logging.getLogger("tf_hooks"), Saying(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)

    def say(message: object) -> None:
        print(f"tf-hooks {arguments.command}: {printable(' '.join(redacted(str(message)).split()))}", file=sys.stderr)

    try:
        if arguments.command not in _WITHOUT_TENSORFLOW:
            _import_tensorflow_quietly()
        with _warnings_said_by(say):
            return int(importlib.import_module(f"tf_hooks.cli.{arguments.command}").run(arguments))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError) as error:
        say(error)
        return BAD_INPUT
    except Exception as error:
        say(f"{type(error).__name__}: {error}")
        return BAD_INPUT
