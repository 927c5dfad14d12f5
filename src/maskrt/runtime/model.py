"""A loaded model: images of any kind in, `Instances` out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np

from maskrt.core.call_options import CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.core.labels import ClassSelection
from maskrt.core.manifest import Preprocessing
from maskrt.core.nv12 import Nv12Frame
from maskrt.core.threads import get_cpu_count
from maskrt.core.tracing import use_wall_clock
from maskrt.instances import Instances
from maskrt.kernels.device import CPU, Array, Device, get_cuda_device
from maskrt.media.images import ImageLike, check_size, read_image, read_reduced_image
from maskrt.runtime.backends.selection import open_backend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.pipelines import make_pipeline
from maskrt.runtime.settings import DEFAULT_SETTINGS, Settings
from maskrt.runtime.static_shapes import fix_input_size

ModelInput = ImageLike | Nv12Frame
InputT = TypeVar("InputT", bound=ModelInput)


class Model:
    """Call it on an image or a list of images, from any number of threads."""

    def __init__(
        self, bundle: Bundle, device: str = "auto", settings: Settings = DEFAULT_SETTINGS
    ) -> None:
        self.manifest = bundle.manifest
        self.settings = settings.resolve(self.manifest)
        self.options = self.settings.to_call_options()
        self.backend = open_backend(device, self.settings)
        if self.backend.device is not CPU:
            bundle = fix_input_size(bundle)
        self.pipeline = make_pipeline(bundle, self.backend, self.settings)
        # On the CPU, ONNX Runtime holds on to the graphs' bytes anyway.
        self._bundle = bundle if self.backend.device is CPU else None
        self._copies: dict[int, Model] = {}

    def with_threads(self, threads: int) -> "Model":
        """The same model on that many cores; ONNX Runtime fixes them when it loads a graph."""
        if self._bundle is None or threads == (self.settings.threads or get_cpu_count()):
            return self
        if threads not in self._copies:
            self._copies[threads] = Model(
                self._bundle, "cpu", replace(self.settings, threads=threads)
            )
        return self._copies[threads]

    @property
    def device(self) -> str:
        return self.backend.device.name

    @property
    def engine(self) -> str:
        """What runs the graphs, and on what."""
        return f"{self.backend.engine_name} on {self.backend.device_name}"

    @property
    def labels(self) -> tuple[str, ...]:
        return self.manifest.labels

    @property
    def gives_masks(self) -> bool:
        return self.pipeline.gives_masks

    @overload
    def __call__(
        self,
        images: ModelInput,
        *,
        conf: float | None = None,
        iou: float | None = None,
        classes: ClassSelection | None = None,
        max_instances: int | None = None,
    ) -> Instances: ...
    @overload
    def __call__(
        self,
        images: list[InputT] | tuple[InputT, ...],
        *,
        conf: float | None = None,
        iou: float | None = None,
        classes: ClassSelection | None = None,
        max_instances: int | None = None,
    ) -> list[Instances]: ...

    def __call__(
        self,
        images: ModelInput | Sequence[ModelInput],
        *,
        conf: float | None = None,
        iou: float | None = None,
        classes: ClassSelection | None = None,
        max_instances: int | None = None,
    ) -> Instances | list[Instances]:
        """An option that is not None replaces the loaded setting, for this call only."""
        options = self.make_options(conf, iou, classes, max_instances)
        if isinstance(images, list | tuple):
            return self.predict_batch(images, [options] * len(images))
        return self.predict_batch([images], [options])[0]  # type: ignore[list-item]

    def make_options(
        self,
        conf: float | None = None,
        iou: float | None = None,
        classes: ClassSelection | None = None,
        max_instances: int | None = None,
    ) -> CallOptions:
        """Validate one image's options for `predict_batch`. None means the loaded setting."""
        values = {"conf": conf, "iou": iou, "classes": classes, "max_instances": max_instances}
        changes: dict[str, Any] = {
            name: value for name, value in values.items() if value is not None
        }
        if not changes:
            return self.options
        return replace(self.settings, **changes).resolve(self.manifest).to_call_options()

    def predict_batch(
        self, images: Sequence[ModelInput], options: Sequence[CallOptions]
    ) -> list[Instances]:
        """Each image has its own `options`, and they still share runs of the network."""
        if len(options) != len(images):
            raise MaskrtError(f"expected options for {len(images)} images, got {len(options)}")
        for item in options:
            if item is not self.options:
                item.require_bounds(len(self.labels))
        device, spec = self.backend.device, self.manifest.preprocessing
        step = self.settings.batch_size
        results = []
        with use_wall_clock():
            for start in range(0, len(images), step):
                batch = [
                    _convert_image(image, device, spec) for image in images[start : start + step]
                ]
                results += self.pipeline(batch, options[start : start + step])
        return results


def _convert_image(image: ModelInput, device: Device, preprocessing: Preprocessing) -> Array:
    """For a GPU model, RGB on the GPU stays there, uncopied. The rest is read on the host."""
    if isinstance(image, Nv12Frame):
        assert device is not CPU, "only a GPU model's video is decoded to NV12"
        return image
    if device is not CPU and isinstance(image, device.xp.ndarray):
        array = image
    elif not hasattr(image, "__cuda_array_interface__"):
        return read_reduced_image(image, preprocessing)
    elif hasattr(image, "__dlpack__"):
        # Unlike the array interface, DLPack makes CuPy's current stream wait for the producer's.
        array = get_cuda_device().xp.from_dlpack(image)
    else:
        array = get_cuda_device().xp.asarray(image)
    if device is CPU or array.dtype != np.uint8 or array.shape[2:] != (3,):
        return read_image(get_cuda_device().download(array))
    check_size(*array.shape[:2])
    return array
