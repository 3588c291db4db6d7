"""The memory of an export for generation, with its check: `python -m benchmarks.large_checkpoint [DEPTH...]`.

The model has Llama 3.1 8B's widths and vocabulary, random weights, and only so many layers. At the depths 1 and 3 it
needs 7 GB in the temporary folder.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.shapes import config_of, tt_export
from tests.generation import tiny


def write_checkpoint(folder: Path, depth: int) -> int:
    """Returns its size. Every matrix repeats one block of random numbers, which is quick to make."""
    config = config_of("llama-8b", num_hidden_layers=depth, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()

    def weight(shape: torch.Size) -> torch.Tensor:
        numbers = noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
        return numbers if len(shape) > 1 else torch.ones_like(numbers)

    save_file({name: weight(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return (folder / "model.safetensors").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("depths", nargs="*", type=int, default=[1, 3], metavar="DEPTH")
    parser.add_argument("--cache-size", default="1024", help="The check runs so many tokens.")
    options = parser.parse_args()
    print("| Layers | Checkpoint, GB | File, GB | Peak beyond the checkpoint, GB | CPU s |\n|---|---|---|---|---|")
    for depth in options.depths:
        with tempfile.TemporaryDirectory() as folder:
            size, file = write_checkpoint(Path(folder), depth), Path(folder, "model.circle")
            run = tt_export(folder, "--task", "generate", "--cache-size", options.cache_size, "-o", file)
            sizes = " | ".join(f"{count / 1e9:.3f}" for count in (size, file.stat().st_size, run.peak_bytes - size))
            print(f"| {depth} | {sizes} | {run.cpu_seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
