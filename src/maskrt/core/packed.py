"""Loops over packed masks.

A mask covers a window of the image. Its pixels are bits, in a (bands, width) array of 32-bit
words: bit b of word (j, x) is the pixel in row 32 j + b and column x of the window. Rows then
unpack with vector shifts, and COCO's column-major runs are found 32 pixels at a time.
"""

import numpy as np

from maskrt.core.intrinsics import count_trailing_zeros
from maskrt.core.jit import jit

BAND_ROWS = 32


@jit
def count_words(windows: np.ndarray, height: int, width: int) -> int:
    """The total word count of (N, 4) `windows`; −1 if one is empty or exceeds the image."""
    total = 0
    for index in range(len(windows)):
        left, top, right, bottom = windows[index]
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            return -1
        total += (bottom - top + BAND_ROWS - 1) // BAND_ROWS * (right - left)
    return total


@jit
def pack_mask(pixels: np.ndarray, words: np.ndarray) -> None:
    """Set the zeroed `words` from a window's boolean pixels."""
    height, width = pixels.shape
    for y in range(height):
        band, row, bit = words[y // BAND_ROWS * width :], pixels[y], np.uint32(y % BAND_ROWS)
        for x in range(width):
            band[x] |= np.uint32(row[x]) << bit


@jit
def unpack_mask(
    words: np.ndarray, pixels: np.ndarray, left: int, top: int, right: int, bottom: int
) -> None:
    """Write a mask into the window (left, top, right, bottom) of `pixels`."""
    width = right - left
    for y in range(bottom - top):
        band, row, bit = (
            words[y // BAND_ROWS * width :],
            pixels[top + y][left:],
            np.uint32(y % BAND_ROWS),
        )
        for x in range(width):
            row[x] = (band[x] >> bit) & 1


@jit
def write_label(
    words: np.ndarray, labels: np.ndarray, window: np.ndarray, label: np.integer
) -> None:
    """Write `label` to the mask's pixels that are still 0 in `labels`."""
    left, top, width = window[0], window[1], window[2] - window[0]
    for y in range(window[3] - top):
        band, row, bit = (
            words[y // BAND_ROWS * width :],
            labels[top + y][left:],
            np.uint32(y % BAND_ROWS),
        )
        for x in range(width):
            row[x] |= label * (((band[x] >> bit) & 1) & (row[x] == 0))


@jit
def _write_run_ends(words: np.ndarray, window: np.ndarray, height: int, ends: np.ndarray) -> int:
    """Write the column-major offsets of mask transitions to `ends`, up to its length.

    Returns the total number of transitions.
    """
    left, top, right, bottom = window[0], window[1], window[2], window[3]
    width = right - left
    band_count = len(words) // width
    count, last_position = 0, -1
    for x in range(width):
        carry = np.int64(0)
        # An extra band terminates a run that includes the last bit.
        for band in range(band_count + 1):
            index = np.uint64(band * width + x)  # unsigned: no negative-index check
            word = np.int64(words[index]) if band < band_count else np.int64(0)
            transitions = (word ^ (word << 1 | carry)) & 0xFFFFFFFF
            carry = word >> 31
            while transitions:
                position = (
                    np.int64(left + x) * height
                    + top
                    + band * BAND_ROWS
                    + count_trailing_zeros(transitions)
                )
                transitions &= transitions - 1
                if position == last_position and bottom - top == height:
                    count -= 1  # the run continues from the end of the previous column
                    continue
                if count < len(ends):
                    ends[count] = position
                count, last_position = count + 1, position
    return count


@jit
def find_run_ends(words: np.ndarray, window: np.ndarray, height: int) -> tuple[np.ndarray, int]:
    """The column-major offsets of mask transitions, in an array longer than their count."""
    ends = np.empty(8 * (window[2] - window[0]) + 1, np.int64)
    count = _write_run_ends(words, window, height, ends)
    if count >= len(ends):
        ends = np.empty(count + 1, np.int64)
        _write_run_ends(words, window, height, ends)
    return ends, count


@jit
def encode_rle(words: np.ndarray, window: np.ndarray, height: int, width: int) -> np.ndarray:
    """The ASCII bytes of COCO's compressed run lengths."""
    ends, count = find_run_ends(words, window, height)
    if count == 0 or ends[count - 1] < height * width:
        ends[count] = height * width
        count += 1
    text = np.empty(8 * count, np.uint8)
    size = previous_end = previous_run = reference_run = 0
    for index in range(count):
        run = ends[index] - previous_end
        # From the fourth on, a run is encoded as the difference from the run two before it.
        value = run - reference_run if index > 2 else run
        previous_end, previous_run, reference_run = ends[index], run, previous_run
        has_more = True
        while has_more:
            digit = value & 31
            value >>= 5
            has_more = value != (-1 if digit & 16 else 0)
            text[size] = 48 + digit + 32 * has_more
            size += 1
    return text[:size]
