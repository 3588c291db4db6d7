"""What the commands share: options, and how errors and warnings reach the user."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import click

from tico.devices.registry import DEVICES
from tico.errors import TicoError, TicoWarning
from tico.program import precision
from tico.program.target import ARCHITECTURES, target_of

Command = Callable[..., None]

CHECK_FAILED, BAD_INPUT = 1, 2
COMPUTING_DEVICES = ("auto", *(name for name, device in DEVICES.items() if device.gives_numbers))


def parse_precision(context: click.Context, option: click.Parameter, words: tuple[str, ...]) -> precision.Precision:
    try:
        return precision.parsed(words)
    except TicoError as error:
        raise click.UsageError(str(error)) from error


precision_option = click.option(
    "--precision",
    multiple=True,
    metavar="[MODULE=]FORMAT",
    callback=parse_precision,
    help="fp32, bf16, bfp8, fast or bfp4 on the ttnn devices. Repeat it for modules.  [default: the file's, or bf16]",
)
arch_option = click.option("--arch", type=click.Choice(ARCHITECTURES), help=f"The chip.  [default: {target_of().arch}]")
fallback_option = click.option(
    "--fallback/--no-fallback", default=True, help="Let operators that ttnn cannot run go to the host, or refuse."
)
optimize_option = click.option(
    "--optimize/--no-optimize", default=True, help="Keep activations in L1 and tune each call, or run the plain plan."
)
trace_option = click.option("--trace", is_flag=True, help="Capture the ttnn calls once, and replay them.")
timeout_option = click.option(
    "--timeout", type=float, metavar="SECONDS", help="End a stuck run, or the wait for a card, with an error."
)
device_id_option = click.option(
    "--device-id", type=click.IntRange(min=0), metavar="N", help="The card to take, from 0. Others stay free."
)
html_option = click.option(
    "--html", metavar="FILE", help="Also write a page with plots of errors, memory and launches."
)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _parse_mesh(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([1-9][0-9]*) *[xX\u00d7,] *([1-9][0-9]*)", text.strip("[]() "))):
        raise click.BadParameter(f"{text!r} is not the rows and columns of chips, as 1x2.")
    return int(found[1]), int(found[2])


mesh_option = click.option("--mesh", metavar="ROWSxCOLUMNS", callback=_parse_mesh, help="Run on several chips, as 1x2.")
mesh_options = _together(
    mesh_option,
    click.option(
        "--parallel",
        type=click.Choice(["data", "tensor"]),
        default="data",
        help="Whether a mesh splits the batch or the weights.  [default: data]",
    ),
)
subject_options = _together(
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME=SHAPE:DTYPE",
        help="An example input, as x=1x3x224x224:float32.",
    ),
    click.option(
        "--weights", metavar="FILE[:PART]", help="A checkpoint to load first, or the index or folder of its shards."
    ),
    click.option("--dtype", help="float32, bfloat16 or float16.  [default: the model's own]"),
)
error_bound_options = _together(
    click.option("--max-error", type=float, help="Bound on the largest error, over the largest expected magnitude."),
    click.option("--rel-l2", type=float, help="Bound on the relative L2 error.  [default: by precision]"),
)


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    click.echo(
        f"Warning: {message}" if issubclass(category, TicoWarning) else f"{category.__name__}: {message}", err=True
    )


def fail(message: object, status: int) -> NoReturn:
    click.echo(f"Error: {message}", err=True)
    sys.exit(status)


def guarded(command: Command) -> Command:
    """Add --debug. Without it, an error is a message and not a traceback."""

    @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
    @functools.wraps(command)
    def wrapper(debug: bool, **options: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                command(**options)
            except (click.ClickException, BrokenPipeError):
                raise
            except Exception as error:
                if debug:
                    raise
                unexpected = f"{type(error).__name__}: {error}\nThis is unexpected. --debug shows the traceback."
                fail(error if isinstance(error, TicoError | OSError) else unexpected, BAD_INPUT)

    return wrapper
