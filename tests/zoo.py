"""The eleven pretrained models that we hold ourselves to, each also small and with random weights."""

from dataclasses import dataclass

import torch

from tico.loading.hub import example_inputs, for_export

TEXT = (
    "A lighthouse keeper writes down the weather every morning, and after forty years the notebooks show how "
    "slowly the winters have changed. Nobody asked for the record, but the harbour now plans its repairs by it. "
) * 2
_BERT = dict(vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=96)
_GPT = dict(vocab_size=99, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
_VIT = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=56, patch_size=14)
_WHISPER = dict(
    vocab_size=99, d_model=64, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2,
    encoder_ffn_dim=96, decoder_ffn_dim=96, max_source_positions=40, num_mel_bins=16, pad_token_id=0, bos_token_id=0,
    eos_token_id=0, decoder_start_token_id=0, begin_suppress_tokens=None,
)  # fmt: skip


@dataclass
class ZooModel:
    repository: str
    architecture: str
    small: dict

    def real(self):
        """(module, args, kwargs) with the real weights in float32, batch 1, and 128 tokens or the native image."""
        import transformers

        model = for_export(
            getattr(transformers, self.architecture).from_pretrained(self.repository, dtype=torch.float32)
        )
        kwargs = example_inputs(model)
        if "input_ids" in kwargs:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.repository, padding_side="right")
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            encoded = tokenizer(TEXT, padding="max_length", truncation=True, max_length=128, return_tensors="pt")
            kwargs.update(input_ids=encoded.input_ids, attention_mask=encoded.attention_mask)
            if "decoder_input_ids" in kwargs:
                kwargs["decoder_input_ids"] = encoded.input_ids.clone()
        return model, (), kwargs

    def tiny(self):
        """The same architecture, small, with random weights. Downloads nothing."""
        import transformers

        torch.manual_seed(0)
        kind = getattr(transformers, self.architecture)
        model = for_export(kind(kind.config_class(**self.small)))
        with torch.no_grad():  # fresh norms and biases are all ones and zeros, which would hide a fault
            for name, vector in model.state_dict().items():
                if vector.ndim == 1 and vector.is_floating_point():
                    vector.add_(torch.rand_like(vector) * 0.2 - 0.1 * ("var" not in name))
        return model, (), example_inputs(model)


ZOO = {
    "minilm": ZooModel("sentence-transformers/all-MiniLM-L6-v2", "BertModel", _BERT),
    "bert": ZooModel("google-bert/bert-base-uncased", "BertModel", _BERT | {"hidden_size": 128}),
    "distilgpt2": ZooModel("distilbert/distilgpt2", "GPT2LMHeadModel", _GPT | {"n_layer": 1}),
    "gpt2": ZooModel("openai-community/gpt2", "GPT2LMHeadModel", _GPT),
    "t5": ZooModel(
        "google-t5/t5-small",
        "T5ForConditionalGeneration",
        dict(vocab_size=99, d_model=64, d_kv=32, d_ff=96, num_layers=1, num_heads=2),
    ),
    "smollm2": ZooModel(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        _BERT | dict(hidden_size=192, num_attention_heads=3, num_key_value_heads=1, tie_word_embeddings=True),
    ),
    "resnet50": ZooModel(
        "microsoft/resnet-50",
        "ResNetForImageClassification",
        dict(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 1], num_labels=10, image_size=64),
    ),
    "vit": ZooModel(
        "google/vit-base-patch16-224", "ViTForImageClassification", _VIT | dict(intermediate_size=96, num_labels=10)
    ),
    "dinov2": ZooModel("facebook/dinov2-small", "Dinov2Model", _VIT),
    "whisper": ZooModel("openai/whisper-tiny", "WhisperForConditionalGeneration", _WHISPER),
    "wav2vec2": ZooModel(
        "facebook/wav2vec2-base-960h",
        "Wav2Vec2ForCTC",
        _BERT | dict(conv_dim=[16] * 7, num_conv_pos_embeddings=16, num_conv_pos_embedding_groups=2),
    ),
}
