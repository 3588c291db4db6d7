"""A small image classifier with random weights.

tt-export samples/small_cnn.py -o small_cnn.circle
"""

import torch
from torch import nn


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(32, 10)

    def forward(self, image):
        return self.classifier(self.features(image).mean((2, 3)))

    def get_example_inputs(self):
        return (torch.randn(1, 3, 32, 32),)
