"""One encoder layer as in BERT, with random weights. It is small enough to try traces and meshes on the simulator.

tt-export samples/transformer_layer.py -o layer.circle
"""

import torch
import torch.nn.functional as F
from torch import nn


class TransformerLayer(nn.Module):
    def __init__(self, width=128, heads=4):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        for matrix in (parameter for parameter in self.parameters() if parameter.ndim > 1):
            nn.init.kaiming_normal_(matrix, nonlinearity="linear")  # or the skip connections would hide the rest

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = self.first_norm(x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


torch.manual_seed(0)
model, example_inputs = TransformerLayer(), (torch.randn(2, 64, 128),)
