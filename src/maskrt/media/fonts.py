"""Selects a font that can draw a label."""

import logging
import unicodedata
from functools import cache, lru_cache

from PIL import ImageFont

log = logging.getLogger(__name__)

# Pillow searches the platform's font directories for these names: Linux, Windows, then macOS.
_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf"),
    *("NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc"),
    *("arial.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),
)
_NONCHARACTER = "\U0010ffff"  # every font draws its missing-character glyph for this
_PROBE_SIZE = 24


@lru_cache(maxsize=4096)
def select_font(label: str) -> tuple[str, str | None]:
    """Return the text to draw for `label`, and its font's path or None for Pillow's own font."""
    if label.isascii():
        return label, None
    label = unicodedata.normalize("NFC", label)
    # Noto has one file for each script, and a letter's Unicode name starts with its script.
    scripts = sorted({unicodedata.name(letter, "").partition(" ")[0].title() for letter in label})
    for file_name in (*_FONT_FILES, *(f"NotoSans{script}-Regular.ttf" for script in scripts)):
        if (font := _find_font(file_name)) and _has_glyphs(font, label):
            return label, str(font.path)
    from anyascii import anyascii

    text = anyascii(label).strip() or label.encode("unicode_escape").decode()
    _warn_once()
    return text, None


@cache
def _find_font(file_name: str) -> ImageFont.FreeTypeFont | None:
    try:
        return ImageFont.truetype(file_name, _PROBE_SIZE, layout_engine=ImageFont.Layout.BASIC)
    except OSError:
        return None


def _has_glyphs(font: ImageFont.FreeTypeFont, text: str) -> bool:
    missing_glyph = bytes(font.getmask(_NONCHARACTER))
    return all(
        bytes(font.getmask(character)) != missing_glyph
        for character in set(text)
        if unicodedata.category(character)
        not in ("Zs", "Cf")  # spaces and joiners have no visible glyph
    )


@cache
def _warn_once() -> None:
    log.warning(
        "No installed font has the characters of some labels, so overlays show them transliterated "
        "to ASCII; install Noto Sans (Debian and Ubuntu: fonts-noto-core, fonts-noto-cjk)"
    )
