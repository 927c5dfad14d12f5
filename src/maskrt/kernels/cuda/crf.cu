// The permutohedral lattice of maskrt.kernels.cpu.crf, with the same keys. Points are numbered in
// a nondeterministic order. Sums are in fixed point, so that order does not affect any result.

constexpr i64 ONES = 0x001001001001001LL;
constexpr float FIXED_POINT_SCALE = 4294967296.f;

__device__ i64 get_axis_step(int axis) { return ONES - (axis < 5 ? 6LL << 12 * axis : 0); }

__device__ u32 hash_key(u64 key, int slot_count) {
    return (key * 0x9E3779B97F4A7C15ULL >> 32) & (slot_count - 1);
}

// One thread for each pixel. `points` gets table slots, which `link_points` then replaces.
extern "C" __global__ void build_lattice(const u8* image, int pixel_count, int width,
                                         const float* embedding, u64* keys, int* ids,
                                         int slot_count, int* count, u64* point_keys, int* points,
                                         float* weights) {
    int pixel = thread_index();
    if (pixel >= pixel_count) return;
    const u8* colour = image + 3LL * pixel;
    int corner[6], excess = 0;
    float offset[6];
    for (int axis = 0; axis < 6; ++axis) {
        const float* e = embedding + 5 * axis;
        float coordinate = (e[0] * (pixel % width) + e[1] * (pixel / width) + e[2] * colour[0] +
                            e[3] * colour[1] + e[4] * colour[2]) /
                           6;
        corner[axis] = rintf(coordinate);
        offset[axis] = coordinate - corner[axis];
        excess += corner[axis];
    }
    i64 key = 2048 * ONES, steps[6];
    float offsets[6];
    for (int axis = 0; axis < 6; ++axis) {
        int rank = excess;
        for (int other = 0; other < 6; ++other)
            rank += offset[other] > offset[axis] || (offset[other] == offset[axis] && other < axis);
        int correction = (rank < 0) - (rank > 5);
        steps[rank + 6 * correction] = get_axis_step(axis);
        offsets[rank + 6 * correction] = offset[axis] - correction;
        if (axis < 5) key += (corner[axis] + correction) * (6LL << 12 * axis);
    }
    float previous_offset = offsets[0] - 1;
    for (int vertex = 0; vertex < 6; ++vertex) {
        u32 slot = hash_key(key, slot_count);
        for (;; slot = (slot + 1) & (slot_count - 1)) {
            u64 stored_key = atomicCAS(keys + slot, 0ULL, (u64)key);
            if (stored_key == 0) {
                ids[slot] = atomicAdd(count, 1) + 1;
                point_keys[ids[slot]] = key;
            }
            if (stored_key == 0 || stored_key == (u64)key) break;
        }
        points[(i64)vertex * pixel_count + pixel] = slot;
        weights[(i64)vertex * pixel_count + pixel] = offsets[5 - vertex] - previous_offset;
        key += steps[5 - vertex];
        previous_offset = offsets[5 - vertex];
    }
}

__device__ int find_point(const u64* keys, const int* ids, int slot_count, u64 key) {
    u32 slot = hash_key(key, slot_count);
    while (keys[slot] != key && keys[slot] != 0) slot = (slot + 1) & (slot_count - 1);
    return keys[slot] ? ids[slot] : 0;
}

// One thread for each corner of each pixel's simplex; there are never more points than that.
extern "C" __global__ void link_points(const u64* keys, const int* ids, int slot_count,
                                       const int* count, const u64* point_keys, int vertex_count,
                                       int* points, int* neighbours) {
    int index = thread_index(), point = index + 1;
    if (index >= vertex_count) return;
    points[index] = ids[points[index]];
    if (point > *count) return;
    for (int axis = 0; axis < 6; ++axis) {
        int* pair = neighbours + 12LL * point + 2 * axis;
        pair[0] = find_point(keys, ids, slot_count, point_keys[point] + get_axis_step(axis));
        pair[1] = find_point(keys, ids, slot_count, point_keys[point] - get_axis_step(axis));
    }
}

// Each thread takes RUN_LENGTH consecutive pixels of one vertex, and sums those that share a point.
constexpr int RUN_LENGTH = 8;
extern "C" __global__ void splat_values(const float* values, int pixel_count, const int* points,
                                        const float* weights, u64* sums) {
    i64 row = (i64)blockIdx.y * pixel_count, start = thread_index() * RUN_LENGTH, total = 0;
    for (i64 pixel = start; pixel < start + RUN_LENGTH && pixel < pixel_count; ++pixel) {
        float contribution = weights[row + pixel] * values[pixel];
        total += fabsf(contribution) < 1e9f ? (i64)(contribution * FIXED_POINT_SCALE) : 0;
        int point = points[row + pixel];
        if (pixel + 1 == start + RUN_LENGTH || pixel + 1 == pixel_count ||
            points[row + pixel + 1] != point) {
            atomicAdd(sums + point, (u64)total);
            total = 0;
        }
    }
}

// A grid-stride loop over the points. Point 0 is a sentinel with the value 0.
extern "C" __global__ void blur_axis(const u64* source, const int* neighbours, const int* count,
                                     int axis, u64* target) {
    for (int point = thread_index() + 1; point <= *count; point += gridDim.x * BLOCK) {
        const int* pair = neighbours + 12LL * point + 2 * axis;
        target[point] = source[point] + (i64)(source[pair[0]] + source[pair[1]]) / 2;
    }
}

extern "C" __global__ void clear_sums(const int* count, u64* sums) {
    for (int point = thread_index(); point <= *count; point += gridDim.x * BLOCK) sums[point] = 0;
}

extern "C" __global__ void slice_values(const u64* sums, int pixel_count, const int* points,
                                        const float* weights, float* out) {
    int pixel = thread_index();
    if (pixel >= pixel_count) return;
    float total = 0;
    for (i64 index = pixel; index < 6LL * pixel_count; index += pixel_count)
        total += weights[index] * (i64)sums[points[index]];
    out[pixel] = total / FIXED_POINT_SCALE;
}

// A square window in one pass: at the usual width, a second launch would cost more than it saves.
extern "C" __global__ void blur_image(const float* values, int height, int width, const float* taps,
                                      int radius, float* out) {
    int pixel = thread_index(), y = pixel / width, x = pixel % width;
    if (y >= height) return;
    float total = 0;
    for (int row = max(y - radius, 0); row < min(y + radius + 1, height); ++row) {
        float line = 0;
        for (int column = max(x - radius, 0); column < min(x + radius + 1, width); ++column)
            line += taps[column - x + radius] * values[row * width + column];
        total += taps[row - y + radius] * line;
    }
    out[pixel] = total;
}
