"""The folder and the class for vLLM's plugin, driven as the plugin drives them, against transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import tico
from tests.generation import tiny
from tests.serving.plugin import Plugin
from tests.support import ROOT
from tico.devices.ttnn.chips.boards import BOARDS
from tico.devices.ttnn.chips.mock import Mock

OLD, SWITCHING = ROOT / "tests/stored/v1/generation/llama.circle", ROOT / "tests/stored/v2/generation/paged.circle"


@pytest.fixture
def folder(tt_export, tmp_path):
    def write(device, file="llama.circle", sequences=4):
        tiny.exported("llama")[1].save("llama.circle")
        tt_export("vllm", file, "-o", "for vllm", "--device", device, "--max-sequences", sequences)
        return tmp_path / "for vllm"

    return write


def test_the_folder_has_the_file_s_tokenizer(folder):
    made, original = transformers.AutoTokenizer.from_pretrained(root := folder("cpu")), tiny.tokenizer(tiny.TEMPLATE)
    messages = [{"role": "user", "content": "Crème brûlée?"}]
    ours, theirs = (one.apply_chat_template(messages, add_generation_prompt=True) for one in (made, original))
    assert ours["input_ids"] == theirs["input_ids"] and made.encode(" a") == original.encode(" a")
    assert transformers.GenerationConfig.from_pretrained(root).eos_token_id == [original.eos_token_id]
    assert "precision" not in json.loads((root / "config.json").read_text())["tico"]["options"]  # the file's own holds


@pytest.mark.parametrize(
    ("device", "block_size", "bound"), [("cpu", 16, 1e-5), ("cpu", 32, 1e-5), ("emulator", 64, 0.05)]
)
def test_a_batch_with_a_shared_prefix_and_idle_rows(folder, device, block_size, bound):
    plugin, module = Plugin(folder(device), block_size=block_size), tiny.exported("llama")[0]
    first, short, tail = (torch.randint(2, 258, (length,)).tolist() for length in (150, 5, 9))
    texts, free = [first[:128] + tail, first, short], (1 + torch.randperm(plugin.blocks - 1)).tolist()
    tables = [[free.pop() for _ in range(-(-len(text) // block_size))] for text in texts]
    tables[0][: 128 // block_size] = tables[1][: 128 // block_size]
    logits = plugin.prefill(texts, tables, [128, 0, 0])
    assert logits.shape == (3, 1, 258)
    for _ in range(2):
        with torch.no_grad():
            expected = torch.stack([module(torch.tensor([text])).logits[0, -1] for text in texts])
        assert (logits[: len(texts), 0] - expected).norm() <= bound * expected.norm()
        texts, tables = [[*text, 9] for text in texts][::-1], tables[::-1]  # a request's row may change
        logits = plugin.decode(texts, tables)
        assert logits.shape == (4, 1, 258)


def test_a_file_of_the_first_format_serves_one_sequence(folder):
    stored = json.loads(OLD.with_suffix(".json").read_text())
    plugin, text = Plugin(root := folder("cpu", OLD)), list(stored["prompt_tokens"])
    for step in range(len(stored["tokens"])):
        logits = plugin.decode([text], [[1]]) if step % 5 else plugin.prefill([text], [[1]], [32 * (len(text) > 32)])
        text.append(int(logits.argmax()))
    assert text == stored["prompt_tokens"] + stored["tokens"]
    with pytest.raises(tico.InputError, match="--max-num-seqs 1"):
        Plugin(root, max_num_seqs=2)


def test_refusals(folder, tt_export, tmp_path):
    with pytest.raises(tico.InputError, match="--max-model-len 32"):
        Plugin(folder("cpu", SWITCHING), max_model_len=33)
    with pytest.raises(tico.InputError, match="--block-size 32"):
        Plugin(root := folder("emulator"), block_size=16)
    shutil.copy(SWITCHING, "llama.circle")
    with pytest.raises(tico.InputError, match="Write the folder again"):
        Plugin(root)
    assert "would be overwritten" in tt_export("vllm", "llama.circle", "-o", tmp_path, status=2).output
    assert "--task generate" in tt_export("vllm", OLD.parents[1] / "state.circle", "-o", "new", status=2).output
    assert "no encoder-decoder" in tt_export("vllm", SWITCHING.with_stem("t5"), "-o", "new", status=2).output
    command = f"EXTRA_MODELS_DIR='{root}' vllm serve '{root}' --config '{root}/vllm.yaml'\n"
    assert tt_export("vllm", "llama.circle", "-o", root).output == command


@pytest.mark.slow
@pytest.mark.ttnn
@pytest.mark.parametrize("chips", [1, 2])
def test_it_runs_on_the_plugin_s_mesh_and_leaves_it_open(folder, chips):
    environment = Mock(BOARDS["wormhole", chips]).child_environment()
    command = [sys.executable, "-m", "tests.serving.plugin", folder("mock", sequences=1)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "run on the host" not in done.stderr, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert seen["warm"] and seen["launches"] and not seen["new_programs"] and seen["is_still_open"]
    assert seen["shapes"] == [[1, 1, 258]] * 2
