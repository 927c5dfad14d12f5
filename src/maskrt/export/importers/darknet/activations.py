"""Darknet's activations as ONNX nodes."""

from collections.abc import Callable

from maskrt.export.graph.builder import Builder


def _add_mish(op: Builder, x: str) -> str:
    """Add x·tanh(softplus x) using one sigmoid: ONNX Runtime's Softplus and Mish are far slower."""
    t = op("Sigmoid", op("Neg", x))
    return op("Mul", x, op("Sub", op("Div", 2.0, op("Add", op("Mul", t, t), 1.0)), 1.0))


ACTIVATIONS: dict[str, Callable[[Builder, str], str]] = {
    "linear": lambda op, x: x,
    "leaky": lambda op, x: op("LeakyRelu", x, alpha=0.1),
    "mish": _add_mish,
    "logistic": lambda op, x: op("Sigmoid", x),
    "swish": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "relu": lambda op, x: op("Relu", x),
    "relu6": lambda op, x: op("Clip", x, 0.0, 6.0),
    "tanh": lambda op, x: op("Tanh", x),
}
