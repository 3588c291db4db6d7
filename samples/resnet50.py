"""ImageNet scores from ResNet-50. Needs the extra [hf], and downloads 100 MB.

tt-export samples/resnet50.py -o resnet50.circle
"""

import torch
from torch import nn
from transformers import ResNetForImageClassification


class ResNet50(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, pixel_values):
        return self.network(pixel_values).logits

    def get_example_inputs(self):
        return (torch.randn(1, 3, 224, 224),)
