"""Write the stored encoder-decoders that use every rule of decoding: `python -m tests.stored.make_seq2seq`.

The JSON beside each has what transformers answers. A file that exists is never written again.
"""

import json
import tempfile
from pathlib import Path

import tico
from tests.generation import tiny, tiny_seq2seq
from tests.tasks import tiny_whisper
from tico_cli import main


def bart(path):
    sizes = dict(d_model=16, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8, max_position_embeddings=64)
    module, tokenizer = tiny_seq2seq.model("bart", **sizes), tiny.tokenizer()
    rules = dict(max_length=20, min_length=6, forced_bos_token_id=7, forced_eos_token_id=1, bad_words_ids=[[34, 34]])
    module.generation_config.update(**rules, no_repeat_ngram_size=2, encoder_no_repeat_ngram_size=1)
    tico.convert_for_generation(module, tokenizer, 64).save(path)
    prompt = tokenizer.encode("Hello")
    return {"prompt": "Hello", "prompt_tokens": prompt, "tokens": tiny_seq2seq.greedy(module, prompt)}


def english_whisper(path):
    with tempfile.TemporaryDirectory() as folder:
        model, *others = tiny_whisper.save(folder)
        model.generation_config.language = "english"
        model.save_pretrained(folder)
        main([folder, "--task", "transcribe", "-o", str(path)], standalone_mode=False)
    return tiny_whisper.heard(model, *others, tiny_whisper.sound(1.3))


if __name__ == "__main__":
    for name, make in {"generation/bart": bart, "tasks/transcribe_english": english_whisper}.items():
        path = Path(__file__).with_name("v2") / f"{name}.circle"
        if not path.exists():
            path.with_suffix(".json").write_text(json.dumps(make(path)) + "\n")
