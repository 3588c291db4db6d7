"""`nn.TransformerEncoder` and `nn.TransformerDecoder`, which choose their path by the values in their masks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import transformer

_PLAIN_FORWARD = nn.TransformerEncoder.forward


def _is_said_to_be_causal(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """torch looks into the mask only to choose a faster kernel. Applying the mask gives the same result."""
    return is_causal is True


def _drops_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Whether PyTorch would pack this batch into a nested tensor, given a padding mask alone."""
    return (
        getattr(encoder, "use_nested_tensor", False)
        and not (encoder.layers[0].training or torch.is_grad_enabled() or torch.is_autocast_enabled())
        and src.dim() == 3
        and not src.is_nested
    )


def _encode(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Under `no_grad`, PyTorch gives zeros at padded places, provided that every row has its padding at the end."""
    if mask is not None or src_key_padding_mask is None or not _drops_padding(self, src):
        return _PLAIN_FORWARD(self, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask.bool()
    if getattr(self, "mask_check", True):
        dropped = padding & ~((padding.float().cumsum(1) > 0) & ~padding).any()
    else:  # it counts the tokens, and takes them to be at the start
        dropped = padding = torch.arange(src.shape[1]) >= (~padding).sum(1, keepdim=True)
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    src = src.masked_fill(dropped[..., None], 0)
    return src if self.norm is None else self.norm(src)


@contextmanager
def stock_transformers(strict: bool) -> Iterator[None]:
    with patch.object(transformer, "_detect_is_causal_mask", _is_said_to_be_causal), ExitStack() as patches:
        if torch.backends.mha.get_fastpath_enabled():
            patches.enter_context(patch.object(nn.TransformerEncoder, "forward", _encode))
            if strict:  # dynamo would record a whole layer as one operator
                torch.backends.mha.set_fastpath_enabled(False)
                patches.callback(torch.backends.mha.set_fastpath_enabled, True)
        yield
