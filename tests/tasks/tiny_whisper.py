"""A Whisper with random weights and a window of two seconds, and sounds for it."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RATE = 16_000
_SPECIAL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
CASES = {
    "short": (1.3, {}),
    "english": (1.3, {"language": "English"}),
    "translated": (0.7, {"translate": True}),
    "timed": (1.9, {"timestamps": True}),
    "long": (5.5, {}),
}
"""The seconds of sound, and the pipeline's options."""


def sound(seconds, rate=RATE):
    """Gliding tones below 4 kHz, so that every sampling rate holds them."""
    t = np.arange(round(seconds * rate)) / rate
    tones = (np.sin(2 * np.pi * pitch * t + 90 * np.sin(pitch / 200 * t)) for pitch in (300, 1100, 2500))
    return (sum(tones) / 4 * np.sin(np.pi * t / seconds)).astype(np.float32)


def save(folder):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<|{word}|>" for word in _SPECIAL)]
    core = Tokenizer(models.BPE({symbol: place for place, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(symbols[256:])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    tokens = dict(bos_token_id=256, eos_token_id=256, pad_token_id=256, decoder_start_token_id=257)
    sizes = dict(
        d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32, num_mel_bins=16
    )
    sizes |= dict(encoder_attention_heads=1, decoder_attention_heads=1, max_source_positions=100, vocab_size=364)
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**tokens, **sizes, max_target_positions=24, init_std=0.5)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=24,
        suppress_tokens=[*range(94, 256), 257, 258, 259, 260, 261],
        begin_suppress_tokens=[256],
        forced_decoder_ids=[[1, None], [2, 261]],
        is_multilingual=True,
        lang_to_id={"<|en|>": 258, "<|de|>": 259},
        task_to_id={"translate": 260, "transcribe": 261},
        no_timestamps_token_id=262,
        max_initial_timestamp_index=10,
        return_timestamps=False,
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=2)
    for part in (model, tokenizer, extractor):
        part.save_pretrained(folder)
    return model, tokenizer, extractor


def heard(model, tokenizer, extractor, samples, language=None, translate=False, timestamps=False):
    """The text and the segments' starts, by transformers."""
    whole = dict(truncation=False, padding="longest") if len(samples) > extractor.n_samples else {}
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    options = dict(language=language, task="translate" if translate else None)
    made = model.generate(features, return_timestamps=timestamps or bool(whole), return_segments=True, **options)

    def text(tokens):
        words = [token for token in tokens.tolist() if token < model.generation_config.eos_token_id]
        return tokenizer.decode(words).strip()

    starts = [float(one["start"]) for one in made["segments"][0] if text(one["tokens"])]
    return {"text": text(made["sequences"][0]), "starts": np.clip(starts, 0, len(samples) / RATE).tolist()}
