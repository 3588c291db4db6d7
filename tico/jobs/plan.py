"""`tt-export plan`."""

from dataclasses import replace
from typing import Any

from tico.devices.ttnn.chips.chip import ttnn_directory
from tico.errors import InputError
from tico.jobs.describe import size_text, time_text
from tico.planning.confirming import confirmation
from tico.planning.footprint import RESERVED_BYTES
from tico.planning.search import USUAL_FORMATS, changes_for, first_that_fits, most_cache_tokens
from tico.planning.subjects import is_language_model, weightless_subject
from tico.planning.weightless import Weightless
from tico.planning.workloads import Choice, Forward, Generating, Workload
from tico.program.target import TARGETS
from tico.support.terminal import doing, printable


def plan(
    name: str,
    card: str,
    task: str | None = None,
    precision: str | None = None,
    sequences: int | None = None,
    tokens: int | None = None,
    inputs: tuple[str, ...] = (),
    confirm: bool = False,
) -> dict[str, Any]:
    """docs/planning.md describes the result."""
    if confirm:
        ttnn_directory("mock")
    mode, formats = Weightless(), [precision] if precision else USUAL_FORMATS
    subject = weightless_subject(name, task, inputs, mode)
    choice = Choice(next(target for target in TARGETS if target.board == card), formats[-1])
    generates = task == "generate" if task else is_language_model(subject.module) and not inputs
    if generates and inputs:
        raise InputError("--task generate makes its own inputs. Leave out --input, and give --sequences and --tokens.")
    if not generates and (sequences or tokens):
        raise InputError("--sequences and --tokens go with --task generate. Give a forward pass's shapes with --input.")
    doing("Tracing")
    workload = Generating(subject.module, mode) if generates else Forward(subject)
    if isinstance(workload, Generating):
        choice = replace(choice, sequences=sequences or 1, tokens=workload.checked_tokens(tokens))
    fitting = first_that_fits(workload, [replace(choice, precision=one) for one in formats])
    found = {"model": name, **_figures(workload, fitting or choice)}
    changes = [] if fitting else changes_for(workload, choice, formats)
    found["changes"] = [_difference(choice, other) for other in changes]
    if confirm and fitting:
        found["mock"] = confirmation(workload, fitting)
    return found


def _options(choice: Choice) -> dict[str, Any]:
    return {"card": choice.card.board, "precision": choice.precision, **_counts(choice)}


def _counts(choice: Choice) -> dict[str, int]:
    return {"sequences": choice.sequences, "tokens": choice.tokens}


def _difference(old: Choice, new: Choice) -> dict[str, Any]:
    return {option: item for option, item in _options(new).items() if item != _options(old)[option]}


def _figures(workload: Workload, choice: Choice) -> dict[str, Any]:
    footprint, card = workload.footprint(choice), choice.card
    cache = {}
    if isinstance(workload, Generating):
        most = most_cache_tokens(workload, choice)
        cache = {**_counts(choice), "cache_tokens": choice.cache_tokens, "most_cache_tokens": most}
    return {
        "fits": footprint.spare >= 0,
        "task": workload.task,
        "card": card.board,
        "chips": card.chips,
        **workload.options(choice),
        **cache,
        "dram_bytes": card.dram_bytes,
        "weight_bytes": footprint.weights,
        "state_bytes": footprint.state,
        "activation_bytes": footprint.activations,
        "reserved_bytes": RESERVED_BYTES,
        "spare_bytes": footprint.spare,
        "estimate": workload.rates(choice),
        "host_ops": footprint.host_ops(),
    }


def plan_text(found: dict[str, Any]) -> str:
    generates, chips = found["task"] == "generate", found["chips"]
    where = found["card"] + (f" ({chips} chips, {found['parallel']} parallel)" if chips > 1 else "")
    load = f", with {found['sequences']:,} x {found['tokens']:,} tokens" if generates else ""
    verdict = "Yes: {} fits" if found["fits"] else "No: {} does not fit"
    parts = {"weights": "weight", "cache" if generates else "state": "state", "activations": "activation"}
    parts["reserved"] = "reserved"
    sizes = ", ".join(f"{name} {size_text(found[f'{key}_bytes'])}" for name, key in parts.items())
    spare = f"{size_text(abs(found['spare_bytes']))} {'free' if found['fits'] else 'too much'}"
    lines = [
        f"{verdict.format(found['model'])} on {where} in {found['precision']}{load}.",
        f"  Of a chip's {size_text(found['dram_bytes'])}: {sizes}; {spare}",
    ]
    if generates and found["most_cache_tokens"]:
        lines.append(f"  The cache can hold {found['most_cache_tokens']:,} tokens, for all sequences together")
    if found["fits"]:
        lines.append(f"  Estimated, without the host's time: {_rates_text(found['estimate'])}")
    if found["fits"] and found["precision"] == USUAL_FORMATS[-1]:
        lines.append(f"  {found['precision']} keeps 4 bits of each weight, which spoils many models: verify it first")
    lines.append("  Operators on the host:" + " none" * (not found["host_ops"]))
    lines += (f"    {op['operator']} at {op['source']}, {op['count']} x: {op['reason']}" for op in found["host_ops"])
    return "\n".join(map(printable, [*lines, *_change_lines(found), *_mock_lines(found.get("mock"))]))


def _rates_text(rates: dict[str, float]) -> str:
    if "seconds" in rates:
        return f"{time_text(rates['seconds'])} for a call"
    total, each = rates["tokens_per_second"], rates["tokens_per_second_each"]
    shared = f" ({each:,.1f} for each sequence)" if each != total else ""
    return f"{total:,.1f} new tokens a second{shared}, and {rates['prefill_tokens_per_second']:,.0f} of a prompt"


def _change_lines(found: dict[str, Any]) -> list[str]:
    flags = [" ".join(f"--{option} {item}" for option, item in change.items()) for change in found["changes"]]
    if not flags:
        return [] if found["fits"] else ["No card holds it, in any precision."]
    return [f"The smallest change that makes it fit: {flags[0]}", *(f"  or: {other}" for other in flags[1:])]


def _mock_lines(mock: dict[str, Any] | None) -> list[str]:
    if mock is None or not mock["passed"]:
        return []
    return [
        f"The real ttnn ran all of it on its mock, with {size_text(mock['allocated_bytes'])} allocated on a chip and "
        f"{mock['host_ops']} operators on the host. A further step added {mock['new_programs']} to the program cache."
    ]
