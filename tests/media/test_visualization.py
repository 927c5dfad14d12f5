import sys

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from maskrt.media import fonts, visualization

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets XDG font directories")


@pytest.fixture(autouse=True)
def font_directory(tmp_path, monkeypatch):
    """An empty directory that replaces the installed fonts."""
    for variable in ("XDG_DATA_HOME", "XDG_DATA_DIRS"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "fonts").mkdir()
    cached_functions = (
        fonts.select_font,
        fonts._find_font,
        fonts._warn_once,
        visualization._render_tag,
    )
    for function in cached_functions:
        function.cache_clear()
    yield tmp_path / "fonts"
    for function in cached_functions:
        function.cache_clear()


def write_font(path, characters):
    """The glyph of `characters[i]` is a bar, half an em tall and (i + 2) tenths of an em wide."""
    glyphs = {}
    for index, name in enumerate([".notdef", *(f"uni{ord(c):04X}" for c in characters)], start=1):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        for point in ((0, 500), (100 * index, 500), (100 * index, 0)):
            pen.lineTo(point)
        pen.closePath()
        glyphs[name] = pen.glyph()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord(c): f"uni{ord(c):04X}" for c in characters})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=1600, descent=-400)
    builder.setupPost()
    builder.save(path)


@pytest.mark.parametrize(
    ("file_name", "characters"),
    [("NotoSansCJK-Regular.ttc", "人车"), ("NotoSansThai-Regular.ttf", "คน")],
)
def test_label_is_drawn_in_a_font_that_has_its_glyphs(file_name, characters, font_directory):
    write_font(font_directory / "DejaVuSans.ttf", "é")
    write_font(font_directory / file_name, characters)
    tags = [visualization._render_tag(character, "0.50", 20) for character in characters]
    assert [np.count_nonzero(tag[:, :22] > 127) for tag in tags] == [4 * 10, 6 * 10]
    assert tags[0][:, 22:].any()  # the score, whose digits the font lacks


@pytest.mark.parametrize(
    ("label", "expected"), [("человек", "chelovek"), ("人", "Ren"), ("cafe\u0301", "cafe")]
)
def test_label_without_a_font_is_transliterated(label, expected, caplog):
    np.testing.assert_array_equal(
        visualization._render_tag(label, "0.50", 12),
        visualization._render_tag(expected, "0.50", 12),
    )
    assert "install Noto Sans" in caplog.text
