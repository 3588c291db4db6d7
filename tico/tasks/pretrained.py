"""A model on the hub or in a folder, with the files beside its weights. No code from it is run."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tico.errors import ExportError, InputError, TicoError, TicoWarning

_ADVICE = "Name a model on the hub, or a folder from save_pretrained()."


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise InputError('This needs transformers. In the checkout, run: pip install ".[hf]"') from error
    return transformers


@dataclass
class Pretrained:
    name: str
    """ORG/NAME, or a folder."""
    weights: str | None = None
    """A checkpoint to load over the model's own."""
    dtype: torch.dtype | None = None
    subfolder: str = ""
    """Where the model and its tokenizer lie."""

    @contextmanager
    def loading(self, what: str, advice: str = _ADVICE) -> Iterator[Any]:
        """Gives transformers, and explains whatever goes wrong in it."""
        from tico.loading.hub import cannot_load

        transformers = import_transformers()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            yield transformers
        except TicoError:
            raise
        except Exception as error:
            raise cannot_load(what, error, advice) from error

    def load(self, kind: Any, *files: str, **options: Any) -> Any:
        """An adapter that has none of `files` takes them from its base model."""
        if self.base and not any(map(self.file, files)):
            return kind.from_pretrained(self.base, trust_remote_code=False, **options)
        return kind.from_pretrained(self.name, subfolder=self.subfolder, trust_remote_code=False, **options)

    def refusal(self, task: str, why: str) -> ExportError:
        return ExportError(f"Cannot export {self.name} with --task {task}: {why}.")

    @cached_property
    def base(self) -> str | None:
        """The model that it adapts, if it is an adapter."""
        from tico.loading.adapters import base_of

        with self.loading(self.name):
            return base_of(self.name)

    @cached_property
    def _adapted(self) -> Any:
        from tico.loading.hub import load_pretrained

        model = load_pretrained(self.name, self.dtype)[0]
        model.config.architectures = [type(model).__name__]  # the adapter may have brought another head
        return model

    @cached_property
    def config(self) -> Any:
        if self.base:
            return self._adapted.config
        with self.loading(self.name) as transformers:
            return self.load(transformers.AutoConfig)

    @property
    def architecture(self) -> str:
        return next(iter(self.config.architectures or ()), "")

    def model(self, auto_class: str, unused: tuple[str, ...] = ()) -> Any:
        """The checkpoint has to hold every weight, except those of the modules that are named `unused`."""
        from tico.loading.checkpoints import load_weights
        from tico.loading.hub import for_export
        from tico.loading.quantized.pretrained import from_pretrained

        missing = []
        if self.base:
            model = self._adapted.base_model if auto_class == "AutoModel" else self._adapted
        else:
            with self.loading(self.name) as transformers:
                kind = getattr(transformers, auto_class)
                options: dict[str, Any] = {"dtype": self.dtype or "auto", "subfolder": self.subfolder}
                options |= {"trust_remote_code": False, "output_loading_info": True}
                model, found = from_pretrained(kind, self.name, self.config, **options)
            missing = sorted(key for key in found["missing_keys"] if set(key.split(".")).isdisjoint(unused))
        if self.weights:
            load_weights(model, self.weights)
        elif missing:
            raise ExportError(
                f"{self.name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}, so its "
                "answers would be random. Name a model that was trained for this task and needs no code of its own."
            )
        if auto_class in getattr(model.config, "auto_map", ()):
            message = f"{self.name} has code of its own, which is never run. The file follows transformers'"
            warnings.warn(f"{message} {type(model).__name__}, which may differ from it.", TicoWarning, stacklevel=2)
        return for_export(model)

    def tokenizer(self) -> Any:
        with self.loading(f"the tokenizer of {self.name}", "Save one beside the model.") as transformers:
            tokenizer = self.load(transformers.AutoTokenizer, "tokenizer_config.json")
            if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder that has none
                raise ValueError("it has no vocabulary")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ExportError(
                f"{type(tokenizer).__name__} is Python code, which cannot travel in a file. Save a tokenizer.json "
                "beside the model, or export without --task."
            )
        return tokenizer

    def file(self, *parts: str) -> Path | None:
        """None if the model has no such file."""
        name = "/".join(filter(None, parts))
        if os.path.isdir(self.name):
            return path if (path := Path(self.name, name)).exists() else None
        with self.loading(f"{name} of {self.name}", "Check the connection to the hub."):
            from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

            try:
                return Path(hf_hub_download(self.name, name))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError as error:
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)  # from a mirror
                if status != 404 and try_to_load_from_cache(self.name, name) is None:
                    message = f"The hub cannot be asked whether {self.name} has a {name}, so it is taken to have none."
                    warnings.warn(message, TicoWarning, stacklevel=2)
                return None

    def json(self, *parts: str) -> Any:
        if (path := self.file(*parts)) is None:
            return None
        with self.loading(str(path), "Mend that file."):
            return json.loads(path.read_bytes())
