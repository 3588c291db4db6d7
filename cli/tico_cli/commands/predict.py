import sys
from typing import Any

import click

from tico.devices.registry import DEVICES
from tico_cli.common import (
    BAD_INPUT,
    arch_option,
    device_id_option,
    fallback_option,
    guarded,
    optimize_option,
    precision_option,
    timeout_option,
)

_OF_LOAD = ("device", "precision", "arch", "optimize", "device_id", "fallback", "timeout")


@click.command()
@click.argument("file")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("--json", "wants_json", is_flag=True, help="Print the whole answers as JSON.")
@click.option("--lines", "by_line", is_flag=True, help="Take each line of a text file as an input of its own.")
@click.option("--text", "literal", is_flag=True, help="Take each INPUT as a text, even if a file has that name.")
@click.option("--top-k", type=int, help="For classify: how many labels to give.  [default: 5]")
@click.option("--prompt", metavar="TEXT", help="For embed: put this before each text.")
@click.option("--prompt-name", metavar="NAME", help="For embed: put this prompt of the model before each text.")
@click.option("--max-new-tokens", type=int, help="For generate.  [default: until a stop token, or a full cache]")
@click.option("--language", metavar="CODE", help="For transcribe: the language that is spoken.  [default: detected]")
@click.option("--translate", is_flag=True, default=None, help="For transcribe: give the text in English.")
@click.option("--timestamps", is_flag=True, default=None, help="For transcribe: time a short recording's segments too.")
@click.option("--device", type=click.Choice(["auto", *DEVICES]), default="auto", show_default=True)
@precision_option
@arch_option
@optimize_option
@device_id_option
@fallback_option
@timeout_option
@guarded
def predict(file: str, inputs: tuple[str, ...], wants_json: bool, by_line: bool, literal: bool, **options: Any) -> None:
    """Answer each INPUT with a FILE that was exported with --task.

    An INPUT is a text, or a file of text, an image or sound; - is standard input. For rerank, the first is the query.
    """
    from tico.support.terminal import printable, progress

    placement = {name: options.pop(name) for name in _OF_LOAD}
    given = {name: option for name, option in options.items() if option is not None}
    with progress(f"Loading {file}"):
        from tico.jobs import predict as job
        from tico.tasks.pipeline import pipeline, task_of

        with pipeline(file, warm_up=False, **placement) as opened:
            task = task_of(opened)
            predictions = job.predict(task, inputs, given, literal, by_line)
    if text := (job.as_json if wants_json else job.as_text)(task, predictions):
        click.echo(text)
    failures = [one.answer for one in predictions if one.has_failed]
    for failure in failures:
        click.echo(f"Error: {printable(str(failure))}", err=True)
    if failures:
        sys.exit(BAD_INPUT)
