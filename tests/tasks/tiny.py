"""Folders with small random models, as save_pretrained() and sentence-transformers write them."""

import json
import string

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

MAX_TOKENS = 40
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"query": "ask: ", "document": "doc "}
LABELS = ["ebb", "flood", "slack"]
TEXTS = ["a", "The tide turns", "Gulls sit on the old pier", "rain " * 30]
"""A letter is a token, so the last is too long."""
_TEXT = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32, initializer_range=0.2)


def tokenizer(**options):
    symbols = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_lowercase]
    symbols += [f"##{letter}" for letter in string.ascii_lowercase]
    core = Tokenizer(models.WordPiece({symbol: place for place, symbol in enumerate(symbols)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer(lowercase=options.pop("lowercase", True))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = dict(pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]")
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **special | options)


def text_model(folder, auto="AutoModel", kind="bert", tokens=None, **changes):
    torch.manual_seed(0)
    settings = _TEXT | dict(vocab_size=56, max_position_embeddings=MAX_TOKENS) | changes
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    model.save_pretrained(folder)
    (tokens or tokenizer()).save_pretrained(folder)
    return model


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def add_modules(folder, *modules):
    """Each is a kind, its configuration, and its weights if it has any."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for place, (kind, config, *weights) in enumerate(modules, 1):
        path = f"{place}_{kind}"
        listed.append({"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            write_json(folder / path / "config.json", config)
        for tensors in weights:
            save_file(tensors, folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)


def embedder(folder):
    """It has every pooling, a Dense, a LayerNorm, a Normalize, prompts that are not pooled, and a lower limit."""
    text_model(folder, tokens=tokenizer(lowercase=False), max_position_embeddings=64)
    dense = dict(in_features=192, out_features=16, bias=True, activation_function="torch.nn.modules.activation.Tanh")
    add_modules(
        folder,
        ("Pooling", dict(embedding_dimension=32, pooling_mode=MODES, include_prompt=False)),
        ("Dense", dense, {"linear.weight": torch.randn(16, 192) / 30, "linear.bias": torch.randn(16) / 9}),
        ("LayerNorm", dict(dimension=16), {"norm.weight": torch.rand(16) + 0.5, "norm.bias": torch.randn(16) / 9}),
        ("Normalize", None),
    )
    write_json(folder / "sentence_bert_config.json", dict(max_seq_length=MAX_TOKENS, do_lower_case=True))
    write_json(folder / "config_sentence_transformers.json", dict(prompts=PROMPTS, default_prompt_name="document"))


def reranker(folder, **changes):
    return text_model(folder, "AutoModelForSequenceClassification", num_labels=1, **changes)


def text_classifier(folder, **changes):
    return text_model(folder, "AutoModelForSequenceClassification", id2label=dict(enumerate(LABELS)), **changes)


def image_classifier(folder, channels=3):
    torch.manual_seed(0)
    sizes = dict(image_size=16, patch_size=8, num_channels=channels, id2label=dict(enumerate(LABELS)))
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**_TEXT | sizes)).eval()
    model.save_pretrained(folder)
    colours = dict(image_mean=[0.4, 0.5, 0.6][:channels], image_std=[0.3, 0.2, 0.25][:channels])
    processor = dict(image_processor_type="ConvNextImageProcessor", size={"shortest_edge": 16}, crop_pct=0.8)
    write_json(folder / "preprocessor_config.json", processor | colours)
    return model


def picture():
    """No turn or mirror image of it is like it."""
    y, x = np.mgrid[:30, :44]
    return Image.fromarray(np.stack([x * 5, y * 8, (x * y) // 6], -1).astype(np.uint8))
