"""Identifies a model's output layout from its outputs for a sample image."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.export.importers.decoding_nodes import ModelOutput
from maskrt.export.importers.output_layouts import LAYOUTS, Layout, Network, is_in_unit_range

_NAME_HINTS = {
    "boxes": "box|reg|dets",
    "scores": "score|logit|cls|class|labels",
    "classes": "label|cls|class",
    "centreness": "ctr|cent",
}


@dataclass(frozen=True)
class LayoutMatch:
    """A layout, with the model outputs that are assigned to its roles."""

    name: str
    outputs: tuple[ModelOutput, ...]
    mask_name: str | None = None  # a segmenter's prototypes or mask logits
    mask_shape: tuple[int, ...] = ()  # without the batch axis

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.name]

    @property
    def tensor_names(self) -> list[str]:
        return [*(output.name for output in self.outputs), *filter(None, [self.mask_name])]

    def __str__(self) -> str:
        return " --tensor ".join([f"--layout {self.name}", *self.tensor_names])


def match_layout(
    results: Mapping[str, np.ndarray], network: Network, layout: str | None, ordered: bool
) -> LayoutMatch:
    """Return the unique layout that matches `results`, or raise MaskrtError.

    If `ordered`, `results` is in the order of the layout's `roles`, with any mask maps last.
    """
    matches = find_matches(results, network, layout, ordered)
    if len(matches) > 1:
        alternatives = "; or ".join(map(str, matches[:8]))
        raise MaskrtError(f"the network's outputs match several layouts; choose {alternatives}")
    if not matches:
        actual = ", ".join(f"{name} {np.shape(values)}" for name, values in results.items())
        problem = f"is not the {layout} layout" if layout else f"is none of {', '.join(LAYOUTS)}"
        is_undecoded = all(np.ndim(values) == 5 for values in results.values())
        advice = (
            "export it with its box decoding, which for YOLOv7 is --grid"
            if is_undecoded
            else "export a detector or an instance segmenter with its box decoding, "
            "or name the tensors to read with --tensor"
        )
        raise MaskrtError(
            f"the network outputs {actual}, which by shapes or values {problem}; {advice}"
        )
    return matches[0]


def find_matches(
    results: Mapping[str, np.ndarray], network: Network, layout: str | None, ordered: bool
) -> list[LayoutMatch]:
    """Return the layouts that match `results` best."""
    arrays = {
        name: values[0]
        for name, values in results.items()
        if np.ndim(values) in (2, 3, 4) and len(values) == 1 and values.size
    }
    matches = [
        match
        for name in LAYOUTS
        if name == layout or (layout is None and LAYOUTS[name].is_inferred)
        for match in _assign_roles(name, arrays)
        if (not ordered or match.tensor_names == list(results))
        and match.layout.fits(network, *match.outputs)
    ]
    tie_breakers: list[Callable[[LayoutMatch], bool]] = [
        lambda match: len(match.tensor_names) == len(arrays),
        lambda match: match.mask_name is not None,
        lambda match: match.layout.is_typical(network, *match.outputs),
        _names_match_roles,
    ]
    for predicate in tie_breakers:
        matches = list(filter(predicate, matches)) or matches
    return matches


def _assign_roles(name: str, arrays: Mapping[str, np.ndarray]) -> Iterator[LayoutMatch]:
    """Yield each assignment of `arrays` to the roles of the layout `name` that the shapes allow."""
    layout = LAYOUTS[name]
    tables = [
        ModelOutput(key, values.T, is_transposed=True)
        if layout.may_be_transposed and values.ndim == 2 and len(values) < values.shape[1]
        else ModelOutput(key, values.reshape(len(values), -1))
        for key, values in arrays.items()
        if (values.ndim == 2 and values.dtype == np.float32)
        or (values.ndim == 1 and "classes" in layout.roles)
    ]
    maps = {key: values.shape for key, values in arrays.items() if values.ndim == 3}
    for outputs in itertools.permutations(tables, len(layout.roles)):
        if len({len(output.values) for output in outputs}) > 1:
            continue
        yield LayoutMatch(name, outputs)
        rows = outputs[0].values
        for key, shape in maps.items():
            if layout.mask_output == "mask_logits" and shape[0] == len(rows):
                yield LayoutMatch(name, outputs, key, shape)
            elif (
                layout.mask_output == "prototypes"
                and rows.shape[1] > shape[0]
                and not is_in_unit_range(rows[:, -shape[0] :])  # they are not class scores
            ):
                detections = outputs[0]._replace(values=rows[:, : -shape[0]])
                yield LayoutMatch(name, (detections,), key, shape)


def _names_match_roles(match: LayoutMatch) -> bool:
    pairs = zip(match.layout.roles, match.outputs, strict=True)
    return all(re.search(_NAME_HINTS.get(role, ""), output.name.lower()) for role, output in pairs)
