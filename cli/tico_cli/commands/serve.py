from typing import Any

import click

from tico.serving.asgi import require_packages
from tico_cli.common import (
    COMPUTING_DEVICES,
    arch_option,
    device_id_option,
    fallback_option,
    guarded,
    mesh_option,
    optimize_option,
    precision_option,
    timeout_option,
)

_COUNT = click.IntRange(min=1)


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--api-key", envvar="TT_EXPORT_API_KEY", show_envvar=True, help="Refuse requests without this key.")
@click.option("--name", "names", multiple=True, help="A model's name, once for each FILE.  [default: the file's stem]")
@click.option("--max-requests", type=_COUNT, default=256, show_default=True, help="Running or waiting, for each model.")
@click.option("--max-body-bytes", type=_COUNT, help="[default: 4 MiB, and 32 MiB for a recording]")
@click.option("--max-sequences", type=_COUNT, default=32, show_default=True, help="Answers that are generated at once.")
@click.option("--cache-tokens", type=_COUNT, help="The cache for all of those.  [default: the file's for each]")
@click.option("--log-requests", "logs_requests", is_flag=True, help="Print each request's path and status.")
@click.option("--device", type=click.Choice(COMPUTING_DEVICES), default="auto", show_default=True)
@precision_option
@arch_option
@mesh_option
@optimize_option
@click.option("--trace/--no-trace", default=None, help="Replay ttnn's calls.  [default: for generation on a card]")
@device_id_option
@fallback_option
@timeout_option
@guarded
def serve(files: tuple[str, ...], **options: Any) -> None:
    """Answer OpenAI's API over HTTP, with each FILE that was exported with --task.

    SIGTERM or Ctrl-C lets the requests that have come finish, and then ends it.
    """
    require_packages()
    from tico.serving import server

    server.serve(files, **options)
