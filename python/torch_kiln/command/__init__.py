"""The `kiln` command."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

import torch_kiln
from torch_kiln._names import printable
from torch_kiln.command import _bench, _compile, _inspect, _run

_SIGNALLED = 128


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)} (see {self.prog} --help)\n")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="kiln", description="Compiles PyTorch models into inference engines, and runs them.")
    parser.add_argument("--version", action="version", version=f"kiln {torch_kiln.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, declare, run in (
        ("compile", _compile.declare_compile, _compile.compile_model),
        ("run", _run.declare, _run.run),
        ("verify", _compile.declare_verify, _compile.verify_model),
        ("bench", _bench.declare, _bench.bench),
        ("inspect", _inspect.declare_inspect, _inspect.inspect),
        ("ops", _inspect.declare_ops, _inspect.list_operators),
    ):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run, level=logging.WARNING)
        declare(command)
        for flags, level, meaning in (
            (["-v", "--verbose"], logging.DEBUG, "report what stays in PyTorch, and show tracebacks"),
            (["--info"], logging.INFO, "say how long compiles take"),
            (["-w", "--warnings"], logging.WARNING, "give warnings alone, which is the default"),
        ):
            command.add_argument(*flags, dest="level", action="store_const", const=level, help=meaning)
    # Only a command's own parser can take its flags between its other arguments.
    if arguments and arguments[0] in commands.choices:
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its status. Whatever goes wrong becomes one line."""
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        with torch.no_grad(), warnings.catch_warnings(), torch_kiln.logging._level(options.level):
            warnings.showwarning = _show_warning
            warnings.simplefilter("ignore", FutureWarning)
            options.run(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("kiln: interrupted", file=sys.stderr)
        return _SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # Python would try to flush again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + signal.SIGPIPE
    except Exception as error:
        if options.level <= logging.DEBUG:
            raise
        print(f"kiln: error: {_described(error)}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"kiln: warning: {_one_line(str(message))}", file=sys.stderr)


def _described(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return _one_line(f"{os.fsdecode(error.filename)}: {error.strerror}")
    if isinstance(error, torch_kiln.Error):
        return _one_line(str(error))
    # PyTorch follows its messages with pages of advice.
    return _one_line(f"{type(error).__name__}: {str(error).strip().partition(os.linesep * 2)[0]}")


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
