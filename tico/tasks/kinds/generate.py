"""`generate`: a language model's answer to each prompt, as text. `tico/generation` exports and runs the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tico.generation.stream import generate
from tico.tasks.media.texts import text_of
from tico.tasks.pretrained import Pretrained, import_transformers
from tico.tasks.task import Job, Task


def _is_chat(item: Any) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(part, Mapping) for part in item)


class Generate(Task):
    name = "generate"
    purpose = "takes prompts and gives text, with a key-value cache"

    @staticmethod
    def fits(pretrained: Pretrained) -> bool:
        if pretrained.config.is_encoder_decoder:
            names = import_transformers().models.auto.modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
            return pretrained.architecture in names.values()
        return pretrained.architecture.endswith(("ForCausalLM", "LMHeadModel"))

    def _options(
        self,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool | None = None,
    ) -> dict[str, Any]:
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return {"max_new_tokens": max_new_tokens, "chat": chat, **sampling}

    def items(self, *given: Any) -> tuple[list[Any], bool]:
        return (list(given), True) if len(given) == 1 and _is_chat(given[0]) else super().items(*given)

    def prepare(self, item: Any, options: dict[str, Any]) -> Job:
        generation = generate(self.session, item if _is_chat(item) else text_of(item), **options)
        return Job(generation, tokens=len(generation.prompt_tokens))

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, str]]:
        for place, job in enumerate(jobs):
            yield place, "".join(job.inputs)

    def record(self, answer: str) -> dict[str, Any]:
        return {"text": answer}

    def lines(self, answer: str) -> list[str]:
        return answer.splitlines()
