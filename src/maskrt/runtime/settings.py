"""The user's options for loading a model."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import cast

from maskrt.core.call_options import MAX_INSTANCES, CallOptions
from maskrt.core.errors import MaskrtError
from maskrt.core.labels import ClassSelection, resolve_class_ids
from maskrt.core.manifest import Manifest

DEFAULT_MODEL = "mdnn"
ENGINES = ("tensorrt", "rtx", "onnxruntime")  # for a GPU, in order of preference
CLUSTERINGS = ("boxes", "spectral")


@dataclass(frozen=True)
class Settings:
    conf: float | None = None  # keep scores above this; None uses the bundle's default
    iou: float = (
        0.5  # NMS drops a box whose IoU with a higher-scoring one of its class exceeds this
    )
    max_instances: int = 100
    batch_size: int = 1  # images per network run
    threads: int | None = None  # for the networks on the CPU; None uses every core
    count: int | None = None  # MDNN: split the salient region into this many instances
    clustering: str | None = None  # MDNN: one of CLUSTERINGS; None uses the bundle's
    engine: str | None = None  # one of ENGINES; None uses the first that is installed
    classes: ClassSelection | None = None  # the names or IDs to keep; None keeps every class

    def __post_init__(self) -> None:
        for name, choices in (("clustering", CLUSTERINGS), ("engine", ENGINES)):
            if getattr(self, name) not in (None, *choices):
                raise MaskrtError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        for name, number_type, minimum, maximum in (
            ("conf", Real, 0, 1),
            ("iou", Real, 0, 1),
            ("max_instances", Integral, 1, MAX_INSTANCES),
            ("batch_size", Integral, 1, 1024),
            ("threads", Integral, 1, 1024),
            ("count", Integral, 1, 32),
        ):
            value = getattr(self, name)
            if value is None and name in ("conf", "threads", "count"):
                continue
            is_number = isinstance(value, number_type) and not isinstance(value, bool)
            if not (is_number and minimum <= value <= maximum):
                expected = "an integer" if number_type is Integral else "a number"
                raise MaskrtError(
                    f"{name} must be {expected} from {minimum} to {maximum}, got {value!r}"
                )

    def resolve(self, manifest: Manifest) -> "Settings":
        """These settings as they apply to a bundle: `conf` is a number, and `classes` are IDs."""
        return replace(
            self,
            conf=manifest.default_conf if self.conf is None else self.conf,
            batch_size=self.batch_size if manifest.supports_batches else 1,
            classes=None
            if self.classes is None
            else resolve_class_ids(self.classes, manifest.labels),
        )

    def to_call_options(self) -> CallOptions:
        """Call it on the result of `resolve`."""
        conf, class_ids = cast(float, self.conf), cast("tuple[int, ...] | None", self.classes)
        return CallOptions(float(conf), float(self.iou), int(self.max_instances), class_ids)


DEFAULT_SETTINGS = Settings()
