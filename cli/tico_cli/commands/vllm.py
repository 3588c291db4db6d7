from typing import Any

import click

from tico_cli.common import fallback_option, guarded, optimize_option, precision_option

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("file")
@click.option("-o", "--output", "folder", required=True, metavar="DIR", help="A new folder, or one that this wrote.")
@click.option("--max-sequences", type=_COUNT, default=32, show_default=True, help="Answers that are generated at once.")
@click.option("--cache-tokens", type=_COUNT, help="The cache for all of those.  [default: the file's for each]")
@click.option("--device", type=click.Choice(["ttnn", "mock", "emulator", "cpu"]), default="ttnn", show_default=True)
@precision_option
@optimize_option
@click.option("--trace/--no-trace", default=None, help="Replay ttnn's calls.  [default: on a card]")
@fallback_option
@guarded
def vllm(file: str, **options: Any) -> None:
    """Write the folder with which vLLM's Tenstorrent plugin serves FILE, and print the command that does.

    FILE was exported with --task generate. The folder refers to it, and holds no weights.
    """
    from tico.serving.vllm.folder import write_folder

    click.echo(write_folder(file, **options))
