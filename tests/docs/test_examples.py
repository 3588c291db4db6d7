"""Runs each page's blocks in order, in a folder with what the page takes its reader to have.

- `python` is executed. A block that starts with `# NAME.py` is saved as that file, and one that starts with a decorator
  is an excerpt, which has to be in the source.
- `sh` is run line by line, and has to succeed unless a comment says `exits with N`.
- `text` holds lines that the block before it prints.
"""

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file

import tico
from tests.docs import reader_model
from tests.docs.pages import PAGES, ROOT, blocks
from tico_cli import main

HAS_TTNN = importlib.util.find_spec("ttnn") is not None
NEEDS_TTNN = ("tt-export check", "tt-export mock")
RUN_ELSEWHERE = {
    "pip install": "tests/packaging",
    "scripts/": "CI",
    ".ci/run": "CI",
    "pytest": "CI, or by hand on a card",
    "python -m tests.": "CI, or by hand",
    "python -m benchmarks.": "by hand",
    'eval "$(': "the tests of completion",
    "_TT_EXPORT_COMPLETE": "the tests of completion",
    "python out/ttnn_model.py": "tests/old_ttnn, since it opens a card",
    "tt-export mock pytest": "tests/standalone, with a model that has a problem",
    "tt-export serve": "tests/serving, since it does not end",
    "EXTRA_MODELS_DIR=": "by hand, with vLLM",
    "tt-export doctor": "tests/cli, since it starts a process for each device",
}
SERVER = "127.0.0.1:8000"
LANGUAGE_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def reader_s_things(page):
    """Writes the reader's files, and returns the reader's variables."""
    Path("samples").symlink_to(ROOT / "samples")
    shutil.copy(reader_model.__file__, "model.py")
    torch.manual_seed(0)  # as the command line does
    module = reader_model.Model().eval()
    ids, mask = args = module.get_example_inputs()
    program, model = torch.export.export(module, args), tico.convert(module, args)
    torch.export.save(program, "model.pt2")
    for name in ("model", "resnet", "bert"):
        model.save(f"{name}.circle")
    np.save("ids.npy", ids)
    np.save("mask.npy", mask)
    save_file({"input_ids": ids, "attention_mask": mask}, "inputs.safetensors")
    for name, shift in {"a": 5, "b": 20}.items():
        np.savez(name, input_ids=ids + shift, attention_mask=mask)
    names = dict(torch=torch, tico=tico, module=module, model=model, program=program, args=args, kwargs={})
    names |= dict(path="model.pt2", path_or_model=model, y=torch.empty(2, 8, 32), ids=ids, mask=mask, ids2=ids + 9)
    names |= dict(mask2=mask, image=torch.randn(2, 64), code=torch.randn(2, 64), scale=torch.ones(1))
    if page in ("README.md", "docs/generation.md"):
        from tests.generation import tiny

        names |= dict(model=tiny.model("llama", num_hidden_layers=1), tokenizer=tiny.tokenizer(tiny.TEMPLATE))
        names["model"].save_pretrained("language_model")
        names["tokenizer"].save_pretrained("language_model")
    if page == "docs/serving.md":
        shutil.copy(ROOT / "tests/stored/v2/generation/paged.circle", "smol.circle")
    if page == "docs/tasks.md":
        from tests.tasks import stored, tiny

        for name, file in {"embed": "embed", "rerank": "rerank", "classify": "classify_images"}.items():
            shutil.copy(stored.stored(file)[0], f"{name}.circle")
        tiny.picture().save("photo.jpg")
        Path("notes.txt").write_text("Low tide\nFog\n")
    return names


def run_line(line):
    """What it prints, or None if it cannot run here."""
    if line.startswith(tuple(RUN_ELSEWHERE)) or (line.startswith(NEEDS_TTNN) and not HAS_TTNN):
        return None
    status = re.search(r"# exits with (\d)", line)
    line = re.sub("--device (ttnn|simulator)", "--device emulator", line).replace(LANGUAGE_MODEL, "language_model")
    command, *words = shlex.split(line, comments=True)
    assert command == "tt-export", f"Nothing runs this line: {line}"
    if words[0] in ("check", "mock"):  # a process keeps the first chip that it opens
        words = [sys.executable if word == "python" else word for word in words]
        process = subprocess.run([sys.executable, "-m", "tico_cli", *words], capture_output=True, text=True)
        code, output = process.returncode, process.stdout + process.stderr
    else:
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        code, output = result.exit_code, result.output
    assert code == (int(status[1]) if status else 0), f"{line}\n{output}"
    return output


def is_in_the_source(code):
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("tico/**/*.py"))
    return any(" ".join(code.split()) in " ".join(source.split()) for source in sources)


@pytest.fixture
def address(page):
    """What stands in for the address of the reader's server."""
    if SERVER not in PAGES[page].read_text(encoding="utf-8"):
        yield SERVER
        return
    from tests.generation import tiny
    from tests.serving.running import running
    from tests.tasks.stored import stored

    with running({"smol": tiny.exported("llama")[1], "embed": stored("embed")[0]}, key=None) as server:
        yield f"127.0.0.1:{server.port}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_examples(page, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    names, printed = reader_s_things(page), []
    for language, code in blocks(page):
        if language == "sh":
            printed = [run_line(line) for line in code.splitlines()]
        elif language == "text":
            lines = set("".join(filter(None, printed)).splitlines())
            assert None in printed or not printed or lines >= set(code.splitlines())
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif code.startswith("@"):
            assert is_in_the_source(code)
        else:
            assert language == "python", f"Name the language of this block:\n{code}"
            exec(compile(code.replace(SERVER, address), page, "exec"), names)
