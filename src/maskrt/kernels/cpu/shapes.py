import numpy as np

from maskrt.core.intrinsics import count_trailing_zeros
from maskrt.core.jit import jit, jit_fast
from maskrt.core.packed import BAND_ROWS

_TILE_CELLS = 1024  # so that the sums of four masks fit in the L1 cache


@jit_fast
def combine_atoms(coefficients: np.ndarray, atoms: np.ndarray, shapes: np.ndarray) -> None:
    """u·D, four masks by four atoms at a time.

    BLAS would wake a thread pool that then competes with the network's threads.
    """
    mask_count, atom_count = coefficients.shape
    u = np.zeros((mask_count + 3, atom_count + 3), np.float32)
    for mask in range(mask_count):  # a slice assignment takes seconds to compile
        for atom in range(atom_count):
            u[mask, atom] = coefficients[mask, atom]
    for start in range(0, atoms.shape[1], _TILE_CELLS):
        _combine_tile(u, atoms, start, shapes)


@jit_fast
def _combine_tile(u: np.ndarray, atoms: np.ndarray, start: int, shapes: np.ndarray) -> None:
    mask_count, atom_count = len(shapes), len(atoms)
    cell_count, last = min(_TILE_CELLS, atoms.shape[1] - start), atom_count - 1
    # Separate allocations, so that the compiler can prove that they do not alias.
    p, q = np.empty(_TILE_CELLS, np.float32), np.empty(_TILE_CELLS, np.float32)
    r, s = np.empty(_TILE_CELLS, np.float32), np.empty(_TILE_CELLS, np.float32)
    for m in range(0, mask_count, 4):
        for i in range(cell_count):
            p[i] = q[i] = r[i] = s[i] = 0
        for k in range(0, atom_count, 4):
            a, b = atoms[k][start:], atoms[min(k + 1, last)][start:]
            c, d = atoms[min(k + 2, last)][start:], atoms[min(k + 3, last)][start:]
            p0, p1, p2, p3 = u[m, k], u[m, k + 1], u[m, k + 2], u[m, k + 3]
            q0, q1, q2, q3 = u[m + 1, k], u[m + 1, k + 1], u[m + 1, k + 2], u[m + 1, k + 3]
            r0, r1, r2, r3 = u[m + 2, k], u[m + 2, k + 1], u[m + 2, k + 2], u[m + 2, k + 3]
            s0, s1, s2, s3 = u[m + 3, k], u[m + 3, k + 1], u[m + 3, k + 2], u[m + 3, k + 3]
            for i in range(cell_count):
                w, x, y, z = a[i], b[i], c[i], d[i]
                p[i] += p0 * w + p1 * x + p2 * y + p3 * z
                q[i] += q0 * w + q1 * x + q2 * y + q3 * z
                r[i] += r0 * w + r1 * x + r2 * y + r3 * z
                s[i] += s0 * w + s1 * x + s2 * y + s3 * z
        for offset, tile_sums in enumerate((p, q, r, s)):
            if m + offset < mask_count:
                shape = shapes[m + offset][start:]
                for i in range(cell_count):
                    shape[i] = tile_sums[i]


@jit
def paste_shapes(
    shapes: np.ndarray,
    sampling: np.ndarray,
    windows: np.ndarray,
    offsets: np.ndarray,
    words: np.ndarray,
) -> None:
    for mask in range(len(windows)):
        out = words[offsets[mask] : offsets[mask + 1]]
        paste_shape(shapes[mask], sampling[mask], windows[mask], out)


@jit_fast
def paste_prototypes(
    weights: np.ndarray,
    prototypes: np.ndarray,
    sampling: np.ndarray,
    window: np.ndarray,
    out: np.ndarray,
) -> None:
    """Paste the weighted sum of (M, h, w) `prototypes`, computed only under the window."""
    left, right = _find_cell_range(sampling, window, 0, prototypes.shape[2])
    top, bottom = _find_cell_range(sampling, window, 1, prototypes.shape[1])
    width, last = right - left, len(weights) - 1
    sums = np.zeros((bottom - top, width), np.float32)
    for k in range(0, len(weights), 4):
        j, m, n = min(k + 1, last), min(k + 2, last), min(k + 3, last)
        p, q = weights[k], weights[j] if j > k else np.float32(0)
        r, s = weights[m] if m > j else np.float32(0), weights[n] if n > m else np.float32(0)
        for y in range(top, bottom):
            a, b = prototypes[k, y][left:], prototypes[j, y][left:]
            c, d = prototypes[m, y][left:], prototypes[n, y][left:]
            target = sums[y - top]
            for x in range(width):
                target[x] += p * a[x] + q * b[x] + r * c[x] + s * d[x]
    shape, shifted = np.empty((width, bottom - top), np.float32), np.empty(4, np.float32)
    for x in range(width):
        for y in range(bottom - top):
            shape[x, y] = sums[y, x]
    shifted[0], shifted[1] = sampling[0] - left, sampling[1] - top
    shifted[2], shifted[3] = sampling[2], sampling[3]
    paste_shape(shape, shifted, window, out)


@jit
def _find_cell_range(
    sampling: np.ndarray, window: np.ndarray, axis: int, cell_count: int
) -> tuple[int, int]:
    """The cells that the window's pixels interpolate between, along one axis."""
    last = sampling[axis] + (window[axis + 2] - window[axis] - 1) * sampling[axis + 2]
    start = min(max(int(sampling[axis]), 0), cell_count - 1)
    return start, min(max(int(last) + 2, start + 1), cell_count)


@jit
def paste_shape(
    shape: np.ndarray, sampling: np.ndarray, window: np.ndarray, out: np.ndarray
) -> None:
    """Along a pixel column the (w, h) shape is piecewise linear, so only its zeros are computed."""
    columns, rows = shape.shape
    x0, y0, dx, pixels_per_row = sampling[0], sampling[1], sampling[2], 1 / sampling[3]
    width, height = window[2] - window[0], window[3] - window[1]
    signs = _pack_signs(shape)
    for x in range(width):
        position = min(max(x0 + np.float32(x) * dx, np.float32(0)), np.float32(columns - 1))
        left, right = int(position), min(int(position) + 1, columns - 1)
        x_weight, carry = position - np.float32(left), np.int64(0)
        for word in range(signs.shape[1]):
            start = 64 * word
            # Between two cells of one sign, the interpolated value has that sign.
            positive_bits = signs[left, word] & signs[right, word]
            mixed_bits = signs[left, word] ^ signs[right, word]
            while mixed_bits:
                bit = count_trailing_zeros(mixed_bits)
                mixed_bits &= mixed_bits - 1
                a, b = shape[left, start + bit], shape[right, start + bit]
                positive_bits |= np.int64(a + x_weight * (b - a) > 0) << bit
            transitions = positive_bits ^ (positive_bits << 1 | carry)
            if rows - start < 64:
                transitions &= (1 << rows - start) - 1
            carry = positive_bits >> 63 & 1
            while transitions:
                bit = count_trailing_zeros(transitions)
                transitions &= transitions - 1
                row, y = start + bit, 0.0
                if row:
                    a, b = shape[left, row - 1], shape[left, row]
                    a += x_weight * (shape[right, row - 1] - a)
                    b += x_weight * (shape[right, row] - b)
                    y = (row - 1 + a / (a - b) - y0) * pixels_per_row
                    # Zero itself is outside.
                    y = np.floor(y) + 1 if positive_bits >> bit & 1 else np.ceil(y)
                if y < height:  # flip the word from that pixel down
                    first = int(max(y, 0.0))
                    out[first // BAND_ROWS * width + x] ^= np.uint32(-1 << first % BAND_ROWS)
    _propagate_flips(out, width, height)


@jit
def _pack_signs(shape: np.ndarray) -> np.ndarray:
    """For each column of cells, a bit for each positive cell, 64 to a word."""
    signs = np.empty((len(shape), -(-shape.shape[1] // 64)), np.int64)
    for column in range(len(shape)):
        for word in range(signs.shape[1]):
            values, bits = shape[column][64 * word : 64 * (word + 1)], np.int64(0)
            for index in range(len(values)):
                bits |= np.int64(values[index] > 0) << index
            signs[column, word] = bits
    return signs


@jit
def _propagate_flips(words: np.ndarray, width: int, height: int) -> None:
    """Propagate each column's bit flips to the bands below, and clear the bits past the window."""
    for start in range(width, len(words), width):
        above, band = words[start - width :], words[start:]
        for x in range(width):
            band[x] ^= np.uint32(0xFFFFFFFF) if above[x] >> 31 else np.uint32(0)
    last_band, valid_bits = (
        words[len(words) - width :],
        np.uint32(0xFFFFFFFF >> -height % BAND_ROWS),
    )
    for x in range(width):
        last_band[x] &= valid_bits
