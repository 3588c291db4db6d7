"""The `tt-export` command. Each command imports what it needs when it runs, so that `--help` stays quick."""

import os
import re
from difflib import get_close_matches
from typing import Any

import click
from click.shell_completion import CompletionItem

from tico import __version__
from tico_cli.commands.check import check
from tico_cli.commands.doctor import doctor
from tico_cli.commands.emit import emit
from tico_cli.commands.export import export
from tico_cli.commands.generate import generate
from tico_cli.commands.inspect import inspect
from tico_cli.commands.mock import mock
from tico_cli.commands.ops import ops
from tico_cli.commands.plan import plan
from tico_cli.commands.predict import predict
from tico_cli.commands.repro import repro
from tico_cli.commands.run import run
from tico_cli.commands.serve import serve
from tico_cli.commands.verify import verify
from tico_cli.commands.vllm import vllm
from tico_cli.completion import completing, with_files
from tico_cli.endings import plain_endings


class _ExportByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["--debug"] and args[1:]:
            args = [*args[1:], "--debug"]
        if args and args[0] not in (*self.commands, "--help", "-h", "--version"):
            if not ctx.resilient_parsing and (complaint := self._why_no_export(args)):
                ctx.fail(complaint)
            args = ["export", *args]
        with plain_endings():
            return super().parse_args(ctx, args)

    def _why_no_export(self, args: list[str]) -> str:
        """Any first word may be a model, so an unknown command would otherwise be blamed on an option of `export`."""
        word = args[0]
        if word.lower().endswith((".circle", ".tflite")):
            return f"{word} is already exported. Put a command before it, such as run, inspect or verify."
        is_a_model = os.path.exists(word) and (len(args) == 1 or any(arg.startswith("-") for arg in args))
        if is_a_model or not re.fullmatch(r"\w[\w-]*", word):
            return ""
        meant = get_close_matches(word.lower(), self.commands, 1)
        advice = f"Did you mean {meant[0]!r}?" if meant else f"The commands are: {', '.join(self.commands)}."
        return f"There is no command{'' if os.path.exists(word) else ' or file'} {word!r}. {advice}"

    def invoke(self, ctx: click.Context) -> Any:
        with plain_endings():
            return super().invoke(ctx)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        own = super().shell_complete(ctx, incomplete)
        if incomplete.startswith("-"):
            return own + [
                item for item in export.shell_complete(click.Context(export), incomplete) if item.value != "--help"
            ]
        return with_files(own, incomplete)


@click.group(
    cls=_ExportByDefault,
    commands=completing(
        [export, run, predict, generate, serve, vllm, verify, plan, check, inspect, repro, emit, mock, ops, doctor]
    ),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="tt-export")
def main() -> None:
    """Export PyTorch models to Circle files, and run them on Tenstorrent hardware through ttnn.

    \b
    tt-export MODEL -o model.circle    is short for `tt-export export`.
    MODEL is model.py, model.py:NAME, model.pt2, hf:ORG/NAME or a Hugging Face folder.

    Exit status: 0 done, 1 a check failed, 2 bad input or usage.

    \b
    For completion, add to ~/.bashrc (likewise zsh_source and fish_source):
    eval "$(_TT_EXPORT_COMPLETE=bash_source tt-export)"
    """
