"""Texts: reading them, and turning them into tokens with the tokenizer in the file."""

import inspect
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tico.errors import ExportError, FileFormatError, InputError, TicoWarning
from tico.ir import DType, Model
from tico.support.files import map_file
from tico.support.user_code import cause_of
from tico.tasks.buckets import Buckets, for_texts
from tico.tasks.one_pass import Parts
from tico.tasks.registry import TOPIC
from tico.tasks.task import Job, require_intact

TOKENIZER = "tokenizer.json"
POOLING_MASK = "pooling_mask"
"""The input of a model that leaves a prompt's tokens out of its pooling."""

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", POOLING_MASK)
_MOST_TOKENS = 1 << 24
_DEFAULT_TOKENS = 512
"""For a model that states no limit."""
_LETTERS_PER_TOKEN = 200
"""No more than this is tokenized for each token that the model takes, so that a book costs what a chapter does."""
_LONGEST_SAMPLE = 1100

SAMPLES = (
    "The ferry leaves at seven, unless the wind turns.",
    "Who keeps the lighthouse?",
    "A keeper wrote down the weather every morning, and after forty years the notebooks showed how slowly the winters "
    "had changed. Nobody had asked for the record, but the harbour now plans its repairs by it.",
    "  Crème BRÛLÉE costs 4,50 € in 東京 🙂\n",
)


@dataclass(frozen=True)
class TokenIds:
    """A text that is already tokenized. No special token or prompt is added to it."""

    ids: Sequence[int]


def decoded(content: bytes | memoryview, name: str) -> str:
    """A text file's content, as if it had been typed."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not text in UTF-8. Save it in that encoding.") from error
    if "\0" in text:
        raise InputError(f"{name} is not text in UTF-8: it has zero bytes. Save it in that encoding.")
    if not text.strip():
        raise InputError(f"{name} has no text in it.")
    return text


def text_of(item: Any) -> str:
    """A string is the text itself, and a Path names a file that holds it."""
    if isinstance(item, os.PathLike):
        return decoded(map_file(item), os.fspath(item)).strip()
    if not isinstance(item, str):
        raise InputError(f"Expected a string, or the pathlib.Path of a text file, got {type(item).__name__}.")
    try:
        item.encode()
    except UnicodeEncodeError as error:
        raise InputError("The text is not valid Unicode. Give it in UTF-8.") from error
    return item


def is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(x, str | os.PathLike) for x in item)


@contextmanager
def _blaming_the_tokenizer() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, FileFormatError):
        raise
    except BaseException as error:  # a Rust panic in tokenizers does not derive from Exception
        raise FileFormatError(f"The file's tokenizer fails: {error}. Upgrade tokenizers, or export again.") from error


def stored_tokenizer(model: Model) -> Any:
    """It neither pads nor cuts."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError("A file that takes text needs the tokenizers package. Run: pip install tokenizers") from error
    require_intact(TOKENIZER in model.assets, "there is no tokenizer")
    with _blaming_the_tokenizer():
        tokenizer = Tokenizer.from_buffer(b"".join(model.assets[TOKENIZER].chunks()))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Texts:
    """The Medium of a file that takes text."""

    def __init__(self, model: Model) -> None:
        require_intact("text" in model.settings[TOPIC], "nothing says how to read a text")
        settings, inputs = model.settings[TOPIC]["text"], model.main.graph.inputs
        self.names = [value.name for value in inputs]
        are_tokens = all(x.name in _INPUTS and x.dtype is DType.INT64 and x.rank == 2 for x in inputs)
        require_intact(are_tokens and "input_ids" in self.names, "the model does not take tokens")
        self.max_tokens, self._vocabulary = settings["max_tokens"], settings["vocabulary"]
        self._pad_token, self._side = settings["pad_token"], settings["cut"]
        require_intact(self._pad_token is None or self._pad_token < self._vocabulary, "pad_token is no token")
        self._tokenizer = stored_tokenizer(model)
        with _blaming_the_tokenizer():
            special = self._tokenizer.num_special_tokens_to_add(True)
        require_intact(special < self.max_tokens <= _MOST_TOKENS, "max_tokens is out of range")
        self._tokenizer.enable_truncation(self.max_tokens, direction=self._side)

    def buckets(self, on_chip: bool) -> Buckets:
        return for_texts(self.max_tokens, self._pad_token is not None, on_chip)

    def job(self, item: Any, options: Any = None, prompt: str = "") -> Job:
        """`item` is a text, a pair of them, or TokenIds."""
        if isinstance(item, TokenIds):
            if not all(type(token) is int for token in item.ids):
                raise InputError("Token ids are whole numbers.")
            ids = self._cut(item.ids, self.max_tokens)
            return self._job(ids, [0] * len(ids), 0, len(ids) < len(item.ids), options)
        whole = [text_of(part) for part in item] if is_pair(item) else [prompt + text_of(item)]
        texts = [self._cut(text, _LETTERS_PER_TOKEN * self.max_tokens) for text in whole]
        with _blaming_the_tokenizer():
            encoding = self._tokenizer.encode(*texts)
        is_cut = texts != whole or bool(encoding.overflowing)
        return self._job(encoding.ids, encoding.type_ids, self._prompt_tokens(prompt), is_cut, options)

    def blank(self) -> Job:
        return self.job(SAMPLES[1][:1])

    def batch(self, jobs: Sequence[Job], length: int) -> dict[str, Tensor]:
        def padded(name: str, job: Job) -> list[int]:
            return job.inputs[name] + [self._pad_token if name == "input_ids" else 0] * (length - job.tokens)

        return {name: torch.tensor([padded(name, job) for job in jobs]) for name in self.names}

    def _cut(self, items: Any, most: int) -> Any:
        return items[:most] if self._side == "right" else items[-most:]

    def _prompt_tokens(self, prompt: str) -> int:
        """With the special tokens before the prompt, and without one after it, as sentence-transformers counts."""
        if not prompt or POOLING_MASK not in self.names:
            return 0
        with _blaming_the_tokenizer():
            special = self._tokenizer.encode(prompt).special_tokens_mask
        return len(special) - sum(special[-1:])

    def _job(self, ids: Sequence[int], types: list[int], unpooled: int, is_cut: bool, options: Any) -> Job:
        if len(ids) <= unpooled:
            raise InputError("The text has no tokens. Give some words.")
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            token = next(token for token in ids if not 0 <= token < self._vocabulary)
            raise InputError(f"The text has the token {token}, and the model knows 0 to {self._vocabulary - 1}.")
        rows = list(ids), [1] * len(ids), types, [0] * unpooled + [1] * (len(ids) - unpooled)
        end = "end" if self._side == "right" else "start"
        warning = f"is longer than the {self.max_tokens} tokens that the model takes, so its {end} is cut off."
        return Job(dict(zip(_INPUTS, rows)), options, len(ids), warning * is_cut)


class Tokenizing:
    """At export: a tokenizer of transformers beside its model."""

    def __init__(self, tokenizer: Any, model: Any, max_tokens: int | None = None) -> None:
        self._tokenizer, self._model = tokenizer, model
        limits = (max_tokens or tokenizer.model_max_length, _positions(model))
        self.max_tokens = min((limit for limit in limits if 0 < limit <= _MOST_TOKENS), default=_DEFAULT_TOKENS)
        takes = inspect.signature(model.forward).parameters
        self._has_types = "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in takes
        config = model.config.get_text_config()
        self._vocabulary = config.vocab_size
        choices = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self._pad_token = next(token for token in choices if token is not None and 0 <= token < self._vocabulary)
        config.pad_token_id = self._pad_token  # a decoder's classifier finds the last token by it

    def samples(self) -> list[str]:
        """With one that has to be cut, unless the model takes very long texts."""
        words = SAMPLES[2].split()
        long = " ".join(words[place * 7 % len(words)] for place in range(min(self.max_tokens, _LONGEST_SAMPLE)))
        return [*SAMPLES, long]

    def alone(self, *texts: str) -> dict[str, Tensor]:
        """A text or a pair as a batch of one, by transformers."""
        encoded = self._tokenizer(
            *texts,
            truncation=True,
            max_length=self.max_tokens,
            return_attention_mask=True,
            return_token_type_ids=self._has_types,
            return_tensors="pt",
        )
        return {name: encoded[name] for name in _INPUTS if name in encoded}

    def parts(self, module: torch.nn.Module, items: Sequence[Sequence[str]], has_pooling_mask: bool = False) -> Parts:
        """`items` are the texts or pairs of the example."""
        rows = [self.alone(*texts) for texts in items]
        if has_pooling_mask:
            rows = [row | {POOLING_MASK: row["attention_mask"].clone()} for row in rows]
        length = min(max(row["input_ids"].shape[1] for row in rows) + 1, self.max_tokens)
        example = {name: torch.cat([self._padded(name, row[name], length) for row in rows]) for name in rows[0]}
        may_pad = self._ignores_padding(module, rows, example)
        settings = {
            "max_tokens": self.max_tokens,
            "vocabulary": self._vocabulary,
            "pad_token": self._pad_token if may_pad else None,
            "cut": self._tokenizer.truncation_side,
        }
        self._tokenizer.backend_tokenizer.no_truncation()  # transformers leaves those of its last call in it
        self._tokenizer.backend_tokenizer.no_padding()
        assets = {TOKENIZER: self._tokenizer.backend_tokenizer.to_str().encode()}
        buckets = [for_texts(self.max_tokens, may_pad, on_chip) for on_chip in (False, True)]
        return Parts(example, "input_ids:0,1", buckets, {"text": settings}, assets)

    def _padded(self, name: str, row: Tensor, length: int) -> Tensor:
        fill = self._pad_token if name == "input_ids" else 0
        return torch.nn.functional.pad(row, (0, length - row.shape[1]), value=fill)

    def _ignores_padding(self, module: torch.nn.Module, rows: list[dict[str, Tensor]], batch: dict[str, Any]) -> bool:
        """A model that mixes neighbouring tokens, as by a convolution, sees the padding through its mask."""
        try:
            with torch.no_grad():
                (together,) = module(**batch).values()
                alone = torch.cat([result for row in rows for result in module(**row).values()])
        except Exception as error:
            raise ExportError(
                f"In PyTorch, {type(self._model).__name__} fails on what its tokenizer gives ({cause_of(error)}). "
                "A model that needs other inputs can be exported without --task."
            ) from error
        if (together - alone).norm() <= max(3e-5, 8 * torch.finfo(self._model.dtype).eps) * alone.norm():
            return True
        warnings.warn(
            f"Padding changes what {type(self._model).__name__} gives, so each text will run at its own length. "
            "On a chip, each new length compiles.",
            TicoWarning,
            stacklevel=2,
        )
        return False


def _positions(model: Any) -> int:
    """How many tokens the model has positions for, or 0. RoBERTa and its kin count from their padding token."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = getattr(table, "padding_idx", None)
    return count if unused is None else min(count, len(table.weight) - unused - 1)  # type: ignore[union-attr]
