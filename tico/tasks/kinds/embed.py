"""`embed`: a vector for each text, as the model's sentence-transformers modules make it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tico.errors import InputError
from tico.runtime.session import Session
from tico.tasks.media.texts import SAMPLES, Texts, Tokenizing, is_pair, text_of
from tico.tasks.one_pass import OnePass, OnePassRecipe, those_given
from tico.tasks.pooling import POOLINGS
from tico.tasks.pretrained import Pretrained
from tico.tasks.sentence_modules import SentenceModules
from tico.tasks.task import Job, require_intact

_SHOWN_NUMBERS = 6


class Embedder(nn.Module):
    def __init__(self, model: Any, modes: list[str], head: nn.Module, width: int | None) -> None:
        super().__init__()
        self.model, self.modes, self.head, self.width = model, modes, head, width

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Any = None, pooling_mask: Any = None
    ) -> dict[str, Tensor]:
        inputs = those_given(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)
        mask = attention_mask.float() if pooling_mask is None else attention_mask.float() * pooling_mask.float()
        vectors = self.model(**inputs).last_hidden_state.float()
        return {"embeddings": self.finish([POOLINGS[mode].batched(vectors, mask) for mode in self.modes])}

    def finish(self, pooled: list[Tensor]) -> Tensor:
        return self.head(torch.cat(pooled, -1))[..., : self.width]


def _encoder(pretrained: Pretrained) -> Any:
    if "t5" in pretrained.config.model_type:
        model = pretrained.model("AutoModelForTextEncoding")
        return model.get_encoder() if hasattr(model, "decoder") else model  # an adapter comes with the whole model
    if pretrained.config.is_encoder_decoder:
        raise pretrained.refusal("embed", "it is an encoder-decoder, and of those only T5's encoder is supported")
    model = pretrained.model("AutoModel", unused=("pooler",))
    if model.main_input_name != "input_ids" or hasattr(model, "get_text_features"):
        raise pretrained.refusal("embed", f"{type(model).__name__} is not a model of text alone")
    return model


class EmbedRecipe(OnePassRecipe):
    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        modules = SentenceModules(pretrained, "embed")
        model = _encoder(modules.transformer)
        (modes, self._pools_prompt), (self._prompts, default) = modules.pooling(), modules.prompts()
        self._embedder = Embedder(model, modes, modules.head(), modules.config.get("truncate_dim")).eval()
        self._tokenizer = modules.tokenizer()
        self._tokenizing = Tokenizing(self._tokenizer, model, modules.max_tokens)
        parts = self._tokenizing.parts(self._embedder, [SAMPLES[:1], SAMPLES[1:2]], not self._pools_prompt)
        self.adopt("embed", self._embedder, parts, prompts=self._prompts, default_prompt=default)

    def samples(self) -> Iterator[tuple[Any, dict[str, Any], Tensor]]:
        prompts = ["", *filter(None, self._prompts.values())]
        for place, text in enumerate(self._tokenizing.samples()):
            prompt, start = prompts[place % len(prompts)], 0
            if prompt and not self._pools_prompt:
                ids = self._tokenizing.alone(prompt)["input_ids"][0]
                start = len(ids) - (int(ids[-1]) in self._tokenizer.all_special_ids)
            vectors = self._embedder.model(**self._tokenizing.alone(prompt + text)).last_hidden_state[0].float()
            pooled = [POOLINGS[mode].plain(vectors, start) for mode in self._embedder.modes]
            yield text, {"prompt": prompt}, self._embedder.finish(pooled)


class Embed(OnePass):
    name, recipe = "embed", EmbedRecipe
    purpose = "takes texts and gives their embeddings, pooled as the model was trained"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._prompts, self._default = self.settings.get("prompts", {}), self.settings.get("default_prompt")
        require_intact(self._default in (None, *self._prompts), "the default prompt is not among the prompts")

    @staticmethod
    def fits(pretrained: Pretrained) -> bool:
        return any(module["type"].endswith(".Pooling") for module in pretrained.json("modules.json") or ())

    def open_medium(self) -> Texts:
        return Texts(self.model)

    def _options(self, prompt: str | None = None, prompt_name: str | None = None) -> str:
        if prompt is not None and prompt_name is not None:
            raise InputError("Give a prompt or the name of one, and not both.")
        if prompt_name not in (None, *self._prompts):
            known = ", ".join(map(repr, self._prompts)) or "none. Give the prompt's text instead"
            raise InputError(f"The model has no prompt named {prompt_name!r}. It has: {known}.")
        return self._prompts.get(prompt_name or self._default, "") if prompt is None else text_of(prompt)

    def prepare(self, item: Any, options: str) -> Job:
        if is_pair(item):
            raise InputError("Expected one text, got a pair. Pass a flat list of texts.")
        return self.medium.job(item, prompt=options)

    def gathered(self, answers: list[Tensor]) -> Tensor:
        return torch.stack(answers) if answers else torch.empty(0, self.width)

    def record(self, answer: Tensor) -> dict[str, Any]:
        return {"embedding": answer.tolist()}

    def lines(self, answer: Tensor) -> list[str]:
        numbers = [f"{number:.4f}" for number in answer[:_SHOWN_NUMBERS].tolist()]
        return [f"{len(answer)} numbers: {' '.join(numbers)}{' ...' * (len(answer) > _SHOWN_NUMBERS)}"]
