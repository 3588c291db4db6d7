"""A model with two operators of its own: one is exported through a decomposition, the other through a converter.

tt-export samples/custom_operator.py -o custom.circle
"""

import torch
from torch import nn

from tico.extend import Builder, Value, converts, decomposes, ops, require


@torch.library.custom_op("samples::snake", mutates_args=())
def snake(x: torch.Tensor, frequency: float) -> torch.Tensor:
    return x + torch.sin(frequency * x) ** 2 / frequency


@torch.library.custom_op("samples::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    return limit * torch.tanh(x / limit)


snake.register_fake(lambda x, frequency: torch.empty_like(x))
soft_cap.register_fake(lambda x, limit: torch.empty_like(x))


@decomposes(torch.ops.samples.snake.default)
def snake_in_torch(x, frequency):
    """The simpler way: say it in other torch operators."""
    return x + (1 - torch.cos(2 * frequency * x)) / (2 * frequency)


@converts(torch.ops.samples.soft_cap.default)
def soft_cap_in_circle(g: Builder, x: Value, limit: float) -> Value:
    """The other way: choose Circle's operators yourself."""
    require(limit != 0, "the limit is 0")
    return g.mul(g.op(ops.TANH, g.div(x, limit)), limit)


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)

    def forward(self, x):
        return soft_cap(snake(self.linear(x), 1.5), 2.0)

    def get_example_inputs(self):
        return (torch.randn(3, 8),)
