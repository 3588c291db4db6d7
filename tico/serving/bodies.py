"""What the bodies of all requests have in common: each parameter is honoured, or refused by its name."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PlainValidator, model_validator
from pydantic_core import PydanticCustomError

from tico.serving.errors import quotable

Count = Annotated[int, Field(ge=1)]
Penalty = Annotated[FiniteFloat, Field(ge=-2, le=2)]


class Body(BaseModel):
    """A null stands for a parameter that is left out."""

    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Parameters of OpenAI's API that we lack, with the values that ask for what happens anyway."""

    @model_validator(mode="before")
    @classmethod
    def _without_the_neutral(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        for name, item in given.items():
            if item is None or name in known or item in cls.unsupported.get(name, ()):
                continue
            if name not in cls.unsupported:
                why = f"There is no such parameter. This server takes: {', '.join(known)}"
                raise _fault("unknown_parameter", name, why)
            neutral = "".join(f", or send {json.dumps(one)}" for one in cls.unsupported[name][:1])
            raise _fault("unsupported_parameter", name, f"This server does not support it. Leave it out{neutral}")
        return {name: item for name, item in given.items() if item is not None and name in known}


def _fault(code: Any, param: str, why: str) -> PydanticCustomError:
    return PydanticCustomError(code, "{error}", {"param": quotable(param), "error": why})


class ForModel(Body):
    model: str | None = None
    """It may be left out if only one of the models serves the route."""
    user: str | None = None
    """It labels a request, and changes no answer."""


def _are_tokens(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(type(token) is int for token in items)


def _as_inputs(given: Any) -> list[str | list[int]]:
    items = [given] if isinstance(given, str) or _are_tokens(given) else given
    if not (isinstance(items, list) and items and all(isinstance(one, str) or _are_tokens(one) for one in items)):
        raise ValueError("Give a string, a list of token ids, or a list of those. No list may be empty")
    return items


Inputs = Annotated[
    list[str | list[int]], PlainValidator(_as_inputs, json_schema_input_type=str | list[int] | list[str | list[int]])
]
"""One or more texts, each of which may be given as token ids."""
