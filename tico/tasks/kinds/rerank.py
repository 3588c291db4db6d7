"""`rerank`: how well each document answers a query, by a cross-encoder."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tico.errors import InputError
from tico.runtime.session import Session
from tico.tasks.media.texts import SAMPLES, Texts, Tokenizing, is_pair
from tico.tasks.one_pass import Logits, OnePass, OnePassRecipe, activation_of
from tico.tasks.pretrained import Pretrained
from tico.tasks.sentence_modules import SentenceModules
from tico.tasks.task import Job, is_collection, require_intact

_QUERY = SAMPLES[1]
_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid"}


def _activation(modules: SentenceModules) -> str:
    """sentence-transformers has kept it in three places over the years. Its default is the sigmoid."""
    config = modules.transformer.config
    path = (
        modules.config.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    if not path.startswith("torch.nn.") or (kind := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise modules.transformer.refusal("rerank", f"its activation is {path}, and not Identity or Sigmoid")
    return _ACTIVATIONS[kind]


class RerankRecipe(OnePassRecipe):
    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        modules = SentenceModules(pretrained, "rerank")
        if not Rerank.fits(modules.transformer):
            kind = modules.transformer.architecture or "model"
            raise pretrained.refusal("rerank", f"this {kind} is no sequence classifier with one score for a pair")
        prompts, default = modules.prompts()
        if modules.rest or (default and prompts[default]):
            raise pretrained.refusal("rerank", "it has a prompt, or modules after its Transformer")
        activation, self._model = _activation(modules), modules.transformer.model("AutoModelForSequenceClassification")
        self._tokenizing = Tokenizing(modules.tokenizer(), self._model, modules.max_tokens)
        module = Logits(self._model)
        parts = self._tokenizing.parts(module, [(_QUERY, text) for text in SAMPLES[:3]])
        self.adopt("rerank", module, parts, activation=activation)

    def samples(self) -> Iterator[tuple[Any, dict[str, Any], Tensor]]:
        for text in self._tokenizing.samples():
            yield (_QUERY, text), {}, self._model(**self._tokenizing.alone(_QUERY, text)).logits[0].float()


class Rerank(OnePass):
    name, recipe = "rerank", RerankRecipe
    purpose = "takes a query and documents and gives a score for each"
    takes_query = True

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        require_intact(self.width == 1, "the model gives more than one score")
        self._activation = activation_of(self)

    @staticmethod
    def fits(pretrained: Pretrained) -> bool:
        return pretrained.architecture.endswith("ForSequenceClassification") and pretrained.config.num_labels == 1

    def open_medium(self) -> Texts:
        return Texts(self.model)

    def items(self, *given: Any) -> tuple[list[Any], bool]:
        """A query and its documents, or pairs of the two."""
        if len(given) == 2:
            query, documents = given
            is_lone = not is_collection(documents)
            return [(query, document) for document in ([documents] if is_lone else documents)], is_lone
        is_lone = len(given) == 1 and isinstance(given[0], tuple) and is_pair(given[0])  # a list may be two documents
        return (list(given), True) if is_lone else super().items(*given)

    def prepare(self, item: Any, options: None) -> Job:
        if not is_pair(item):
            raise InputError("Expected a query and a document, both texts. Call run(query, documents), or pass pairs.")
        return self.medium.job(item)

    def answer(self, row: Tensor, job: Job) -> Tensor:
        return self._activation(row)[0]

    def gathered(self, answers: list[Tensor]) -> Tensor:
        return torch.stack(answers) if answers else torch.empty(0)

    def record(self, answer: Tensor) -> dict[str, Any]:
        return {"score": float(answer)}

    def lines(self, answer: Tensor) -> list[str]:
        return [f"{float(answer):.4f}"]

    def shown(self, answers: Sequence[Tensor]) -> Sequence[int]:
        return sorted(range(len(answers)), key=lambda place: -float(answers[place]))
