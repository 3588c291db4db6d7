"""A two-layer bidirectional LSTM tagger with random weights. The file holds it unrolled, for 12 tokens.

tt-export samples/lstm.py -o lstm.circle
"""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, words=500, width=32, tags=9):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def forward(self, tokens):
        states, _ = self.lstm(self.embedding(tokens))
        return self.head(states)

    def get_example_inputs(self):
        return (torch.randint(500, (2, 12)),)
