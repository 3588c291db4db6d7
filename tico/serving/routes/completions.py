"""/v1/completions and /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from tico.errors import InputError
from tico.generation.engine.request import Request as Choice
from tico.serving.errors import refusal
from tico.serving.routes.completion_bodies import ChatBody, CompletionBody, Generating
from tico.serving.routes.completion_forms import ChatForm, TextForm
from tico.serving.routes.models import admitted
from tico.serving.routes.replies import Reply
from tico.serving.served import ServedEngine

router = APIRouter()

_MOST_CHOICES = 128
_LETTERS_PER_TOKEN = 32
"""A prompt with more than these for each token that fits is refused before it is tokenized."""
_TOO_LONG = "context_length_exceeded"


def _choices(
    model: ServedEngine, body: Generating, param: str, prompts: Sequence[Any], reading: dict[str, Any], **options: Any
) -> list[Choice]:
    """`n` for each prompt. `reading` has the options that make tokens of a prompt, which is done once."""
    if (count := len(prompts) * body.n) > _MOST_CHOICES:
        why = f"The request asks for {count} choices, and may have {_MOST_CHOICES}. Split it."
        raise refusal("n" if body.n > 1 else param, why)
    new, longest, choices = model.requests.new, model.requests.longest, []
    for place, prompt in enumerate(prompts):
        name = param if len(prompts) == 1 else f"{param}[{place}]"
        size = sum(len(message["content"]) for message in prompt) if reading["chat"] else len(prompt)
        if size > _LETTERS_PER_TOKEN * longest:
            raise refusal(name, f"It is far longer than the {longest} tokens that fit. Shorten it.", _TOO_LONG)
        try:
            first = new(prompt, **reading, **options, **body.options(0))
        except InputError as error:
            raise refusal(name, str(error), _TOO_LONG if "Shorten the prompt" in str(error) else None) from error
        choices += [first, *(new(first.prompt, **options, **body.options(choice)) for choice in range(1, body.n))]
    return choices


@router.post("/v1/completions")
async def completions(http: Request, body: CompletionBody) -> Response:
    if body.best_of not in (None, body.n):
        raise refusal("best_of", "This server returns all that it generates. Leave it out.", "unsupported_value")
    if body.echo and body.logprobs is not None:
        raise refusal("echo", "The model gives no logprobs of a prompt. Leave one of the two out.", "unsupported_value")
    model = admitted(http, body.model, "generate")
    tokenizer, options = model.requests.tokenizer, {"max_new_tokens": body.max_tokens, "logprobs": body.logprobs}
    choices = await model.prepared(lambda: _choices(model, body, "prompt", body.prompt, {"chat": False}, **options))
    echoes = [(one if isinstance(one, str) else tokenizer.decode(one)) if body.echo else "" for one in body.prompt]
    form = TextForm(tokenizer, body.logprobs is not None, [echo for echo in echoes for _ in range(body.n)])
    return await Reply(http, model, body, choices, form).response()


@router.post("/v1/chat/completions")
async def chat_completions(http: Request, body: ChatBody) -> Response:
    most = body.max_completion_tokens or body.max_tokens
    if body.max_tokens not in (None, most):
        raise refusal("max_tokens", "It differs from max_completion_tokens. Give only one of the two.")
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", 'It needs "logprobs": true.')
    model = admitted(http, body.model, "generate")
    if model.requests.settings.chat_template is None:
        raise refusal("messages", f"{model.name} has no chat template. Send a plain prompt to /v1/completions.")
    reading = {"chat": True, "template_args": body.chat_template_kwargs}
    options = {"max_new_tokens": most, "logprobs": body.top_logprobs if body.logprobs else None}
    choices = await model.prepared(
        lambda: _choices(model, body, "messages", [[one.for_template() for one in body.messages]], reading, **options)
    )
    return await Reply(http, model, body, choices, ChatForm(model.requests.tokenizer, body.logprobs)).response()
