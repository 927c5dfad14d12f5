"""A trained network as a head graph: an image, boxes and classes in, DCT coefficients out."""

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from maskrt.export.networks.to_onnx import to_onnx
from maskrt.export.presets.dct import SHAPE_SIZE, compute_dct_basis
from maskrt.training.portable.network import CLASS_COUNT, CONTEXT, PortableNetwork
from maskrt.training.portable.sampling import compute_coordinates, sample_maps


class PortableHead(nn.Module):
    def __init__(self, network: PortableNetwork, frequency_count: int) -> None:
        super().__init__()
        self.network = network
        self.projection = nn.Buffer(compute_projection(network.crop_size // 2, frequency_count))
        # Each sampling point is linear in the box's corners, so one product computes them all.
        x, y = compute_coordinates(torch.eye(4), network.crop_size, CONTEXT)
        self.corner_weights = nn.Buffer(torch.stack(torch.broadcast_tensors(x, y), -1).flatten(1))

    def forward(self, image: Tensor, boxes: Tensor, class_indices: Tensor) -> Tensor:
        """(B, 3, H, W) uint8, (B, K, 4) boxes in 0..1 and (B, K) indices, to (B, K, atoms)."""
        crops = self._crop_boxes(image.float(), boxes)
        shapes = (self.network(crops, class_indices.flatten()) / 2).tanh()
        coefficients = self.projection @ shapes @ self.projection.T
        return coefficients.reshape(*boxes.shape[:2], len(self.projection) ** 2)

    def _crop_boxes(self, images: Tensor, boxes: Tensor) -> Tensor:
        """Each box with its margin, as (B·K, 3, S, S).

        Crops are black outside the image. If the edge repeated, an object that it cuts would extend
        through the margin, as the background does.
        """
        size = self.network.crop_size
        grid = ((boxes * 2 - 1) @ self.corner_weights).unflatten(2, (size * size, 2))
        crops = functional.grid_sample(images, grid, padding_mode="zeros", align_corners=False)
        return crops.transpose(1, 2).reshape(-1, 3, size, size)


def export_head(network: PortableNetwork, frequency_count: int) -> onnx.ModelProto:
    """The head for `compute_dct_dictionary(frequency_count)`."""
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "image": torch.randint(256, (2, 3, 50, 70), generator=generator, dtype=torch.uint8),
        "kept_boxes": torch.rand(2, 3, 2, 2, generator=generator).sort(dim=2).values.flatten(2),
        "kept_classes": torch.randint(CLASS_COUNT, (2, 3), generator=generator, dtype=torch.int32),
    }
    free_dimensions = {
        "image": {0: "batch", 2: "height", 3: "width"},
        "kept_boxes": {0: "batch", 1: "kept"},
        "kept_classes": {0: "batch", 1: "kept"},
    }
    head = PortableHead(network, frequency_count)
    return to_onnx(head, inputs, free_dimensions, ["kept_coefficients"])


def compute_projection(logit_size: int, frequency_count: int) -> Tensor:
    """Resamples one axis of the logits to the box's part of the crop, and applies the DCT."""
    x, _ = compute_coordinates(torch.tensor([[0.0, 0, 1, 1]]), SHAPE_SIZE, 1 / CONTEXT)
    impulses = torch.eye(logit_size)[None, :, None]
    resampling = sample_maps(impulses, x, torch.tensor(0.5), "border")[0, :, 0]
    return torch.from_numpy(compute_dct_basis(frequency_count)) @ resampling.T
