"""What a model's sentence-transformers files say, read as data. Whatever we cannot follow is refused."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tico.errors import ExportError, TicoWarning
from tico.tasks.pooling import POOLINGS
from tico.tasks.pretrained import Pretrained

_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
"""Early releases named the transformer's configuration after it."""
_OUTPUTS = {"embed": ("last_hidden_state", "token_embeddings"), "rerank": ("logits", "scores")}
_TRANSFORMER_TASKS = {"embed": "feature-extraction", "rerank": "sequence-classification"}
_MODEL_TYPES = {"embed": "SentenceTransformer", "rerank": "CrossEncoder"}
_ON_THE_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class Dense(nn.Module):
    """Its weights have the names that the checkpoint uses."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: nn.Module, adds_input: bool) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(inputs, outputs, bias), activation
        self.residual: nn.Module | None = None
        if adds_input:
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * (x * x).sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()


class SentenceModules:
    """The transformer, which every such model starts with, and on request the modules after it."""

    def __init__(self, pretrained: Pretrained, task: str) -> None:
        self._root, self._task = pretrained, task
        self.config = pretrained.json("config_sentence_transformers.json") or {}
        listed = pretrained.json("modules.json")
        self.is_listed = bool(listed)
        with pretrained.loading(f"modules.json of {pretrained.name}", "Mend that file."):
            modules = [(self._kind(module["type"]), module["path"]) for module in listed or ()]
        (first, folder), self.rest = modules[0] if modules else ("Transformer", ""), modules[1:]
        if (model_type := self.config.get("model_type", _MODEL_TYPES[task])) != _MODEL_TYPES[task]:
            raise self._refusal(f"it is a {model_type}, and this task takes a {_MODEL_TYPES[task]}")
        if first != "Transformer":
            raise self._refusal(f"its first module is {first}, and only a Transformer is supported")
        self.transformer = replace(pretrained, subfolder=folder)
        names = [f"sentence_{family}_config.json" for family in _FAMILIES] * self.is_listed
        own: dict[str, Any] = next(filter(None, (pretrained.json(folder, name) for name in names)), {})
        output, output_name = _OUTPUTS[task]
        usual = {
            "transformer_task": _TRANSFORMER_TASKS[task],
            "modality_config": {"text": {"method": "forward", "method_output_name": output}},
            "module_output_name": output_name,
        }
        self._require_known("Transformer", own, ("max_seq_length", "do_lower_case", "unpad_inputs"), usual)
        self.max_tokens: int | None = own.get("max_seq_length")
        self._lowers_case = bool(own.get("do_lower_case"))

    def tokenizer(self) -> Any:
        from tokenizers import normalizers

        tokenizer = self.transformer.tokenizer()
        if self._lowers_case:
            core = tokenizer.backend_tokenizer
            later = [] if core.normalizer is None else [core.normalizer]
            core.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        return tokenizer

    def prompts(self) -> tuple[dict[str, str], str | None]:
        """By name, and the name of the default one."""
        prompts = {name: text or "" for name, text in (self.config.get("prompts") or {}).items()}
        if (default := self.config.get("default_prompt_name")) not in (None, *prompts):
            raise self._refusal(f"its default prompt {default!r} is not among its prompts")
        return prompts, default

    def pooling(self) -> tuple[list[str], bool]:
        """The modes, whose results are joined, and whether they take in the tokens of a prompt."""
        if not self.is_listed:
            is_causal = getattr(self.transformer.config, "is_causal", True)
            mode = "lasttoken" if self.transformer.architecture.endswith("ForCausalLM") and is_causal else "mean"
            warnings.warn(
                f"{self._root.name} has no modules.json to say how it pools. As in sentence-transformers, the pooling "
                f"is then {mode}, and embeddings are not normalised.",
                TicoWarning,
                stacklevel=2,
            )
            return [mode], True
        kind, folder = self.rest[0] if self.rest else ("nothing", "")
        if kind != "Pooling":
            raise self._refusal(f"after its Transformer comes {kind}, and only Pooling is supported there")
        config, flags = self._config(folder), {f"pooling_mode_{way.flag}": mode for mode, way in POOLINGS.items()}
        known = ("word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt", *flags)
        self._require_known(kind, config, known)
        modes = config.get("pooling_mode") or [mode for flag, mode in flags.items() if config.get(flag)] or "mean"
        modes = [modes] if isinstance(modes, str) else modes
        if unknown := [mode for mode in modes if mode not in POOLINGS]:
            raise self._refusal(f"it pools by {unknown[0]!r}. These are supported: {', '.join(POOLINGS)}")
        return modes, config.get("include_prompt", True)

    def head(self) -> nn.Sequential:
        """The modules after the pooling."""
        makers: dict[str, Callable[[str], nn.Module]] = {
            "Dense": self._dense,
            "LayerNorm": self._layer_norm,
            "Normalize": self._normalize,
            "Dropout": lambda folder: nn.Identity(),
        }
        head = nn.Sequential()
        for kind, folder in self.rest[1:]:
            if kind not in makers:
                raise self._refusal(f"it has a module {kind}. After the pooling, only {', '.join(makers)} are known")
            with self._root.loading(f"{folder} of {self._root.name}", "Save the model again."):
                head.append(makers[kind](folder))
        return head

    def _dense(self, folder: str) -> nn.Module:
        config = self._config(folder)
        known = ("in_features", "out_features", "bias", "activation_function", "use_residual")
        self._require_known("Dense", config, known, _ON_THE_EMBEDDING)
        path = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
        if not (isinstance(activation, type) and issubclass(activation, nn.Module)):
            raise self._refusal(f"its Dense has the activation {path}, which is no module of torch.nn")
        sizes, adds_input = (config["in_features"], config["out_features"]), config.get("use_residual", False)
        return self._with_weights(Dense(*sizes, config.get("bias", True), activation(), adds_input), folder)

    def _layer_norm(self, folder: str) -> nn.Module:
        self._require_known("LayerNorm", config := self._config(folder), ("dimension",))
        norm = nn.Sequential()
        norm.add_module("norm", nn.LayerNorm(config["dimension"]))
        return self._with_weights(norm, folder)

    def _normalize(self, folder: str) -> nn.Module:
        self._require_known("Normalize", self._root.json(folder, "config.json") or {}, (), _ON_THE_EMBEDDING)
        return Normalize()

    def _with_weights(self, module: nn.Module, folder: str) -> nn.Module:
        if path := self._root.file(folder, "model.safetensors"):
            module.load_state_dict(load_file(path))
        elif path := self._root.file(folder, "pytorch_model.bin"):
            module.load_state_dict(torch.load(path, "cpu", weights_only=True))
        else:
            raise self._refusal(f"{folder} has no weights")
        return module

    def _config(self, folder: str) -> dict[str, Any]:
        if not isinstance(config := self._root.json(folder, "config.json"), dict):
            raise self._refusal(f"{folder}/config.json is missing. Copy the model with all of its folders")
        return config

    def _kind(self, path: str) -> str:
        if not path.startswith("sentence_transformers."):
            raise self._refusal(f"its module {path} is code of its own, which is never run")
        return path.rpartition(".")[2]

    def _require_known(
        self, kind: str, config: dict[str, Any], known: Collection[str], usual: dict[str, Any] | None = None
    ) -> None:
        """Any other setting has to be empty, or have its `usual` value."""
        for key, item in config.items():
            if key not in known and item and item != (usual or {}).get(key):
                raise self._refusal(f"its {kind} has {key}={item!r:.200}, which is not supported")

    def _refusal(self, why: str) -> ExportError:
        return self._root.refusal(self._task, why)
