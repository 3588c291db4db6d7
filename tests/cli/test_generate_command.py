from tests.generation import tiny
from tests.support import ROOT


def test_export_then_generate(tt_export):
    module, tokenizer = tiny.model("gpt2", n_layer=1), tiny.tokenizer()
    module.save_pretrained("model")
    export = ("model", "--task", "generate", "--cache-size", 80, "-o", "m.circle")
    assert "Cannot load the tokenizer" in tt_export(*export, status=2).output
    tokenizer.save_pretrained("model")
    assert "decode" in tt_export(*export).output
    assert "emulator at bf16" in tt_export("verify", "m.circle", "--against", "model", "--device", "emulator").output
    assert "--layers" in tt_export("verify", "m.circle", "--against", "model", "--layers", status=2).output

    expected = tokenizer.decode(tiny.greedy(module, tokenizer.encode("Once"), 9), skip_special_tokens=True)
    assert tt_export("generate", "m.circle", "Once", "--max-new-tokens", 9).stdout == expected + "\n"
    assert "cache holds 80" in tt_export("generate", "m.circle", "x" * 81, status=2).output


def test_options_and_files_of_the_other_task_are_refused(tt_export):
    assert "--task generate" in tt_export("generate", ROOT / "tests/stored/v1/state.circle", "x", status=2).output
    assert "--task generate" in tt_export("m.py", "--cache-size", 8, "-o", "m.circle", status=2).output
    assert "--golden" in tt_export("hf:a/b", "--task", "generate", "--golden", "g", "-o", "m.circle", status=2).output
