"""Tab completion, through argcomplete. It imports neither torch nor any module of the user's."""

import os
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import argcomplete
from argcomplete.completers import BaseCompleter, DirectoriesCompleter, FilesCompleter

from cba_lightning.cli.flags import COMMAND, argument_parser
from cba_lightning.cli.subcommands import SUBCOMMANDS, module_of
from cba_lightning.config.quoting import PATHS
from cba_lightning.config.schema import SETTINGS
from cba_lightning.config.store import GROUPS, known_keys, options

_GROUPS = [*GROUPS, "hydra/launcher"]


def shell_code(shell: str) -> str:
    """What the shell must evaluate, so that it asks the command at each Tab."""
    return argcomplete.shellcode([COMMAND], shell=shell)


def answer_the_shell() -> None:
    """Write the completions of the line that the shell has put in the environment, and exit."""
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    finished_words = line.split() if line[-1:].isspace() else line.split()[:-1]
    if len(finished_words) > 1 and (name := finished_words[1]) in SUBCOMMANDS:
        parser = ArgumentParser(COMMAND)  # Only this subcommand is imported.
        own = module_of(name).argument_parser()
        parser.add_subparsers().add_parser(name, parents=[own], add_help=False)
        argcomplete.autocomplete(parser, always_complete_options=False)
        return

    parser = _WithoutOverrides(COMMAND, parents=[argument_parser()], add_help=False)
    completer = _Completer(is_first_word=len(finished_words) == 1)
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=completer)


@dataclass
class _Completer(BaseCompleter):
    """Completes the words of the command that trains, other than the names of its flags."""

    is_first_word: bool

    def __call__(self, *, prefix: str, action: Action, parsed_args: Namespace, **_: Any) -> Any:
        if action.dest != "overrides":  # It is the value of a flag, such as --config-dir.
            return FilesCompleter()(prefix)
        subcommands = SUBCOMMANDS if self.is_first_word else ()
        return [*subcommands, *_overrides(prefix, parsed_args.config_dir)]


class _WithoutOverrides(ArgumentParser):
    """Skips the overrides so far. Otherwise argparse would expect no more of them after a flag."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = [word for word in args if word.startswith("-") or "=" not in word]
        return super().parse_known_args(flags, namespace)


def _overrides(word: str, config_dir: str | None) -> list[str]:
    """What the word could become. argcomplete keeps those that begin with it."""
    name, equals, values = word.partition("=")
    key = name.lstrip("+~")
    if not equals:
        signs = name.removesuffix(key)
        keys = [*_GROUPS, *known_keys()]
        return [f"{signs}{one}=" for one in keys if one not in ("grids", "tuned")]
    last = values.rpartition(",")[2]  # A sweep lists several values.
    return [word.removesuffix(last) + value for value in _values(key, last, config_dir)]


def _values(key: str, begun: str, config_dir: str | None) -> Iterable[str]:
    if key in _GROUPS:
        own_files = Path(config_dir).expanduser().glob(f"{key}/*.yaml") if config_dir else ()
        return [*options(key), *(file.stem for file in own_files)]
    if key in ("like", "continue_from", "out"):
        return DirectoriesCompleter()(begun)
    if key in PATHS:
        return FilesCompleter()(begun)
    if key not in SETTINGS:
        return []
    is_switch = SETTINGS[key].type in (bool, bool | None)
    choices = (True, False) if is_switch else SETTINGS[key].metadata.get("choices", ())
    return [str(choice).lower() for choice in choices]
