"""The eleven pretrained models that lowering is measured on: batch 1, 128 tokens or the native input."""

import torch
import torch.nn.functional as F

SENTENCE = "The quick brown fox jumps over the lazy dog, while researchers measure how small rounding errors grow "
SENTENCE += "through deep networks. "


def text(repository):
    """Padded, so that the attention mask hides some keys."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(SENTENCE * 4, padding="max_length", truncation=True, max_length=128, return_tensors="pt")
    return {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}


def two_texts(repository):
    inputs = text(repository)
    return {**inputs, "decoder_input_ids": inputs["input_ids"].clone()}


def image(repository):
    return {"pixel_values": F.interpolate(torch.randn(1, 3, 14, 14), size=224, mode="bicubic")}


def spectrogram(repository):
    return {"input_features": torch.randn(1, 80, 3000) * 0.3, "decoder_input_ids": torch.randint(1000, (1, 128))}


def waveform(repository):
    return {"input_values": torch.randn(1, 16000)}


MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", text),
    "bert": ("google-bert/bert-base-uncased", "AutoModel", text),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", text),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM", text),
    "t5": ("google-t5/t5-small", "T5ForConditionalGeneration", two_texts),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", text),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", image),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", image),
    "dinov2": ("facebook/dinov2-small", "AutoModel", image),
    "whisper": ("openai/whisper-tiny", "WhisperForConditionalGeneration", spectrogram),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC", waveform),
}


def pretrained(name):
    """The module in float32 and without a cache, its arguments and its keyword arguments."""
    import transformers

    repository, loader, inputs = MODELS[name]
    torch.manual_seed(0)
    module = getattr(transformers, loader).from_pretrained(repository, dtype=torch.float32).eval()
    for part in module.modules():
        if hasattr(part, "config"):
            part.config.use_cache = False
    return module, (), inputs(repository)
