"""The names of the pretrained heads, and where they are stored. This does not import ONNX."""

from pathlib import Path

from maskrt.core.errors import MaskrtError

# It has one subdirectory for each pretrained head.
PRETRAINED_HEADS_DIRECTORY = Path(__file__).with_name("weights")
PORTABLE_HEAD = "portable"  # the default head of a detector
LARGE_PORTABLE_HEAD = "portable-large"
PORTABLE_HEADS = PORTABLE_HEAD, LARGE_PORTABLE_HEAD  # each is compatible with every detector


def require_portable_head(name: str) -> None:
    if name not in PORTABLE_HEADS:
        raise MaskrtError(f"head must be one of {', '.join(PORTABLE_HEADS)}, got {name!r}")
