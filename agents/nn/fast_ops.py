"""`FAST_OPS`: `keras.ops` for `Layers`, with some sums rearranged so that a CPU learns faster.

Only the rounding differs. A CPU's convolutions fill their vector registers with channels, so where
an image has few, neighbouring pixels become channels too.

Images are `[row, height, width, channel]`, and kernels are square.
"""

from collections.abc import Callable
from types import SimpleNamespace

from keras import ops

from rollyard.agents.nn import backend
from rollyard.agents.nn.layers import Tensor

_ENOUGH_CHANNELS = 32
_LAYOUT = "channels_last"


@backend.custom_gradient
def sum_of_squares(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Its gradient takes one pass over `x`, and not three."""
    return ops.sum(ops.square(x)), lambda upstream: 2 * upstream * x


def _conv(x: Tensor, kernel: Tensor, stride: int, padding: str, layout: str = _LAYOUT) -> Tensor:
    """Do `keras.ops.conv`. Where a stride of two allows it, a pair of columns is one column."""
    (rows, height, width, channels), size = x.shape, kernel.shape[0]
    if (stride, padding) != (2, "valid") or width % 2 or size % 2:
        return ops.conv(x, kernel, stride, padding, layout)
    pairs = ops.reshape(x, (rows, height, width // 2, 2 * channels))
    kernel = ops.reshape(kernel, (size, size // 2, 2 * channels, -1))
    return ops.conv(pairs, kernel, (2, 1), padding, layout)


def _upsample(x: Tensor, kernel: Tensor, bias: Tensor, padding: str) -> Tensor:
    """Do `keras.ops.conv_transpose` with a stride of two, and add the bias."""
    size, _, channels, inputs = kernel.shape
    if (*x.shape[1:3], padding) == (1, 1, "valid"):  # from one pixel, it is a matrix product
        product = ops.reshape(x, (-1, inputs)) @ ops.transpose(ops.reshape(kernel, (-1, inputs)))
        return ops.reshape(product + ops.tile(bias, [size * size]), (-1, size, size, channels))
    if channels >= _ENOUGH_CHANNELS:
        return ops.conv_transpose(x, kernel, 2, padding, data_format=_LAYOUT) + bias

    @backend.custom_gradient
    def transposed(x: Tensor, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        def gradients(upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The way back is the convolution that this one transposes."""
            of_x, of_kernel = backend.vjp(lambda k: _conv(upstream, k, 2, padding), kernel, x)
            of_columns = ops.sum(ops.reshape(upstream, (-1, upstream.shape[2] * channels)), axis=0)
            return of_x, of_kernel, ops.sum(ops.reshape(of_columns, (-1, channels)), axis=0)

        return _subpixel_conv(x, kernel, bias, padding), gradients

    return transposed(x, kernel, bias)


def _subpixel_conv(x: Tensor, kernel: Tensor, bias: Tensor, padding: str) -> Tensor:
    """Compute a transposed convolution as a plain one with channels for each of 2 x 2 pixels."""
    size, _, channels, inputs = kernel.shape
    taps, is_odd = (size + 1) // 2, size % 2
    kernel = ops.pad(kernel, [(0, is_odd), (0, is_odd), (0, 0), (0, 0)])
    kernel = ops.flip(ops.reshape(kernel, (taps, 2, taps, 2, channels, inputs)), (0, 2))
    kernel = ops.reshape(ops.transpose(kernel, (0, 2, 5, 1, 3, 4)), (taps, taps, inputs, -1))
    x = ops.pad(x, [(0, 0), (taps - 1, taps - 1), (taps - 1, taps - 1), (0, 0)])
    blocks = ops.conv(x, kernel, 1, "valid", _LAYOUT) + ops.tile(bias, [4])
    _, height, width, _ = blocks.shape
    lines = ops.transpose(ops.reshape(blocks, (-1, width, 2, 2 * channels)), (0, 2, 1, 3))
    # It is cropped with a line's pixels in one axis, which is faster.
    grown = ops.reshape(lines, (-1, 2 * height, 2 * width * channels))
    edge, excess = (0, is_odd) if padding == "valid" else ((size - 2) // 2, 2 * (taps - 1))
    rows, height, width = x.shape[0], 2 * height - excess, 2 * width - excess
    if excess:
        grown = ops.slice(grown, (0, edge, edge * channels), (rows, height, width * channels))
    return ops.reshape(grown, (rows, height, width, channels))


FAST_OPS = SimpleNamespace(**vars(ops) | {"elu": backend.elu, "conv": _conv, "upsample": _upsample})
