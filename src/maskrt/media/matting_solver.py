"""Closed-form matting (Levin, Lischinski and Weiss, 2008), in time proportional to the band.

It finds the alpha that is closest to a linear function of colour in every 3x3 window.
It avoids fast math, whose rounding can differ between processes and change a level of alpha.
"""

from typing import Any

import numpy as np

from maskrt.core.jit import jit

_NOISE_VARIANCE = 0.2  # in squared 8-bit levels; smaller colour differences are not edges
_PRIOR_WEIGHT = 0.04  # of the initial alpha, which decides where the image has no edge
_CONVERGED_RESIDUAL = 1e-3  # mean square, in 8-bit levels


def solve_alpha(
    pixels: np.ndarray, alpha: np.ndarray, band: np.ndarray, iteration_count: int, contrast: float
) -> None:
    """Update the uint8 `alpha` where `band` is true. `contrast` scales the solution around 1/2."""
    width = alpha.shape[1]
    if min(alpha.shape) < 3 or not band.any():  # there is no window
        return
    is_center = dilate_mask(band)
    is_center[[0, -1]] = is_center[:, [0, -1]] = False
    is_center = is_center.reshape(-1)
    columns = np.flatnonzero(is_center[:-2] | is_center[1:-1] | is_center[2:]) + 1
    colors, values = pixels.reshape(-1, 3), alpha.reshape(-1)
    colors.flags.writeable = False  # avoids a Numba specialisation for writable arrays
    unknown = np.flatnonzero(band)
    statistics = _compute_window_statistics(colors, columns, is_center, width)
    solution = _run_conjugate_gradient(
        colors, values, unknown.view(np.uintp), columns, width, statistics, iteration_count
    )
    values[unknown] = ((solution - 127.5) * contrast + 128).clip(0, 255)


def dilate_mask(mask: np.ndarray) -> np.ndarray:
    """By a 3x3 square. SciPy's dilation is many times slower."""
    rows = mask.copy()
    rows[1:] |= mask[:-1]
    rows[:-1] |= mask[1:]
    output = rows.copy()
    output[:, 1:] |= rows[:, :-1]
    output[:, :-1] |= rows[:, 1:]
    return output


@jit
def _compute_window_statistics(
    colors: np.ndarray, columns: np.ndarray, is_center: np.ndarray, width: int
) -> np.ndarray:
    """For each column's window: 1, its mean colour, and the upper triangle of its inverse scatter
    matrix. The row is zero if the column is not a window's centre.
    """
    statistics = np.zeros((len(columns), 10), np.float32)
    offsets = (-width - 1, -width, -width + 1, -1, 0, 1, width - 1, width, width + 1)
    for index, center in enumerate(columns):
        if not is_center[center]:
            continue
        r = g = b = rr = rg = rb = gg = gb = bb = 0.0
        for offset in offsets:
            pixel = np.uint64(center + offset)
            x, y, z = float(colors[pixel, 0]), float(colors[pixel, 1]), float(colors[pixel, 2])
            r, g, b = r + x, g + y, b + z
            rr, rg, rb = rr + x * x, rg + x * y, rb + x * z
            gg, gb, bb = gg + y * y, gb + y * z, bb + z * z
        ridge = 9 * _NOISE_VARIANCE
        rr, gg, bb = rr - r * r / 9 + ridge, gg - g * g / 9 + ridge, bb - b * b / 9 + ridge
        rg, rb, gb = rg - r * g / 9, rb - r * b / 9, gb - g * b / 9
        cofactors = (
            gg * bb - gb * gb,
            rb * gb - rg * bb,
            rg * gb - rb * gg,
            rr * bb - rb * rb,
            rg * rb - rr * gb,
            rr * gg - rg * rg,
        )
        determinant = rr * cofactors[0] + rg * cofactors[1] + rb * cofactors[2]
        for position, value in enumerate((1.0, r / 9, g / 9, b / 9)):
            statistics[index, position] = value
        for position in range(6):
            statistics[index, 4 + position] = cofactors[position] / determinant
    return statistics


@jit
def _add_laplacian(
    colors: np.ndarray,
    columns: np.ndarray,
    width: int,
    statistics: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
) -> None:
    """Add to `output` the residuals of each window's linear fit of `values` to `colors`.

    A column is a pixel with those above and below it. Three adjacent windows share it, so it is
    read once and written once.
    """

    def sum_column(index: int) -> tuple[Any, ...]:
        total = r = g = b = np.float32(0)
        for offset in (-width, 0, width):
            pixel = np.uint64(columns[np.uint64(min(index, len(columns) - 1))] + offset)
            value = values[pixel]
            total += value
            r += value * np.float32(colors[pixel, 0])
            g += value * np.float32(colors[pixel, 1])
            b += value * np.float32(colors[pixel, 2])
        return total, r, g, b

    def fit_window(index: int, left: Any, middle: Any, right: Any) -> tuple[Any, ...]:
        row = statistics[np.uint64(min(index, len(columns) - 1))]
        total = left[0] + middle[0] + right[0]
        r = left[1] + middle[1] + right[1] - total * row[1]
        g = left[2] + middle[2] + right[2] - total * row[2]
        b = left[3] + middle[3] + right[3] - total * row[3]
        slope_r = row[4] * r + row[5] * g + row[6] * b
        slope_g = row[5] * r + row[7] * g + row[8] * b
        slope_b = row[6] * r + row[8] * g + row[9] * b
        offset = slope_r * row[1] + slope_g * row[2] + slope_b * row[3]
        return slope_r, slope_g, slope_b, row[0] * total / np.float32(9) - offset, row[0]

    sums, next_sums = sum_column(0), sum_column(1)
    previous_fit = fit = fit_window(0, sums, sums, sums)  # zero: the first column is not a centre
    for index in range(len(columns)):
        previous_sums, sums, next_sums = sums, next_sums, sum_column(index + 2)
        next_fit = fit_window(index + 1, previous_sums, sums, next_sums)
        slope_r = previous_fit[0] + fit[0] + next_fit[0]
        slope_g = previous_fit[1] + fit[1] + next_fit[1]
        slope_b = previous_fit[2] + fit[2] + next_fit[2]
        intercept = previous_fit[3] + fit[3] + next_fit[3]
        window_count = previous_fit[4] + fit[4] + next_fit[4]
        for offset in (-width, 0, width):
            pixel = np.uint64(columns[index] + offset)
            output[pixel] += window_count * values[pixel] - (
                intercept
                + slope_r * np.float32(colors[pixel, 0])
                + slope_g * np.float32(colors[pixel, 1])
                + slope_b * np.float32(colors[pixel, 2])
            )
        previous_fit, fit = fit, next_fit


@jit
def _run_conjugate_gradient(
    colors: np.ndarray,
    alpha: np.ndarray,
    unknown: np.ndarray,
    columns: np.ndarray,
    width: int,
    statistics: np.ndarray,
    iteration_count: int,
) -> np.ndarray:
    """The solution at the flat, unsigned indices `unknown`."""
    # Both are indexed by pixel, and only their entries near the band are ever used.
    direction, product = np.empty(len(alpha), np.float32), np.empty(len(alpha), np.float32)
    for column in columns:
        for pixel in (column - width, column, column + width):
            direction[pixel], product[pixel] = alpha[pixel], 0
    _add_laplacian(colors, columns, width, statistics, direction, product)
    solution, residual = np.empty(len(unknown), np.float32), np.empty(len(unknown), np.float32)
    norm = np.float32(0)
    for index, pixel in enumerate(unknown):
        solution[index], residual[index] = alpha[pixel], -product[pixel]
        norm += residual[index] * residual[index]
    for column in columns:
        direction[column - width] = direction[column] = direction[column + width] = 0
    momentum = np.float32(0)
    for _ in range(iteration_count):
        if norm <= _CONVERGED_RESIDUAL * len(unknown):
            break
        for index, pixel in enumerate(unknown):
            direction[pixel] = residual[index] + momentum * direction[pixel]
            product[pixel] = np.float32(_PRIOR_WEIGHT) * direction[pixel]
        _add_laplacian(colors, columns, width, statistics, direction, product)
        curvature = next_norm = np.float32(0)
        for pixel in unknown:
            curvature += direction[pixel] * product[pixel]
        step = norm / curvature
        for index, pixel in enumerate(unknown):
            solution[index] += step * direction[pixel]
            residual[index] -= step * product[pixel]
            next_norm += residual[index] * residual[index]
        norm, momentum = next_norm, next_norm / norm
    return solution
