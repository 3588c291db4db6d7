import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from tico.program.precision import FORMATS
from tico.program.target import TARGETS
from tico_cli.common import CHECK_FAILED, fail, guarded

_CARDS = [target.board for target in TARGETS]


@click.command()
@click.argument("model")
@click.option("--card", type=click.Choice(_CARDS, case_sensitive=False), default=_CARDS[0], show_default=True)
@click.option("--task", type=click.Choice(["forward", "generate"]), help="[default: generate, for a language model]")
@click.option("--precision", type=click.Choice(FORMATS), help="[default: the most accurate that fits, from bf16 down]")
@click.option("--sequences", type=click.IntRange(1, 1 << 16), help="How many are generated at once.  [default: 1]")
@click.option("--tokens", type=click.IntRange(1, 1 << 24), help="Of each: prompt and answer.  [default: 1024]")
@click.option("--input", "inputs", multiple=True, metavar="NAME=SHAPE:DTYPE", help="An input of a forward pass.")
@click.option("--confirm", is_flag=True, help="If it fits, also run the whole model on ttnn's mock, without weights.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@guarded
def plan(model: str, as_json: bool, **options: Any) -> None:
    """Say whether MODEL fits a card, and how fast it would run. It needs no weights.

    MODEL is hf:ORG/NAME, a folder with a config.json, or a model.py, which is run.
    """
    from tico.jobs.plan import plan, plan_text
    from tico.support.terminal import progress

    with progress(f"Building {model}"), redirect_stdout(sys.stderr):
        found = plan(model, **options)
    click.echo(json.dumps(found, indent=2) if as_json else plan_text(found))
    if "mock" in found and not found["mock"]["passed"]:
        fail(f"The mock does not confirm the plan. {found['mock']['reason']}", CHECK_FAILED)
