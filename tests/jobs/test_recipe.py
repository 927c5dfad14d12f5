import msgspec

from maskrt.jobs.recipe import make_recipe
from maskrt.runtime.bundle import Bundle


def test_only_the_threshold_in_effect_identifies_a_job(red_box_bundle):
    """A preset that gains a default threshold must still resume its earlier jobs."""
    manifest = Bundle.read(red_box_bundle).manifest
    with_default = msgspec.structs.replace(manifest, conf=0.15)

    def compute_hash(manifest, conf):
        return make_recipe(manifest, {"model": "m", "conf": conf}).hash

    assert compute_hash(with_default, 0.25) == compute_hash(manifest, None)
    assert compute_hash(with_default, None) == compute_hash(manifest, 0.15)
    assert compute_hash(with_default, None) != compute_hash(manifest, None)
