// Stretching a small signed map over a window of the source image, as packed bits.

constexpr int BAND = 32;  // rows to a word; maskrt.core.packed describes the layout

// As maskrt.core.geometry.pixel_windows, along one axis (0 for x, 1 for y).
__device__ inline void set_window(Row& row, int axis, double start, double stop, int limit) {
    double first = ceil(start - 0.5), last = ceil(stop - 0.5);
    if (last <= first) first = floor((start + stop) / 2);
    first = fmin(fmax(first, 0.0), limit - 1.0);
    row.window[axis] = first;
    row.window[axis + 2] = fmin(fmax(last, first + 1), (double)limit);
}

// As maskrt.kernels.shapes.compute_sampling, for a map of `cell_count` cells from start to stop.
__device__ inline void set_sampling(Row& row, int axis, double start, double stop, int cell_count) {
    double step = cell_count / fmax(stop - start, 1e-3);
    row.sampling[axis] = (row.window[axis] + 0.5 - start) * step - 0.5;
    row.sampling[axis + 2] = step;
}

__device__ inline i64 count_words(const int* window) {
    return (i64)((window[3] - window[1] + BAND - 1) / BAND) * (window[2] - window[0]);
}

struct CellPair { int first, second; float weight; };

__device__ inline CellPair find_cells(float position, int size) {
    position = fminf(fmaxf(position, 0.f), size - 1.f);
    int first = (int)position;
    return {first, min(first + 1, size - 1), position - first};
}

// The grid's threads along x stride over one mask's words. `read_cell(y, x)` gives the map.
template <typename ReadCell>
__device__ void paste_mask(ReadCell read_cell, int rows, int columns, const float* sampling,
                           const int* window, u32* words) {
    int width = window[2] - window[0], height = window[3] - window[1];
    int word_count = count_words(window);
    float first_y = sampling[1], step_y = sampling[3];
    for (int index = thread_index(); index < word_count; index += gridDim.x * BLOCK) {
        CellPair across = find_cells(sampling[0] + index % width * sampling[2], columns);
        auto read_row = [&](int y) {
            float first = read_cell(y, across.first);
            return first + across.weight * (read_cell(y, across.second) - first);
        };
        int top = index / width * BAND, upper_y = -2;
        float upper = 0, lower = 0;
        u32 word = 0;
        for (int bit = 0; bit < min(BAND, height - top); ++bit) {
            CellPair down = find_cells(first_y + (top + bit) * step_y, rows);
            if (down.first != upper_y) {
                upper = down.first == upper_y + 1 ? lower : read_row(down.first);
                lower = read_row(down.second);
                upper_y = down.first;
            }
            word |= (u32)(upper + down.weight * (lower - upper) > 0) << bit;
        }
        words[index] = word;
    }
}
