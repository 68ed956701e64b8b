"""Finds the command that the arguments name, among those of all plugins, and parses its flags."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from quickthaw import Command, QuickthawError, Setting, registry
from quickthaw.discovery import BUILT_IN, load_plugins, plugin_manager

from .load_flags import MODEL, add_load_flags, calibration_file_fault, load_options

PLUGIN_FILES = Setting("PLUGIN_FILES", "")

_HINTS = {
    "quickthaw run": " (a prompt of several words needs quotes)",
    "quickthaw batch": " (a model needs --model)",
}


class _StoreOnce(argparse.Action):
    """Stores a value, and refuses a second one where argparse would drop the first."""

    _first: object = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self._first is not None and self._first != values:
            parser.error(f"{option_string} is given twice, and takes one value")
        self._first = values
        setattr(namespace, self.dest, values)


class _SwitchOnce(argparse.BooleanOptionalAction):
    """Stores `--flag` or `--no-flag`, and refuses the two together."""

    _first: str | None = None

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if self._first not in (None, option_string):
            parser.error(f"{self._first} and {option_string} contradict each other")
        self._first = option_string
        super().__call__(parser, namespace, values, option_string)


class _Parser(argparse.ArgumentParser):
    """Reports an error in one line, and takes `--plugin`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for action in (None, "store"):
            self.register("action", action, _StoreOnce)
        self.register("action", argparse.BooleanOptionalAction, _SwitchOnce)
        self.add_argument(
            "--plugin",
            action="append",
            metavar="FILE",
            help="load this too (QUICKTHAW_PLUGIN_FILES)",
        )

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and " -" not in message:
            message += _HINTS.get(self.prog, "")
        self.exit(2, f"quickthaw: {' '.join(message.split())}; see `{self.prog} --help`\n")


def parse(argv: Sequence[str]) -> tuple[Command, argparse.Namespace]:
    """Returns the command and its arguments. Exits after a usage error, --help or --version."""
    parser = main_parser()
    others = _read_plugin_flags(argv)
    if not others or others[0].startswith("-"):
        _show_version_or_help(parser, argv)
    name, rest = others[0], list(argv)
    rest.remove(name)
    if name not in (names := command_names()):
        plugin_manager()  # reports a broken plugin, which may be the one that has the command
        parser.error(f"unknown command {name!r} (use {', '.join(names)})")
    command = find_command(name)
    own_parser = command_parser(name, command)
    arguments = _parse_intermixed(own_parser, rest)
    if "calibrate" in command.load_options and arguments.calibrate:
        _check_calibration_file(own_parser, arguments, rest)
    if "model" in command.load_options:
        _fill_in_model(own_parser, arguments)
    arguments.load_options = load_options(arguments, command.load_options)
    return command, arguments


def command_names() -> list[str]:
    return sorted(registry.commands.claims(load_plugins()))


def find_command(name: str) -> Command:
    """Imports one command. A built-in one is found even while another plugin is broken."""
    claim = registry.commands.claims(load_plugins())[name][0]
    is_built_in = claim.plugin.package == BUILT_IN
    command = pkgutil.resolve_name(str(claim.target))() if is_built_in else registry.commands[name]
    if not isinstance(command, Command):
        raise QuickthawError(
            f"the command {name} of the plugin {claim.plugin.package} is no Command; "
            "subclass quickthaw.Command"
        )
    return command


def main_parser() -> argparse.ArgumentParser:
    """Returns the parser of `quickthaw` itself, without its commands."""
    parser = _Parser(
        prog="quickthaw",
        description="Quantize a model once, keep it in object storage, and start it fast.",
        add_help=False,  # the help lists the commands, which are imported only for that
    )
    parser.add_argument("-h", "--help", action="store_true", help="show this help and exit")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    return parser


def command_parser(name: str, command: Command) -> argparse.ArgumentParser:
    """Returns the parser of one command, with the flags that every command has."""
    parser = _Parser(prog=f"quickthaw {name}", description=command.summary, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_load_flags(parser, command.load_options)
    command.add_arguments(parser)
    return parser


def _read_plugin_flags(argv: Sequence[str]) -> list[str]:
    """Adds the files of `--plugin` to QUICKTHAW_PLUGIN_FILES, and returns the other arguments."""
    parser = _Parser(prog="quickthaw", add_help=False, allow_abbrev=False)
    given, others = parser.parse_known_args(argv)
    if given.plugin:
        files = filter(None, [PLUGIN_FILES.get(), *given.plugin])
        os.environ["QUICKTHAW_PLUGIN_FILES"] = os.pathsep.join(files)
    return others


def _show_version_or_help(parser: argparse.ArgumentParser, argv: Sequence[str]) -> NoReturn:
    given, others = parser.parse_known_args(argv)
    if given.version:
        from importlib.metadata import version

        print(f"quickthaw {version('quickthaw')}")
        parser.exit()
    if others and not given.help:
        parser.error(f"{others[0]} is unknown here, and the command comes first")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in command_names():
        try:
            summary = find_command(name).summary
        except QuickthawError as error:
            summary = f"(unavailable: {error})"
        commands.add_parser(name, help=summary.replace("%", "%%"))
    parser.print_help(sys.stdout if given.help else sys.stderr)
    parser.exit(0 if given.help else 2)


def _parse_intermixed(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Parses arguments in which a positional, such as PROMPT, may follow a flag or "--"."""
    if any(each.nargs in (argparse.PARSER, argparse.REMAINDER) for each in parser._actions):
        return parser.parse_args(argv)  # argparse cannot intermix these
    if "--" not in argv[:-1]:
        return parser.parse_intermixed_args(argv)
    positionals = [each for each in parser._actions if not each.option_strings]
    if any(each.nargs != "?" or each.type or each.default is not None for each in positionals):
        return parser.parse_args(argv)
    # argparse would leave an optional positional empty if a flag came before it.
    end = argv.index("--")
    arguments, rest = parser.parse_intermixed_args(argv[:end]), argv[end + 1 :]
    unset = [each.dest for each in positionals if getattr(arguments, each.dest) is None]
    if len(rest) > len(unset):
        parser.error(f"unrecognized arguments: {' '.join(rest[len(unset) :])}")
    vars(arguments).update(zip(unset, rest, strict=False))
    return arguments


def _check_calibration_file(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, argv: list[str]
) -> None:
    """Refuses a MODEL or a PROMPT that follows a bare --calibrate, and so was taken as its FILE."""
    values = (getattr(arguments, e.dest, None) for e in parser._actions if not e.option_strings)
    may_be_positional = "--calibrate" in argv and not all(values)
    if fault := calibration_file_fault(arguments.calibrate, may_be_positional):
        parser.error(f"argument --calibrate: {fault}")


def _fill_in_model(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Takes a missing MODEL from QUICKTHAW_MODEL. A sentence in its place is a PROMPT or TEXT."""
    if hasattr(arguments, "texts") and MODEL.get() and _is_sentence(arguments.model):
        arguments.model, arguments.texts = None, [arguments.model, *arguments.texts]
    if getattr(arguments, "prompt", "") is None and MODEL.get() and _is_sentence(arguments.model):
        arguments.model, arguments.prompt = None, arguments.model
    if arguments.model is None:
        arguments.model = MODEL.get()
        if not arguments.model:
            # argparse gives a lone argument to a positional that follows MODEL and is required.
            for each in parser._actions:
                if not each.option_strings and each.nargs is None:
                    name = each.metavar or each.dest
                    parser.error(f"give both MODEL and {name}, or set QUICKTHAW_MODEL")
            parser.error("MODEL is required, unless QUICKTHAW_MODEL is set")


def _is_sentence(text: str | None) -> bool:
    """Says whether an argument has several words, and is not a path."""
    if not text or " " not in text:
        return False
    return not text.startswith(("/", ".")) and not os.path.lexists(text)
