"""The `truestep` command. Jobs are imported only once the flags are good, so that help and typos answer at once."""

import io
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from truestep.cli.commands import COMMANDS
from truestep.cli.flags import Parser
from truestep.core.errors import InputError, RunError
from truestep.core.messages import say
from truestep.core.settings import suggestion


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 2 bad input or settings, 1 a failed run, 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text may not fit the terminal's encoding.
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except (InputError, RunError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `truestep inspect F | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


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
    return COMMANDS[name].run(vars(given)) or 0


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
