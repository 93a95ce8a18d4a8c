"""What the families share."""

from shardline.backends.interface import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


class NotNative(Exception):
    """The config asks for something that only transformers' own class has."""


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise NotNative(f"{name} activation")
    return _ACTIVATIONS[name]
