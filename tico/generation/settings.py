"""What a file for generation holds beside its two entry points."""

from dataclasses import dataclass

from tico.errors import FileFormatError, InputError
from tico.ir import Model

TOPIC = "generation"
TOKENIZER = "tokenizer.json"


@dataclass(frozen=True)
class Settings:
    cache_size: int
    stop_tokens: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    """The variables of the chat template, such as `bos_token`."""


def settings_of(model: Model) -> Settings:
    if TOPIC not in model.settings:
        raise InputError(
            "This file was not exported for generation. Export with --task generate, or tico.convert_for_generation()."
        )
    try:
        return Settings(**{name: model.settings[TOPIC][name] for name in Settings.__annotations__})
    except (KeyError, TypeError) as error:
        raise FileFormatError(f"The file's generation settings are damaged ({error}). Export it again.") from error
