"""Runs a single graph with ONNX Runtime and OpenCV, without maskrt.

maskrt export usd-yolov4-tiny --single-graph -o model.onnx
python examples/single_graph/client.py model.onnx photo.jpg
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import onnxruntime


class Instance(NamedTuple):
    class_id: int
    score: float
    box: np.ndarray  # left, top, right, bottom, in source pixels
    corner: tuple[int, int]  # the source pixel (x, y) of mask[0, 0]
    mask: np.ndarray  # bool, over the box's pixels


class Client:
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self.session = session
        metadata = session.get_modelmeta().custom_metadata_map
        self.labels = json.loads(metadata["labels"])
        self.rule = json.loads(metadata["resize"])

    def segment(self, images: Sequence[np.ndarray]) -> list[list[Instance]]:
        """`images` are (H, W, 3) uint8 RGB arrays of any sizes."""
        names = [output.name for output in self.session.get_outputs()]
        arrays = self.session.run(names, {"image": np.stack([self.resize(x) for x in images])})
        return [
            list(self.decode(dict(zip(names, outputs, strict=True)), image.shape[:2]))
            for image, *outputs in zip(images, *arrays, strict=True)
        ]

    def compute_placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The left, top, width and height of the resized image in the graph's input."""
        input_width, input_height = self.rule["width"], self.rule["height"]
        if not self.rule["letterbox"]:
            return 0, 0, input_width, input_height
        scale = min(input_width / width, input_height / height)
        width, height = (
            max(round(side) if self.rule["rounding"] == "nearest" else int(side + 1e-9), 1)
            for side in (width * scale, height * scale)
        )
        if self.rule["anchor"] == "top_left":
            return 0, 0, width, height
        return (input_width - width) // 2, (input_height - height) // 2, width, height

    def resize(self, image: np.ndarray) -> np.ndarray:
        left, top, width, height = self.compute_placement(*image.shape[:2])
        resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
        if self.rule["colour"] == "luma":
            resized = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)[..., None]
        shape = resized.shape[2], self.rule["height"], self.rule["width"]
        planes = np.full(shape, self.rule.get("pad_value", 0), np.uint8)
        planes[:, top : top + height, left : left + width] = resized.transpose(2, 0, 1)
        return planes

    def decode(self, outputs: Mapping[str, np.ndarray], size: Sequence[int]) -> Iterator[Instance]:
        """Convert one image's outputs to the source image of `size`, (height, width)."""
        left, top, width, height = self.compute_placement(*size)
        limits = np.array([size[1], size[0]])
        for row in range(outputs["counts"]):
            # The mask spans this box, which is unclipped if the graph did not locate the padding.
            corners = (outputs["boxes"][row].reshape(2, 2) - (left, top)) * limits / (width, height)
            box = corners.clip(0, limits)
            if (box[1] <= box[0]).any():
                continue
            # Sample the probabilities at the centre of each pixel in the box.
            start = np.ceil(box[0] - 0.5).clip(0, limits - 1)
            stop = np.maximum(np.ceil(box[1] - 0.5), start + 1)
            probabilities = outputs["masks"][row]
            step = probabilities.shape[::-1] / (corners[1] - corners[0])
            offset = (start + 0.5 - corners[0]) * step - 0.5
            samples = cv2.warpAffine(
                probabilities,
                np.column_stack([np.diag(step), offset]),
                (stop - start).astype(int),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            class_id, score = int(outputs["class_ids"][row]), float(outputs["scores"][row])
            corner = int(start[0]), int(start[1])
            yield Instance(class_id, score, box.ravel(), corner, samples > 0.5)


def paste_mask(instance: Instance, size: Sequence[int]) -> np.ndarray:
    """The mask at the source image's `size`, (height, width)."""
    mask = np.zeros(size, bool)
    (left, top), (height, width) = instance.corner, instance.mask.shape
    mask[top : top + height, left : left + width] = instance.mask
    return mask


if __name__ == "__main__":
    client = Client(onnxruntime.InferenceSession(sys.argv[1]))
    photo = cv2.cvtColor(cv2.imread(sys.argv[2]), cv2.COLOR_BGR2RGB)
    for instance in client.segment([photo])[0]:
        label = client.labels[instance.class_id]
        print(f"{label}: score {instance.score:.2f}, {instance.mask.sum()} pixels")
