"""torch's own transformers with masks, held to what they give under `no_grad`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import tico
from tests.support import Function

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")

PLACES = torch.arange(6)
PADDINGS = {
    "at the end": torch.tensor([[6], [3]]) <= PLACES,
    "in every row": torch.tensor([[4], [2]]) <= PLACES,
    "a whole row": torch.tensor([[4], [0]]) <= PLACES,
    "at the start": torch.tensor([[0], [2]]) > PLACES,
    "a gap": torch.tensor([[5], [2]]) == PLACES,
    "none": torch.zeros(2, 6, dtype=torch.bool),
}
CAUSAL = nn.Transformer.generate_square_subsequent_mask(6)


def encoder(norm_first=False, **options):
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True, norm_first=norm_first)
    return nn.TransformerEncoder(layer, 1, **options).eval()


def check(module, model, *args, device="cpu"):
    with torch.no_grad(), tico.load(model, device, fallback=False) as session:
        torch.testing.assert_close(session(*args), module(*args), atol=1e-5 if device == "cpu" else 0.1, rtol=0)


def padded(net, change=lambda padding: padding):
    return Function(lambda self, x, padding: self.net(x, src_key_padding_mask=change(padding)), net=net)


def test_an_encoder_gives_zeros_for_padding_where_pytorch_does():
    module, x = padded(encoder()), torch.randn(2, 6, 32)
    model = tico.convert(module, (x, PADDINGS["none"]))
    for padding in PADDINGS.values():
        check(module, model, x, padding)
    for name in ("at the end", "a gap"):
        check(module, model, x, PADDINGS[name], device="emulator")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: padded(encoder(norm=nn.Linear(32, 32))), {}),
        (lambda: padded(encoder(mask_check=False)), {}),
        (lambda: padded(encoder(enable_nested_tensor=False)), {}),
        (lambda: padded(encoder(norm_first=True)), {}),
        (lambda: padded(encoder(), lambda padding: padding * -1e9), {}),
        (lambda: padded(encoder()), {"strict": True}),
        (lambda: padded(encoder()), {"dynamic_shapes": (({0: Dim.AUTO, 1: Dim.AUTO},) * 2,)}),
    ],
)
def test_other_encoders(make, options):
    module, x = make(), torch.randn(2, 6, 32)
    model = tico.convert(module, (x, PADDINGS["at the end"]), **options)
    for name in PADDINGS.keys() - {"a whole row"}:
        check(module, model, x, PADDINGS[name])
    if "dynamic_shapes" in options:
        check(module, model, x[1:, :4], PADDINGS["at the end"][1:, :4])


def test_a_transformer_with_every_mask():
    def forward(self, source, target, padding, mask):
        paddings = {f"{name}_key_padding_mask": padding for name in ("src", "tgt", "memory")}
        return self.net(source, target, tgt_mask=mask, **paddings)

    module = Function(forward, net=nn.Transformer(32, 2, 1, 1, 32, batch_first=True))
    args = (*torch.randn(2, 2, 6, 32), PADDINGS["at the end"])
    model = tico.convert(module, (*args, CAUSAL.isinf()))
    check(module, model, *args, CAUSAL.isinf(), device="emulator")
    for mask in (CAUSAL.isinf(), CAUSAL.isinf().triu(2)):  # the example's being causal is not built in
        check(module, model, *args, mask)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"src_key_padding_mask": PADDINGS["at the end"] * -1e9}])
def test_an_encoder_with_a_causal_mask(options):
    module, x = encoder(), torch.randn(2, 6, 32)
    model = tico.convert(module, (x, CAUSAL), options)
    with torch.no_grad():
        torch.testing.assert_close(model(x, CAUSAL, **options), module(x, CAUSAL, **options))


@pytest.mark.slow
def test_a_decoder_that_makes_its_mask_for_any_length():
    def forward(self, x, memory):
        return self.net(x, memory, tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.shape[0]))

    module = Function(forward, net=nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 2, 32), 1))
    memory = torch.randn(4, 2, 32)
    model = tico.convert(module, (torch.randn(5, 2, 32), memory), dynamic_shapes=(({0: Dim.AUTO}, None),))
    for length in (1, 9):
        check(module, model, torch.randn(length, 2, 32), memory)


@pytest.mark.slow
def test_the_command_makes_a_padding_mask_that_hides_nothing(tt_export, tmp_path):
    source = "from torch import nn\nlayer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)\n"
    (tmp_path / "model.py").write_text(source + "model = nn.TransformerEncoder(layer, 1)")
    inputs = ("--input", "src=2x6x32", "--input", "src_key_padding_mask=2x6:bool")
    assert "Matches PyTorch" in tt_export("model.py", *inputs, "-o", "m.circle").stdout
