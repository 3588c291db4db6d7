"""Write the stored language model with a paged cache: `python -m tests.stored.make_generation`.

Its JSON has a prompt, and the tokens that transformers makes of it and adds. A file
that exists is never written again.
"""

import json
from pathlib import Path

import tico
from tests.generation import tiny

if __name__ == "__main__":
    path = Path(__file__).with_name("v2") / "generation" / "paged.circle"
    if not path.exists():
        sizes = dict(hidden_size=8, intermediate_size=8, head_dim=4, num_hidden_layers=1, initializer_range=0.7)
        rope = dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)
        module = tiny.model("mistral", **sizes, sliding_window=20, rope_parameters=rope, max_position_embeddings=32)
        tokenizer = tiny.tokenizer(tiny.TEMPLATE)
        path.parent.mkdir(parents=True, exist_ok=True)
        tico.convert_for_generation(module, tokenizer, 64).save(path)
        messages = [{"role": "user", "content": "Hello"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = {"prompt": "Hello", "prompt_tokens": prompt, "tokens": tiny.greedy(module, prompt, 20)}
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
