from typing import Any

import click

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


@click.command()
@click.argument("file")
@click.argument("prompt")
@click.option("--max-new-tokens", type=int, help="[default: until a stop token, or a full cache]")
@click.option("--temperature", type=float, default=0.0, help="Above 0, sample.  [default: 0, the likeliest token]")
@click.option("--top-k", type=int, help="Sample among this many tokens.")
@click.option("--top-p", type=float, default=1.0, help="Sample among the tokens that make up this probability.")
@click.option("--seed", type=int, help="Make sampling repeatable.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End the answer before this text. May be repeated.")
@click.option("--repetition-penalty", type=float, default=1.0, help="Above 1, avoid tokens that have come.")
@click.option("--presence-penalty", type=float, default=0.0, help="Subtract this from a token that has come.")
@click.option("--frequency-penalty", type=float, default=0.0, help="Subtract this for each time that it has come.")
@click.option("--chat/--no-chat", default=None, help="Use the chat template.  [default: if the model has one]")
@click.option("--device", type=click.Choice(COMPUTING_DEVICES), default="auto", show_default=True)
@precision_option
@arch_option
@optimize_option
@mesh_option
@device_id_option
@fallback_option
@timeout_option
@guarded
def generate(file: str, prompt: str, **options: Any) -> None:
    """Continue PROMPT with a FILE that was exported with --task generate. A mesh splits its weights and its cache."""
    import tico

    of_load = ("device", "precision", "arch", "optimize", "mesh", "device_id", "fallback", "timeout")
    placement = {name: options.pop(name) for name in of_load}
    placement["parallel"] = "data" if placement["mesh"] in (None, (1, 1)) else "tensor"
    with tico.load(file, **placement) as session:
        generation = tico.generate(session, prompt, **options)
        for piece in generation:
            click.echo(piece, nl=False)
        click.echo()
        ending = "; the cache is full, and --cache-size exports a larger one" * (generation.stop_reason == "cache_full")
        click.echo(f"{len(generation.tokens)} tokens on {session.device}{ending}", err=True)
