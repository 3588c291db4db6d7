"""Next-token scores from DistilGPT-2, for a whole prompt at once. Needs the extra [hf], and downloads 350 MB.

tt-export samples/distilgpt2.py -o distilgpt2.circle
"""

from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


class DistilGpt2(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, input_ids):
        return self.network(input_ids, use_cache=False).logits

    def get_example_inputs(self):
        text = (
            "The ferry leaves at dawn, unless the wind turns. On such days the passengers wait in the old customs house"
        )
        return (AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids,)
