"""What the recurrent mixers share: a causal convolution, and the rate at which each head forgets."""

from shardline.backends.interface import ConvSettings, Decay, Weight
from shardline.layers.parameters import ModuleSpec, Parameters


def conv_module(channels: int, taps: int, bias: bool) -> ModuleSpec:
    """As torch stores a depthwise convolution."""
    return ModuleSpec((channels, 1, taps), bias, adaptable=False)


def head_module(heads: int) -> ModuleSpec:
    """One number for each head."""
    return ModuleSpec((heads,), adaptable=False)


def load_conv(parameters: Parameters[Weight], layer: int, column: int = 0, silu: bool = True) -> ConvSettings:
    """Of the module `conv`."""
    weight = parameters.constant("conv")[:, 0].T.contiguous()
    return ConvSettings(weight, parameters.constant_bias("conv"), silu, column, layer)


def load_decay(parameters: Parameters[Weight], column: int) -> Decay:
    """Of the modules `dt_bias` and `a_log`."""
    return Decay(column, parameters.constant("dt_bias"), -parameters.constant("a_log").exp())
