"""Batch normalisation (Ioffe and Szegedy, 2015), whose running statistics count as weights."""

from rollyard.agents.nn.layers import Layers, Tensor, Tensors

_EPSILON = 1e-3


def batch_norm(layers: Layers, name: str, x: Tensor, statistics: Tensors | None = None) -> Tensor:
    """Normalise `[..., row, feature]` by the running statistics, `NAME.mean` and `NAME.variance`.

    Given `statistics`, it uses those of the rows instead, and enters them there under these names.
    """
    ops, shape = layers.ops, (x.shape[-1],)
    scale = layers.weight(f"{name}.scale", shape, "ones")
    shift = layers.weight(f"{name}.shift", shape, "zeros")
    if statistics is None:
        centred = x - layers.weight(f"{name}.mean", shape, "zeros")
        variance = layers.weight(f"{name}.variance", shape, "ones")
    else:
        mean = ops.mean(x, axis=-2, keepdims=True)
        centred = x - mean
        variance = ops.mean(ops.square(centred), axis=-2, keepdims=True)
        statistics |= {f"{name}.mean": mean, f"{name}.variance": variance}
    return centred * (scale * ops.rsqrt(variance + _EPSILON)) + shift
