"""Replaces a bundle's class names."""

from maskrt.core.files import StrPath
from maskrt.export.importers.class_names import read_class_names
from maskrt.export.presets.pretrained_heads import attach_pretrained_head, find_portable_head
from maskrt.runtime.bundle import Bundle


def relabel_bundle(bundle: Bundle, names: StrPath) -> Bundle:
    """Return `bundle` with the labels in the file `names`."""
    labels = read_class_names(names, len(bundle.manifest.labels))
    bundle = bundle.replace_manifest_fields(labels=labels)
    head_name = find_portable_head(bundle.manifest)
    # The portable head's class embedding is chosen by label. Attaching it again would discard
    # FP16 or INT8 graphs, so those keep their embedding.
    if head_name and bundle.manifest.precision == "fp32":
        return attach_pretrained_head(bundle, head_name)
    return bundle
