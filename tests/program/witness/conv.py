from functools import partial

import torch.nn.functional as F

from tests.program.witness.rows import T, row
from tico.program.specs import DEVICE, ROW_MAJOR, TILE, Memory, TtnnObject, compute_config, unary


def on_host(*shape):
    return T(shape, layout=ROW_MAJOR, memory=Memory.HOST)


def convolution(layout, channels, groups=1, **options):
    return row(
        "conv2d",
        input_tensor=T((1, 1, 2 * 8 * 6, channels), layout=layout),
        weight_tensor=on_host(6, channels // groups, 3, 3),
        bias_tensor=on_host(1, 1, 1, 6),
        device=DEVICE,
        in_channels=channels,
        out_channels=6,
        batch_size=2,
        input_height=8,
        input_width=6,
        kernel_size=(3, 3),
        groups=groups,
        compute_config=compute_config("HiFi3"),
        **options,
    )


def upsampled(x, scales):
    return F.interpolate(x.permute(0, 3, 1, 2), scale_factor=list(map(float, scales))).permute(0, 2, 3, 1)


def pooled(pool, x, batch, height, width, channels, *window, **_):
    image = x.reshape(batch, height, width, channels).permute(0, 3, 1, 2)
    return pool(image, *window).permute(0, 2, 3, 1).reshape(1, 1, -1, channels)


# ttnn's golden pools import its own test suite, which the wheel lacks.
MAX, AVERAGE = partial(pooled, F.max_pool2d), partial(pooled, F.avg_pool2d)
IMAGE = (T((1, 1, 2 * 9 * 8, 16), layout=ROW_MAJOR), 2, 9, 8, 16)

ROWS = [
    convolution(ROW_MAJOR, 3, stride=(2, 1), padding=(1, 1)),
    convolution(TILE, 4, groups=2, dilation=(2, 1), padding=(0, 1, 2, 0)),
    convolution(TILE, 3, conv_config=TtnnObject("ttnn.Conv2dConfig")(activation=unary("RELU"))),
    convolution(TILE, 3, conv_config=TtnnObject("ttnn.Conv2dConfig")(activation=unary("GELU", 0.0))),
    row("max_pool2d", *IMAGE, [3, 3], [2, 2], [1, 1], [1, 1], reference=MAX),
    row("max_pool2d", *IMAGE, [2, 2], [2, 2], [0, 0], [1, 1], True, output_layout=TILE, reference=MAX),
    row("avg_pool2d", *IMAGE, [3, 3], [2, 2], [1, 1], False, False, reference=AVERAGE),
    row("avg_pool2d", *IMAGE, [3, 3], [2, 2], [1, 1], True, True, reference=AVERAGE),
    row("upsample", T((2, 4, 5, 3), layout=ROW_MAJOR), [2, 3], reference=upsampled),
]
