"""The base class of GPU engines: buffers at fixed addresses, as CUDA graphs require."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Graph, Tensor
from maskrt.kernels.device import Array

HEAD_ROWS = 16  # boxes per image in one run of a mask head

GetBuffer = Callable[[str, tuple[int, ...], Any], Array]  # by name, shape and dtype


def resolve_shape(tensor: Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """The tensor's shape with its dynamic dimensions, `batch` and `kept`, set from `sizes`."""
    for size in tensor.shape:
        if isinstance(size, str) and size not in sizes:
            raise MaskrtError(
                f"{tensor.name} has the dynamic dimension {size}; a GPU requires a static size"
            )
    return tuple(sizes[size] if isinstance(size, str) else size for size in tensor.shape)


class FixedEngine:
    """Always runs a full batch, on the stream and the thread that created it.

    `get_buffer` returns one array per tensor name, so one engine's outputs are the next one's
    inputs, with no copy.
    """

    def __init__(self, graph: Graph, sizes: Mapping[str, int], get_buffer: GetBuffer) -> None:
        def get_buffers(tensors: Sequence[Tensor]) -> dict[str, Array]:
            return {
                tensor.name: get_buffer(tensor.name, resolve_shape(tensor, sizes), tensor.dtype)
                for tensor in tensors
            }

        self.inputs = get_buffers(graph.inputs)
        self.outputs = get_buffers(graph.outputs)

    def __call__(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        for name, buffer in self.inputs.items():
            if arrays[name] is not buffer:  # a bundle may declare another dtype for it
                buffer[...] = arrays[name]
        self.enqueue()
        return dict(self.outputs)

    def enqueue(self) -> None:
        """Enqueue the graph, from `inputs` to `outputs`. The stream may be capturing."""
        raise NotImplementedError
