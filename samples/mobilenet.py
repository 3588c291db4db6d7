"""A MobileNet-style classifier with random weights: depthwise convolutions, squeeze-and-excite, hard swish.

tt-export samples/mobilenet.py -o mobilenet.circle
"""

import torch
from torch import nn


def conv(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.Identity):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        activation(),
    )


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride, activation):
        super().__init__()
        wide = 4 * inputs
        self.expand = nn.Sequential(
            conv(inputs, wide, activation=activation), conv(wide, wide, kernel, stride, wide, activation)
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, inputs, 1), nn.ReLU(), nn.Conv2d(inputs, wide, 1), nn.Hardsigmoid()
        )
        self.project = conv(wide, outputs)

    def forward(self, x):
        y = self.expand(x)
        y = self.project(y * self.excite(y))
        return x + y if x.shape == y.shape else y


class MobileNet(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.features = nn.Sequential(
            conv(3, 16, 3, 2, activation=nn.Hardswish),
            InvertedResidual(16, 24, 3, 2, nn.ReLU6),
            InvertedResidual(24, 24, 3, 1, nn.ReLU6),
            InvertedResidual(24, 40, 5, 2, nn.Hardswish),
            InvertedResidual(40, 40, 5, 1, nn.Hardswish),
        )
        self.classifier = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(40, classes))

    def forward(self, image):
        return self.classifier(self.features(image))

    def get_example_inputs(self):
        return (torch.randn(1, 3, 96, 96),)
