"""The parameters of /v1/completions and /v1/chat/completions, and what they mean to the Engine."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, PlainValidator

from tico.errors import InputError
from tico.generation.text import StopStrings
from tico.serving.bodies import Body, Count, ForModel, Inputs, Penalty

Alternatives = Annotated[int, Field(ge=0, le=20)]


def _checked_stops(stops: Any) -> Any:
    try:
        StopStrings(stops)
    except InputError as error:
        raise ValueError(str(error)) from error
    return stops


class StreamOptions(Body):
    unsupported = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}

    include_usage: bool = False


class Generating(ForModel):
    n: Count = 1
    temperature: FiniteFloat = Field(1.0, ge=0, le=2)
    top_p: FiniteFloat = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[str | list[str], PlainValidator(_checked_stops, json_schema_input_type=str | list[str])] = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's. They are named as in vLLM, where a top_k of 0 or -1 means all tokens.
    top_k: int = Field(0, ge=-1)
    repetition_penalty: FiniteFloat = Field(1.0, ge=0.01, le=100)
    ignore_eos: bool = False

    def options(self, choice: int) -> dict[str, Any]:
        """For `Requests.new`. The choices for one prompt have consecutive seeds."""
        options = self.model_dump(include={"presence_penalty", "frequency_penalty", "repetition_penalty"})
        options |= {"stop": self.stop, "stop_tokens": [] if self.ignore_eos else None}
        if self.temperature and self.top_p:  # else the likeliest token is taken, which every top_k and top_p keeps
            options |= {"temperature": self.temperature, "top_p": self.top_p, "top_k": max(self.top_k, 0) or None}
        return options | {"seed": None if self.seed is None else (self.seed + choice) % 2**64}


class CompletionBody(Generating):
    unsupported = {"logit_bias": ({},), "suffix": ("",)}

    prompt: Inputs
    max_tokens: Count = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError('The model takes text only. Give a string, or parts like {"type": "text", "text": "Hi"}')
        if others := [key for key in part.keys() - {"type", "text"} if part[key] is not None]:
            raise ValueError(f"This server does not support {min(others)} in a part. Leave it out")
    return "\n".join(part["text"] for part in content)


class Message(Body):
    unsupported = {
        "tool_calls": ([],),
        "annotations": ([],),
        **dict.fromkeys(("tool_call_id", "function_call", "audio", "refusal"), ()),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        """Templates know `developer` by its older name."""
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


class ChatBody(Generating):
    unsupported = {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "prompt_cache_retention": ("in_memory",),
        **dict.fromkeys(
            ("audio", "moderation", "prediction", "prompt_cache_options", "reasoning_effort", "web_search_options"), ()
        ),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] = {}
    # These two have replaced `user`. Prompts share cached pages whatever their key.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
