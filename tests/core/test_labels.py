import numpy as np
import pytest

from maskrt import MaskrtError
from maskrt.core.labels import resolve_class_ids

NAMES = ("person", "motorbike", "traffic light", "couch", "café", "1", "Person", "couch")


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ("person", (0,)),
        ("PERSON", (0, 6)),
        ([" Traffic_Light ", "traffic-light", "trafficlight"], (2,)),
        (["sofa", "motorcycle"], (1, 3, 7)),
        ("cafe\u0301", (4,)),
        (["1"], (5,)),  # a name takes precedence over an ID
        ([1, " 2", np.int64(0)], (0, 1, 2)),
        (np.array([4.0, 2.0]), (2, 4)),
        (3, (3,)),
        (set(), ()),
    ],
)
def test_names_and_ids_resolve_to_sorted_ids(classes, expected):
    assert resolve_class_ids(classes, NAMES) == expected


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("motorcyle", "did you mean 'motorbike'"),
        ("light", "did you mean 'traffic light'"),
        ("zzz", "classes are person, motorbike"),
        ("", "unknown class"),
        ("person,couch", "as a list"),
        ([8], "0 to 7"),
        ("-1", "0 to 7"),
        *[([item], "names or integer IDs") for item in (True, 1.5, None, float("nan"), [0])],
    ],
)
def test_invalid_class_is_an_error_that_says_what_to_pass(classes, message):
    with pytest.raises(MaskrtError, match=message):
        resolve_class_ids(classes, NAMES)
