"""What quantising costs a language model, and what rounding those weights again on the device adds.

    python -m benchmarks.quantized HuggingFaceTB/SmolLM2-135M-Instruct int8.circle int4.circle

Each file is that model with `--task generate --quantize`. Its weights go back into the PyTorch model, as they are and
then in each block float, so the figures are those of the weights alone: everything is computed in float32.
"""

import sys

import torch
import transformers

from tico.devices.cpu.quantized import Storages, fold_quantized_weights
from tico.devices.ttnn.emulator.formats import rounded
from tico.lowering.select.formats import WEIGHT_FORMATS
from tico.runtime.circle_model import open_model

TEXT = """A river carries more than water. Every spring it brings down sand and gravel from the hills, and drops them
where it slows. Over thousands of years this builds a flat plain, which is why so many old towns stand beside a bend.
Farmers came for the soil, traders for the crossing, and millers for the current.

To find the largest number in a list, keep the best one seen so far and compare each new number with it. This takes one
pass. Sorting the list first would also work, but it does more than the question asks, and for a long list the
difference is large. A good programmer looks for the simplest method that is fast enough.

"Are you coming to dinner?" asked her brother. She did not answer at once. The letter lay open on the table, and she had
read it three times without understanding why it had been sent to her. At last she folded it, put it in her pocket, and
said that she was not hungry.

The heart is a muscle about the size of a fist. Its right side pumps blood to the lungs, where it takes up oxygen,
and its left side pumps that blood to the rest of the body. Four valves keep it from flowing backwards. At rest the
heart beats between sixty and one hundred times a minute, and during hard exercise it can beat twice as fast.

Prices rose more slowly in March than in any month of the past two years, the statistics office said today. Food and
fuel were cheaper, but rents continued to climb. Economists now expect the central bank to lower interest rates before
the end of the summer, although several warned that one good month does not make a trend.

If you are visiting the city for the first time, buy a ticket for the whole day and take the tram up the hill.
From there you can walk down through the old quarter, stop for lunch near the market, and reach the harbour before
sunset. Most museums are closed on Mondays, so plan those for another day of the week."""


def weights_of(path):
    graph = open_model(path).main.graph.copy()
    fold_quantized_weights(graph, Storages())
    return {value.name: value.data for value in graph.constants() if value.rank == 2}


@torch.no_grad()
def main(name, *paths):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in TEXT.split("\n\n"))
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    expected = model(ids).logits[0].log_softmax(-1)
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: f"{key}.weight" for key, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    names[table] = next(key for key, weight in model.named_parameters() if weight is table.weight)
    tied = [names[table], names[head]] if head.weight is table.weight else []
    floats = {module: module.weight.data for module in names}
    print(f"{ids.numel()} tokens\n| Weights | Then on the device | Same top token | KL divergence |\n|---|---|---|---|")
    for path in (None, *paths):
        stored = weights_of(path) if path else {}
        for precision in ("fp32", "bfp8", "bfp4")[not path :]:
            for module, key in names.items():
                keys = tuple(tied) if key in tied else key
                weight = next(d for k, d in stored.items() if k.endswith(keys)).tensor() if path else floats[module]
                weight = weight if module is table else rounded(weight.T, WEIGHT_FORMATS[precision]).T
                module.weight = torch.nn.Parameter(weight.float())
            actual = model(ids).logits[0].log_softmax(-1)
            same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
            divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
            print(f"| {path or 'float'} | {precision} | {same:.1%} | {divergence:.2g} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
