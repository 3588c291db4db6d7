"""Saying what a file is, where it is no Circle file."""

import re

_EXPORT = "tt-export MODEL -o model.circle"
_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
    rb"PK\x03\x04": f"a zip archive, such as a .pt2 or a checkpoint. Export it first: {_EXPORT}",
    rb".{4}\0{4}\{\s*\"": f"a safetensors file, which has tensors and no graph. Export the model: {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a pickle, such as an old checkpoint. Export the model: {_EXPORT}",
    rb"GGUF": f"a GGUF file. Export the PyTorch model itself: {_EXPORT}",
    rb"\x93NUMPY": "a NumPy array, not a model. Name the .circle file first",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "a compressed file or an archive. Unpack it first",
    rb"(?i:(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml))": "an HTML or XML page. Download the file itself",
    rb"\0+\Z": "filled with zeros at its start, as after a failed copy. Copy or export it again",
    rb"\x08.[\x12\x1a\x22\x28\x32\x3a\x42]": (
        f"not a Circle file, and may be ONNX. Export the PyTorch model itself: {_EXPORT}"
    ),
    rb".{1,7}\Z": "too short to be a Circle file. Copy or export it again",
    rb"[^\0-\x08]+\Z": f"text, not a Circle file. Make one with: {_EXPORT}",
    rb"": f"not a Circle file: its identifier is not CIR0 or TFL3. Make one with: {_EXPORT}",
}


def what_it_is(content: memoryview) -> str:
    if not content.nbytes:
        return "empty. Copy or export it again"
    start = bytes(content[:512])
    return next(what for pattern, what in _KINDS.items() if re.match(pattern, start, re.DOTALL))
