"""Sentence embeddings from all-MiniLM-L6-v2. Needs the extra [hf], and downloads 90 MB.

tt-export samples/minilm.py -o minilm.circle
"""

from torch import nn
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class MiniLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        """The vector of each token, and their mean over the tokens that are not padding."""
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).to(tokens.dtype)
        return {"tokens": tokens, "sentence": (tokens * weights).sum(1) / weights.sum(1)}

    def get_example_inputs(self):
        text = "The ferry leaves at dawn, unless the wind turns."
        encoded = AutoTokenizer.from_pretrained(NAME)(text, padding="max_length", max_length=128, return_tensors="pt")
        return encoded.input_ids, encoded.attention_mask
