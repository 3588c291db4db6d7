"""Real inputs for the zoo, in the shapes that it is exported with: texts, and the user's photographs and speech."""

import wave

import torch
import torch.nn.functional as F
import transformers

from benchmarks.precision import UNSEEN
from tests.zoo import TEXT, ZOO

_RATE = 16_000


def _texts(repository, module, example, files):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for text in (TEXT, *UNSEEN[:3:2]):
        tokens = tokenizer(text, padding="max_length", truncation=True, max_length=128, return_tensors="pt")
        yield {name: tokens[name.removeprefix("decoder_")].clone() for name in example}


def _photographs(repository, module, example, files):
    if not files.images:
        return
    from PIL import Image

    processor = transformers.AutoImageProcessor.from_pretrained(repository)
    for path in files.images:
        yield dict(processor(Image.open(path).convert("RGB"), return_tensors="pt"))


def _samples(path):
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, _RATE):
            raise SystemExit(f"{path} should have one channel of 16 bits at {_RATE} Hz.")
        return torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16) / 2**15


def _waveforms(repository, module, example, files):
    extractor, length = transformers.AutoFeatureExtractor.from_pretrained(repository), example["input_values"].shape[1]
    for samples in map(_samples, files.sounds):
        start = max(len(samples) - length, 0) // 2
        middle = F.pad(samples[start:], (0, length))[:length]
        yield {"input_values": extractor(middle.numpy(), sampling_rate=_RATE, return_tensors="pt").input_values}


def _spectrograms(repository, module, example, files):
    """The decoder reads the model's own transcript."""
    extractor, ids = transformers.AutoFeatureExtractor.from_pretrained(repository), example["decoder_input_ids"]
    for samples in map(_samples, files.sounds):
        features = extractor(samples.numpy(), sampling_rate=_RATE, return_tensors="pt").input_features
        said = module.generate(features, language="en", use_cache=True, return_dict_in_generate=True)["sequences"]
        said = F.pad(said, (0, ids.shape[1]), value=module.config.eos_token_id)[:, : ids.shape[1]]
        yield {"input_features": features, "decoder_input_ids": said.contiguous()}


_BY_INPUT = {
    "input_ids": _texts,
    "pixel_values": _photographs,
    "input_values": _waveforms,
    "input_features": _spectrograms,
}


def real_inputs(name, module, example, files):
    """Keyword arguments like `example`. `files` has the paths of `images` and `sounds`."""
    return list(_BY_INPUT[module.main_input_name](ZOO[name].repository, module, example, files))
