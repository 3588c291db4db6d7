"""Tasks that are one forward pass, which gives a row of numbers for each input."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from tico.errors import DeviceError, ExportError, InputError
from tico.ir import DType, Entry
from tico.ir.data import Blob, BytesData
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.inputs import sizes_of
from tico.runtime.session import Session, loaded_model
from tico.support.terminal import Heartbeat
from tico.tasks.buckets import Buckets
from tico.tasks.registry import TOPIC
from tico.tasks.task import Job, Recipe, Task, require_intact

if TYPE_CHECKING:
    from tico.loading.subject import Subject

_LONGEST_WARMED = 512
"""Longer buckets are prepared when a text first needs them: they are costly, and most streams have no such text."""


class Medium(Protocol):
    """Texts or images, as one file takes them. A job's inputs are its tensors by name, without the batch axis."""

    def buckets(self, on_chip: bool) -> Buckets: ...

    def blank(self) -> Job:
        """Any valid input."""

    def batch(self, jobs: Sequence[Job], length: int) -> dict[str, Tensor]: ...


class OnePass(Task):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        loaded, graph = loaded_model(session), self.model.main.graph
        require_intact(len(graph.outputs) == 1 and not self.model.state, "the model has state, or several results")
        (output,) = graph.outputs
        is_table = output.rank == 2 and type(output.shape[1]) is int and output.dtype is DType.FLOAT32
        require_intact(is_table and all(x.shape[:1] == output.shape[:1] for x in graph.inputs), "no row for each input")
        self.width = int(output.shape[1])
        self.medium = self.open_medium()
        self.buckets = self.medium.buckets(loaded.capabilities.runs_programs)
        loaded.most_shapes = max(loaded.most_shapes, len(self.buckets.shapes()))

    @abstractmethod
    def open_medium(self) -> Any: ...

    def answer(self, row: Tensor, job: Job) -> Any:
        """On the mock, `row` is a meta tensor."""
        return row

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        for place, row in self.rows(jobs):
            if row.is_meta or row.isfinite().all():
                yield place, self.answer(row, jobs[place])
            else:
                advice = "Export it with --dtype float32, or run it at a higher precision."
                yield place, DeviceError(f"The model gives NaN or infinity for it on {self.session.device}. {advice}")

    def rows(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Tensor]]:
        for places, rows, length in self.buckets.batches([job.tokens for job in jobs]):
            # Spare rows repeat an input, since a row of nothing but padding would divide by zero.
            filled = [jobs[place] for place in places] + [jobs[places[-1]]] * (rows - len(places))
            yield from zip(places, self._forward(filled, length))

    def warm_up(self) -> None:
        shapes, heartbeat = [s for s in self.buckets.shapes() if s[1] <= _LONGEST_WARMED], Heartbeat("Warming up")
        for count, (rows, length) in enumerate(shapes, 1):
            heartbeat.beat(f"shape {count} of {len(shapes)}")
            self._forward([self.medium.blank()] * rows, length)

    def _forward(self, jobs: Sequence[Job], length: int) -> Tensor:
        batch, entry = self.medium.batch(jobs, length), self.model.main
        return loaded_model(self.session).run(entry, [batch[value.name] for value in entry.graph.inputs])[0]


@dataclass
class Parts:
    """What a medium adds to an export."""

    example: dict[str, Tensor]
    dynamic: str
    """As --dynamic takes it."""
    buckets: list[Buckets]
    settings: dict[str, Any]
    assets: dict[str, bytes] = field(default_factory=dict)


class OnePassRecipe(Recipe):
    """Its module is an ordinary one, so golden files, --precision auto and the search for a wrong layer apply."""

    subject: Subject

    def adopt(self, task: str, module: torch.nn.Module, parts: Parts, **settings: Any) -> None:
        from tico.loading.dynamic import make_dynamic
        from tico.loading.subject import Subject

        self.subject = Subject(module.eval(), (), parts.example)
        make_dynamic(self.subject, [parts.dynamic])
        self._parts, self._settings = parts, {"name": task, **parts.settings, **settings}

    @abstractmethod
    def samples(self) -> Iterator[tuple[Any, dict[str, Any], Tensor]]:
        """An input, a call's keywords, and the row that transformers gives for it alone, with no padding."""

    def convert(self, disable: Collection[str], trace_passes: bool) -> CircleModel:
        from tico.export.convert import convert

        subject = self.subject
        converted = convert(
            subject.module, (), subject.kwargs, subject.dynamic_shapes, disable=disable, trace_passes=trace_passes
        )
        model = open_model(converted)
        for buckets in self._parts.buckets:
            self._require_shapes(model.main, buckets)
        model.settings[TOPIC] = self._settings
        for name, content in self._parts.assets.items():
            model.assets[name] = BytesData(Blob(memoryview(content)), (len(content),), DType.UINT8)
        return converted

    def _require_shapes(self, entry: Entry, buckets: Buckets) -> None:
        """The capture may have assumed something of the sizes that a bucket breaks."""
        for rows, length in buckets.shapes():
            examples = (self.subject.kwargs[value.name] for value in entry.graph.inputs)
            shaped = [x.new_empty(rows, *([length] if length else x.shape[1:]), device="meta") for x in examples]
            try:
                sizes_of(entry, shaped)
            except InputError as error:
                why = f"one graph does not hold for every size of input. {error}"
                raise ExportError(f"Cannot export {self.pretrained.name} with a task: {why}") from error

    def results(self, task: Task) -> Iterator[tuple[str, Tensor, Tensor]]:
        assert isinstance(task, OnePass)
        with torch.no_grad():
            items, keywords, expected = zip(*self.samples())
        jobs = [task.prepare(item, task.options(**given)) for item, given in zip(items, keywords)]
        rows = dict(task.rows(jobs))
        yield f"{len(jobs)} whole inputs", torch.stack([rows[at] for at in sorted(rows)]), torch.stack(expected)


class Logits(torch.nn.Module):
    """A classifier of transformers that returns nothing else."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Any = None, attention_mask: Any = None, token_type_ids: Any = None, pixel_values: Any = None
    ) -> dict[str, Tensor]:
        text = those_given(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        if self.model.config.is_encoder_decoder and hasattr(self.model, "classification_head"):
            return {"logits": self._at_the_last_end(text).float()}
        return {"logits": self.model(**text or {"pixel_values": pixel_values}).logits.float()}

    def _at_the_last_end(self, text: dict[str, Tensor]) -> Tensor:
        """BART and T5 classify the vector of the last end token, and pick it in a way that has no fixed shape."""
        model, ids = self.model, text["input_ids"]
        shifted = {"decoder_input_ids": model._shift_right(ids)} if hasattr(model, "_shift_right") else {}
        vectors = model.base_model(**text, **shifted)[0]
        ends = (ids == model.config.eos_token_id) * torch.arange(1, ids.shape[1] + 1)
        is_last = ends == ends.amax(1, keepdim=True)
        return model.classification_head((vectors * is_last[:, :, None].to(vectors.dtype)).sum(1))


def those_given(**inputs: Tensor | None) -> dict[str, Tensor]:
    """Our modules name each input, since torch.export cannot give dynamic shapes to **kwargs."""
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}


ACTIVATIONS = {"softmax": lambda row: row.softmax(-1), "sigmoid": torch.sigmoid, "none": lambda row: row}
"""From logits to scores. The host does this, since in bfloat16 all confident scores would be 1."""


def activation_of(task: Task) -> Any:
    require_intact(task.settings.get("activation") in ACTIVATIONS, "the activation is unknown")
    return ACTIVATIONS[task.settings["activation"]]
