"""What a shell offers for each parameter. click completes commands, flags and choices itself."""

import glob
from collections.abc import Iterable, Sequence

import click
from click.shell_completion import CompletionItem

from tico.program.precision import FORMATS


class _Offering(click.types.StringParamType):
    """Text that is not checked, unlike a Path or a Choice, since it may also be NAME=FILE or MODULE=FORMAT."""

    def __init__(self, offer: str | Sequence[str]) -> None:
        self._offer = offer

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        if isinstance(self._offer, str):
            return [CompletionItem(incomplete, type=self._offer)]
        return [CompletionItem(word) for word in self._offer if word.startswith(incomplete)]


_OFFERS: dict[str, str | Sequence[str]] = {
    **dict.fromkeys(("FILE", "FILE[:PART]", "MODEL", "COMMAND", "[NAME=]INPUT", "[[NAME=]INPUT]..."), "file"),
    "INPUT...": "file",
    "DIR": "dir",
    "DTYPE": ("float32", "bfloat16", "float16"),
    "[MODULE=]FORMAT": (*FORMATS, "auto"),
}
"""By the word that --help shows for the value."""


def completing(commands: Iterable[click.Command]) -> list[click.Command]:
    commands = list(commands)
    for parameter in (parameter for command in commands for parameter in command.params):
        if parameter.type is click.STRING and (offer := _OFFERS.get(parameter.metavar or str(parameter.name).upper())):
            parameter.type = _Offering(offer)
    return commands


def with_files(commands: list[CompletionItem], incomplete: str) -> list[CompletionItem]:
    """bash offers either words or files, so beside commands the files are listed as words."""
    if not commands:
        return [CompletionItem(incomplete, type="file")]
    return commands + [CompletionItem(name) for name in sorted(glob.glob(glob.escape(incomplete) + "*"))]
