"""What one fresh process measures: `python contestants.py NAME ARGUMENTS_AS_JSON RESULT_FILE`.

In a peer's environment `tico` is Samsung's, or torch is missing, so each function has its own imports.
"""

import gc
import json
import os
import pickle
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

ROOT = Path(__file__).parents[2]
THREADS = int(os.environ.get("OMP_NUM_THREADS", 1))
PROMPT, NEW_TOKENS = "The history of the printing press begins", 64
_WATCH = r"""
import re, select, sys
peak = 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.001)[0]:
    peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", open(f"/proc/{sys.argv[1]}/status").read())[1]) * 1024)
print(peak)
"""


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def warm_median(function, seconds=1.0, least=3, warm_up=2):
    for _ in range(warm_up):
        function()
    times = []
    while len(times) < least or sum(times) < seconds:
        times.append(timed(function)[0])
    return statistics.median(times)


def arrays(case):
    import numpy as np

    return dict(np.load(Path(case, "inputs.npz")))


def tensors(case):
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays(case).items()}


def pretrained(case):
    import torch
    import transformers

    architecture, repository, config = pickle.loads(Path(case, "model.pickle").read_bytes())
    module = getattr(transformers, architecture).from_pretrained(repository, config=config, dtype=torch.float32)
    for weight in module.state_dict().values():
        weight.sum()  # a mapped checkpoint is not in memory until it is read
    forget_peak()
    return module.eval()


def floor(case):
    import torch

    module, inputs = pretrained(case), tensors(case)
    with torch.no_grad():
        tracing, program = timed(torch.export.export, module, (), inputs)
        peak = memory("VmHWM")
        return {"seconds": tracing + timed(program.run_decompositions)[0], "peak": peak}


def export(case):
    """Ours and Samsung's alike, since the two have one interface."""
    module, inputs, path = pretrained(case), tensors(case), Path(case, "timed.circle")

    def convert():
        import tico

        tico.convert(module, (), inputs).save(str(path))

    seconds = timed(convert)[0]
    path.unlink()
    return {"seconds": seconds, "peak": memory("VmHWM")}


def _latency(run, **options):
    """With some numbers of the first output, so that a fast wrong answer is noticed."""
    first = next(iter(run().values())).reshape(-1)
    return {"seconds": warm_median(run, **options), "sample": first[:: len(first) // 200 + 1].tolist()}


def eager(case):
    import torch

    module, inputs = pretrained(case), tensors(case)
    with torch.inference_mode():
        return _latency(lambda: module(**inputs), warm_up=1)


def session(case, device):
    import tico

    inputs = tensors(case)
    with tico.load(Path(case, "model.circle"), device) as opened:
        return _latency(lambda: opened(**inputs), warm_up=int(device != "emulator"))


def litert(case):
    from ai_edge_litert.interpreter import Interpreter

    interpreter, inputs = Interpreter(str(Path(case, "model.tflite")), num_threads=THREADS), arrays(case)
    slots, results = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.allocate_tensors()

    def run():
        for slot in slots:
            interpreter.set_tensor(slot["index"], inputs[slot["name"]])
        interpreter.invoke()
        return {slot["name"]: interpreter.get_tensor(slot["index"]) for slot in results}

    return _latency(run, warm_up=1)


def host_time(case):
    """Both sides in one process, since they have to share a device."""
    sys.path.append(str(ROOT))
    from benchmarks.performance.host_time import medians, timers

    with timers(Path(case, "model.circle"), (), tensors(case)) as sides:
        return medians(sides, rounds=60)


def roofline(case):
    import tico

    with tico.load(Path(case, "model.circle"), "mock") as opened:
        return opened.report()["roofline"]


def opening(case, device):
    """The time, and the most memory that no file backs. Another process watches, since ttnn holds the GIL."""
    import tico

    with tico.load(ROOT / "tests/stored/v1/attention.circle", device):  # so that imports and the device are there
        before = memory("RssAnon")
        watcher = subprocess.Popen([sys.executable, "-c", _WATCH, str(os.getpid())], stdin=PIPE, stdout=PIPE)
        watcher.stdout.readline()
        seconds, opened = timed(tico.load, Path(case, "model.circle"), device)
        with opened:
            peak = max(int(watcher.communicate()[0]), memory("RssAnon"))
    return {"seconds": seconds, "peak": peak - before}


def _generation(generate):
    generate(4)
    seconds, tokens = timed(generate, NEW_TOKENS)
    return {"rate": len(tokens) / seconds, "tokens": tokens}


def transformers_generation(repository):
    import torch
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(repository)(PROMPT, return_tensors="pt")
    start = inputs.input_ids.shape[1]
    return _generation(lambda most: module.generate(**inputs, max_new_tokens=most, do_sample=False)[0, start:].tolist())


def our_generation(path):
    import tico

    def generate(most):
        generation = tico.generate(opened, PROMPT, max_new_tokens=most, chat=False)
        list(generation)
        return generation.tokens

    with tico.load(path, "cpu") as opened:
        return _generation(generate)


def growth(layers, path):
    """Our own time for a stack of that many layers: what torch.export takes is left out."""
    from unittest import mock

    import torch
    from torch import nn

    import tico
    from tico.devices.backend import Options
    from tico.lowering import lower
    from tico.runtime.circle_model import open_model
    from tico.runtime.inputs import graph_for

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

        def forward(self, x):
            q, k, v = (part.view(1, 32, 2, 32).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
            mixed = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(1, 32, 64)
            return x + nn.functional.gelu(self.out(mixed))

    def capture(*args, **kwargs):
        seconds, program = timed(torch_export, *args, **kwargs)
        captures.append((seconds, sum(node.op == "call_function" for node in program.graph.nodes)))
        return program

    def measure(count):
        module = nn.Sequential(*(Layer() for _ in range(count))).eval()
        exporting = timed(lambda: tico.convert(module, (torch.randn(1, 32, 64),)).save(path))[0]
        gc.collect()  # the export's garbage is not the next stage's to clear
        opening, model = timed(open_model, path)
        lowering = timed(lower, graph_for(model.main, {}), Options(arch="wormhole"), model.state)[0]
        capturing, operators = captures[-1]
        return {"export": exporting - capturing, "open": opening, "lowering": lowering, "operators": operators}

    torch_export, captures = torch.export.export, []
    with mock.patch("torch.export.export", capture):
        measure(1)  # imports would flatter the ratio
        return measure(layers)


if __name__ == "__main__":
    del sys.path[0]  # this folder's modules must shadow nobody's
    name, arguments, result = sys.argv[1:]
    Path(result).write_text(json.dumps(globals()[name](**json.loads(arguments))))
