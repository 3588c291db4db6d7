"""`classify`: labels with their scores, for a text, a pair of texts or an image."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tico.errors import InputError
from tico.runtime.session import Session
from tico.tasks.media.images import Images, Processing
from tico.tasks.media.texts import SAMPLES, Texts, Tokenizing
from tico.tasks.one_pass import Logits, OnePass, OnePassRecipe, activation_of
from tico.tasks.pretrained import Pretrained
from tico.tasks.task import Job, require_intact

_TOP_K = 5
_IMAGES_AT_ONCE = 32


def _activation(config: Any) -> str:
    """As the pipelines of transformers choose it."""
    if config.problem_type == "regression":
        return "none"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


class ClassifyRecipe(OnePassRecipe):
    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        if not Classify.fits(pretrained):
            why = f"this {pretrained.architecture or 'model'} is no classifier of whole texts or images"
            raise pretrained.refusal("classify", why)
        is_for_images = "ForImageClassification" in pretrained.architecture
        self._model = pretrained.model(f"AutoModelFor{'Image' if is_for_images else 'Sequence'}Classification")
        module, config = Logits(self._model), self._model.config
        self._source: Processing | Tokenizing
        if is_for_images:
            self._source = Processing(pretrained, self._model)
            parts = self._source.parts()
        elif self._model.main_input_name == "input_ids":
            self._source = Tokenizing(pretrained.tokenizer(), self._model)
            parts = self._source.parts(module, [SAMPLES[:1], SAMPLES[1:2], SAMPLES[3:]])
        else:
            raise pretrained.refusal("classify", f"it takes {self._model.main_input_name}, and not a text or an image")
        labels = [str(config.id2label.get(place, f"LABEL_{place}")) for place in range(config.num_labels)]
        self.adopt("classify", module, parts, labels=labels, activation=_activation(config))

    def samples(self) -> Iterator[tuple[Any, dict[str, Any], Tensor]]:
        for item in self._source.samples():
            yield item, {}, self._model(**self._source.alone(item)).logits[0].float()


class Classify(OnePass):
    name, recipe = "classify", ClassifyRecipe
    purpose = "takes texts or image files and gives their labels"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._labels, self._activation = self.settings.get("labels", ()), activation_of(self)
        require_intact(len(self._labels) == self.width, "there is not one label for each of the model's scores")
        if "image" in self.settings:
            self.takes_text, self.window = False, _IMAGES_AT_ONCE

    @staticmethod
    def fits(pretrained: Pretrained) -> bool:
        return any(f"For{kind}Classification" in pretrained.architecture for kind in ("Sequence", "Image"))

    def open_medium(self) -> Images | Texts:
        return Images(self.model) if "image" in self.settings else Texts(self.model)

    def _options(self, top_k: int | None = _TOP_K) -> int | None:
        if top_k is not None and (type(top_k) is not int or top_k < 1):
            raise InputError(f"top_k is {top_k!r}. Give a whole number, 1 or more, or None for all labels.")
        return top_k

    def prepare(self, item: Any, options: int | None) -> Job:
        return self.medium.job(item, options)

    def answer(self, row: Tensor, job: Job) -> list[dict[str, Any]]:
        if row.is_meta:
            return []
        best = row.argsort(descending=True, stable=True)[: job.options]
        scores = self._activation(row)[best].tolist()
        return [{"label": self._labels[place], "score": score} for place, score in zip(best.tolist(), scores)]

    def record(self, answer: list[dict[str, Any]]) -> dict[str, Any]:
        return {"labels": answer}

    def lines(self, answer: list[dict[str, Any]]) -> list[str]:
        return [f"{one['score']:.4f}  {one['label']}" for one in answer]
