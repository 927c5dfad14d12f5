// One thread for each pixel.
extern "C" __global__ void convert_to_lab(const u8* image, int pixel_count, const int* xyz_table,
                                          const float* curve, float* lab) {
    int pixel = thread_index();
    if (pixel >= pixel_count) return;
    const u8* colour = image + 3LL * pixel;
    float f[3];
    for (int axis = 0; axis < 3; ++axis) {
        const int* axis_table = xyz_table + 768 * axis;
        f[axis] = curve[axis_table[colour[0]] + axis_table[256 + colour[1]] +
                        axis_table[512 + colour[2]]];
    }
    lab[pixel] = rintf(116 * f[1]);
    lab[pixel_count + pixel] = rintf(500 * (f[0] - f[1]));
    lab[2LL * pixel_count + pixel] = rintf(200 * (f[1] - f[2]));
}

// One thread for each pixel. The first pass assigns a pixel to its grid cell. `sums` has each
// centre's L, a, b, x, y and size as integers, so the order of addition does not matter.
extern "C" __global__ void assign_pixels(const float* lab, int height, int width,
                                         const float* centres, int rows, int columns,
                                         float spatial_weight, int is_first, int* assignments,
                                         u64* sums) {
    int pixel_count = height * width, pixel = thread_index(), y = pixel / width, x = pixel % width;
    if (y >= height) return;
    int row = (i64)y * rows / height, column = (i64)x * columns / width;
    int label = row * columns + column;
    float best = 3e38f;
    for (int n = 0; n < (is_first ? 0 : 9); ++n) {
        int cell = min(max(row + n / 3 - 1, 0), rows - 1) * columns +
                   min(max(column + n % 3 - 1, 0), columns - 1);
        const float* centre = centres + 5 * cell;
        float p = lab[pixel] - centre[0], q = lab[pixel_count + pixel] - centre[1];
        float r = lab[2LL * pixel_count + pixel] - centre[2], dx = x - centre[3],
              dy = y - centre[4];
        float distance = p * p + q * q + r * r + spatial_weight * (dx * dx + dy * dy);
        if (distance < best) best = distance, label = cell;
    }
    if (!is_first && assignments[pixel] == label) return;
    i64 sample[6] = {0, 0, 0, x, y, 1};
    for (int plane = 0; plane < 3; ++plane) sample[plane] = lab[(i64)plane * pixel_count + pixel];
    for (int component = 0; component < 6; ++component) {
        atomicAdd(sums + 6 * label + component, (u64)sample[component]);
        if (!is_first)
            atomicAdd(sums + 6 * assignments[pixel] + component, (u64)-sample[component]);
    }
    assignments[pixel] = label;
}

// One thread for each centre.
extern "C" __global__ void update_centres(const u64* sums, int cell_count, float* centres) {
    int cell = thread_index();
    if (cell >= cell_count || sums[6 * cell + 5] == 0) return;
    for (int component = 0; component < 5; ++component)
        centres[5 * cell + component] =
            (double)(i64)sums[6 * cell + component] / sums[6 * cell + 5];
}

// Parent indices only decrease, so a stale read still leads towards the root.
__device__ int find_root(const volatile int* parents, int pixel) {
    while (parents[pixel] != pixel) pixel = parents[pixel];
    return pixel;
}

__device__ void union_sets(int* parents, int a, int b) {
    for (;;) {
        a = find_root(parents, a), b = find_root(parents, b);
        if (a == b) return;
        int high = max(a, b), low = min(a, b), previous = atomicMin(parents + high, low);
        if (previous == high) return;
        a = previous, b = low;  // another thread linked it first; retry with that parent
    }
}

// One thread for each row: a pixel starts with the first of its run as its parent.
extern "C" __global__ void link_runs(const int* labels, int height, int width, int* parents) {
    int y = thread_index();
    if (y >= height) return;
    for (int pixel = y * width, start = pixel; pixel < (y + 1) * width; ++pixel) {
        if (labels[pixel] != labels[start]) start = pixel;
        parents[pixel] = start;
    }
}

// Two overlapping runs need a union only at the start of the overlap.
extern "C" __global__ void link_rows(const int* labels, int pixel_count, int width, int* parents) {
    int pixel = thread_index();
    if (pixel < width || pixel >= pixel_count || labels[pixel - width] != labels[pixel]) return;
    int label = labels[pixel];
    if (pixel % width && labels[pixel - 1] == label && labels[pixel - width - 1] == label) return;
    union_sets(parents, pixel, pixel - width);
}

extern "C" __global__ void find_roots(const int* parents, int pixel_count, int* roots) {
    int pixel = thread_index();
    if (pixel < pixel_count) roots[pixel] = find_root(parents, pixel);
}

extern "C" __global__ void count_sizes(const int* roots, int pixel_count, int* sizes) {
    int pixel = thread_index();
    if (pixel < pixel_count) atomicAdd(sizes + roots[pixel], 1);
}

// A small region's root gets the root of the pixel before it as its parent.
extern "C" __global__ void link_small_regions(const int* roots, const int* sizes, int pixel_count,
                                              int width, int min_size, int* parents, int* is_root) {
    int pixel = thread_index();
    if (pixel >= pixel_count) return;
    is_root[pixel] = pixel == 0 || sizes[pixel] >= min_size;
    bool is_small_root = roots[pixel] == pixel && !is_root[pixel];
    parents[pixel] = roots[is_small_root ? pixel - (pixel % width ? 1 : width) : pixel];
}

// Each label's bounding box as (width - left, height - top, right, bottom), so that all four are
// maxima and can start at zero. Only boundary pixels contribute.
extern "C" __global__ void compute_bounds(const int* labels, int height, int width, int count,
                                          int* boxes) {
    int pixel = thread_index(), y = pixel / width, x = pixel % width;
    if (y >= height) return;
    int label = labels[pixel];
    if (label < 0 || label >= count) return;
    if (x == 0 || labels[pixel - 1] != label) atomicMax(boxes + 4 * label, width - x);
    if (y == 0 || labels[pixel - width] != label) atomicMax(boxes + 4 * label + 1, height - y);
    if (x + 1 == width || labels[pixel + 1] != label) atomicMax(boxes + 4 * label + 2, x + 1);
    if (y + 1 == height || labels[pixel + width] != label) atomicMax(boxes + 4 * label + 3, y + 1);
}

// One thread for each channel of a label, which sums in a fixed order; blockIdx.x is the label.
extern "C" __global__ void compute_means(const float* features, int channels, int height, int width,
                                         const int* labels, const int* boxes, float* means,
                                         float* positions, int* sizes) {
    int label = blockIdx.x, channel = blockIdx.y * BLOCK + threadIdx.x, size = 0;
    if (channel >= channels) return;
    const int* box = boxes + 4 * label;
    const float* plane = features + (i64)channel * height * width;
    double total = 0;
    i64 x_sum = 0, y_sum = 0;
    for (int y = height - box[1]; y < box[3]; ++y)
        for (int x = width - box[0]; x < box[2]; ++x)
            if (labels[y * width + x] == label)
                total += plane[y * width + x], x_sum += x, y_sum += y, ++size;
    if (size == 0) return;
    means[(i64)label * channels + channel] = total / size;
    if (channel == 0) {
        positions[2 * label] = ((double)x_sum / size + 0.5) / width;
        positions[2 * label + 1] = ((double)y_sum / size + 0.5) / height;
        sizes[label] = size;
    }
}
