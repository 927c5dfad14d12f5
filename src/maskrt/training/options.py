"""Training options. Does not import PyTorch, so that the command line's help loads quickly."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.export.presets.head_paths import PORTABLE_HEAD

SAM = "facebook/sam-vit-base"
FEATURE_HEADS = ("box", "cell")  # these read the detector's feature maps
HEAD_KINDS = (*FEATURE_HEADS, PORTABLE_HEAD)
DICTIONARY_METHODS = ("sparse", "svd", "dct")
_FEATURE_HEAD_OPTIONS = ("width", "dictionary", "atoms", "views", "cache_gb")


@dataclass(frozen=True)
class UsdOptions:
    head: str = "box"
    width: int = 32  # the head's channel count at its middle resolution
    dictionary: str = "dct"
    atoms: int | None = None
    views: int | None = None  # mean number of random crops per image
    epochs: int = 12
    cache_gb: float = 3.0
    time_limit: float | None = None  # seconds, for caching and training
    shards: Path | None = field(default=None, repr=False)  # additional model-labelled images
    seed: int = 0

    def __post_init__(self) -> None:
        if self.head not in HEAD_KINDS:
            raise MaskrtError(f"head must be one of {HEAD_KINDS}, got {self.head!r}")
        _validate_options(self)
        for name in () if self.head in FEATURE_HEADS else _FEATURE_HEAD_OPTIONS:
            if getattr(self, name) != getattr(UsdOptions, name):
                raise MaskrtError(f"{name} applies only to the box and cell heads, not {self.head}")

    @property
    def atom_count(self) -> int:
        """Learned atoms are more efficient than the DCT's, and each needs a training mask."""
        return self.atoms or (256 if self.dictionary == "dct" else 32)


@dataclass(frozen=True)
class SalientOptions:
    """Options for training the `mdnn` preset's heads."""

    # Random crops per image; the default gives about 2,000 in total.
    views: int | None = None
    epochs: int = 12
    cache_gb: float = 8.0
    seed: int = 0

    def __post_init__(self) -> None:
        _validate_options(self)


@dataclass(frozen=True)
class PaperOptions:
    """Options for training DSN and DFCN."""

    epochs: int = 100
    size: tuple[int, int] | None = None
    dsn: Path | None = None  # initial weights
    dfcn: Path | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _validate_options(self)


def _validate_options(options: object) -> None:
    for name, value in vars(options).items():
        requirement = "non-negative" if name == "seed" else "positive"
        if isinstance(value, int | float) and not (
            0 < value < math.inf or (name, value) == ("seed", 0)
        ):
            raise MaskrtError(f"{name} must be {requirement}, got {value}")
