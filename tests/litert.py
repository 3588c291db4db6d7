"""Running a file on LiteRT, the independent judge of what we write.

LiteRT aborts the process on some operators, so it runs in a child: this file as a script, which never imports torch.
"""

import atexit
import os
import pickle
import select
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

TIMEOUT_SECONDS = 600


class LiteRtRefused(Exception):
    """LiteRT does not take the file, or died on it. The message is its reason."""


class _Child:
    def __init__(self):
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the child)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen([sys.executable, __file__], **pipes)
        atexit.register(self.stop)

    def ask(self, request):
        """The answer, or None if the child died."""
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        if not select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0]:
            raise TimeoutError(f"LiteRT gave no answer in {TIMEOUT_SECONDS} s")
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            return None

    def last_words(self):
        status = self.process.wait()
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        if status >= 0:  # not a signal, so a fault of this file or of the installation
            raise RuntimeError("\n".join(["The LiteRT process failed:", *lines[-10:]]))
        return f"LiteRT died of signal {-status}: {lines[-1] if lines else ''}"

    def stop(self):
        atexit.unregister(self.stop)
        self.process.kill()
        self.process.communicate()
        self.log.close()


@cache
def _child():
    return _Child()


def run_on_litert(path, inputs, *, xnnpack=False):
    """The flat outputs of a .circle or .tflite file for its flat inputs, both in the first subgraph's order.

    The builtin kernels judge by default; `xnnpack` adds the delegate that LiteRT's users get.
    """
    import torch

    if any(x.dtype is torch.bfloat16 for x in inputs):
        raise LiteRtRefused("LiteRT's Python interface takes no bfloat16 input")
    child, answer = _child(), None
    try:
        answer = child.ask((os.path.abspath(path), [x.detach().contiguous().numpy() for x in inputs], xnnpack))
        if answer is None:
            raise LiteRtRefused(child.last_words())
    finally:
        if answer is None:
            child.stop()
            _child.cache_clear()
    if isinstance(answer, str):
        raise LiteRtRefused(answer)
    return [torch.from_numpy(np.array(array)) for array in answer]


def _run(litert, path, inputs, xnnpack):
    with open(path, "rb") as file:
        ready = file.read(8)[4:] == b"TFL3"
    if ready:
        source = {"model_path": path}
    else:
        content = Path(path).read_bytes()
        source = {"model_content": content[:4] + b"TFL3" + content[8:]}
    kinds = litert.OpResolverType
    resolver = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(**source, num_threads=1, experimental_op_resolver_type=resolver)
    slots = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for slot, array in slots:
        if tuple(slot["shape"]) != array.shape:
            interpreter.resize_tensor_input(slot["index"], array.shape, strict=True)
    interpreter.allocate_tensors()
    for slot, array in slots:
        if array.size:
            interpreter.set_tensor(slot["index"], array)
    interpreter.invoke()
    # An empty tensor has no memory to read.
    return [
        np.empty(slot["shape"], slot["dtype"]) if 0 in slot["shape"] else interpreter.get_tensor(slot["index"])
        for slot in interpreter.get_output_details()
    ]


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever LiteRT prints stays out of the answers
    from ai_edge_litert import interpreter as litert

    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        os.ftruncate(2, 0)
        os.lseek(2, 0, os.SEEK_SET)
        try:
            answer = _run(litert, *request)
        except (RuntimeError, ValueError) as error:
            answer = " ".join(str(error).split())
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    del sys.path[0]  # the tests' folders must not shadow LiteRT's imports
    _serve()
