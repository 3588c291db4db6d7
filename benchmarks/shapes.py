"""The configurations of large language models, as their publishers give them, and a command's time and memory."""

import os
import subprocess
import sys
from typing import Any, NamedTuple

import transformers

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def _layers(depth: int, width: int, inner: int, heads: int) -> dict[str, Any]:
    return {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}


SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": _LLAMA_3 | _layers(32, 4096, 14336, 32),
    "llama-70b": _LLAMA_3 | _layers(80, 8192, 28672, 64),
    "qwen3-30b-a3b": _layers(48, 2048, 6144, 32)
    | {"model_type": "qwen3_moe", "vocab_size": 151936, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    | {"max_position_embeddings": 40960},
}


def config_of(name: str, **changes: Any) -> Any:
    return transformers.AutoConfig.for_model(**SHAPES[name] | {"dtype": "bfloat16"} | changes)


class Run(NamedTuple):
    output: str
    cpu_seconds: float
    peak_bytes: int
    """Resident, with the pages of mapped files."""


# A process starts with the peak of the one that made it, so a small one stands between.
_MEASURING = """
import resource, subprocess, sys
status = subprocess.run([sys.executable, "-m", "tico_cli", *sys.argv[1:]]).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
sys.exit(status)
"""


def tt_export(*words: str | os.PathLike[str]) -> Run:
    done = subprocess.run([sys.executable, "-c", _MEASURING, *words], stdout=subprocess.PIPE, text=True, check=True)
    *lines, usage = done.stdout.splitlines()
    return Run("\n".join(lines), float(usage.split()[0]), int(usage.split()[1]))
