"""The `truestep` command. Jobs are imported only once the flags are good, so that help and typos answer at once."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

from truestep.cli.commands import COMMANDS, PICKLE_FLAG
from truestep.cli.flags import Parser
from truestep.core.errors import InputError, RunError, file_error
from truestep.core.messages import Outlet, say
from truestep.core.settings import OWNS_PROCESS, suggestion
from truestep.models.settings import pickles_allowed


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0 done, 2 bad input or settings, 1 a failed run, 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal's encoding.
    with _as_command():
        try:
            status = _run(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()  # A result that a full disk cannot take is a failure.
            return status
        except (InputError, RunError, OSError) as raised:
            error = file_error(raised) if isinstance(raised, OSError) else raised
            say(f"error: {error}")
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            return 130


@contextmanager
def _as_command() -> Iterator[None]:
    """Take the process over. A reader that leaves, as in `... | head`, changes neither the work nor the status."""
    with ExitStack() as stack:
        # A stream that was closed from the start, as by `2>&-`, is None.
        out, err = (stream or stack.enter_context(Path(os.devnull).open("w")) for stream in (sys.stdout, sys.stderr))
        results: Any = Outlet(out, BrokenPipeError)
        notes: Any = Outlet(err)
        stack.enter_context(redirect_stdout(results))
        stack.enter_context(redirect_stderr(notes))
        stack.callback(OWNS_PROCESS.reset, OWNS_PROCESS.set(True))
        stack.callback(results.flush)  # `--help` leaves by SystemExit.
        yield


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        return 0 if arguments else 2
    name, *rest = arguments
    if name == "--version":
        print(f"truestep {version('truestep')}")
        return 0
    if name not in COMMANDS:
        raise InputError(f'unknown command "{name}".{suggestion(name, COMMANDS)} See `truestep --help`.')
    parser = parser_for(name)
    given, unknown = parser.parse_known_args(rest)
    if unknown:
        parser.refuse(unknown[0])
    options = vars(given)
    with pickles_allowed(options.pop(PICKLE_FLAG, False)):
        return COMMANDS[name](options)


def parser_for(name: str) -> Parser:
    command = COMMANDS[name]
    parser = Parser(prog=f"truestep {name}", usage=f"%(prog)s {command.usage}", description=command.summary)
    command.declare(parser)
    return parser


def _overview() -> str:
    commands = "\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items())
    return (
        "usage: truestep COMMAND [options]\n\nFine-tune, compress and pretrain transformers.\n\n"
        f"commands:\n{commands}\n\nStart with `truestep demo`. `truestep COMMAND --help` lists a command's options."
    )
