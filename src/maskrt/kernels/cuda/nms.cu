// A key is a score's bits above the complement of its (class, candidate) index. Positive floats
// order like their bit patterns, so the largest key is the best pair in any order of the list.

// False for NaN.
__device__ bool overlaps_image(const float* box, const Frame& frame) {
    return box[2] > box[0] && box[2] > frame.left && box[0] < frame.left + frame.placed_width &&
           box[3] > box[1] && box[3] > frame.top && box[1] < frame.top + frame.placed_height;
}

// One thread for each score; blockIdx.y is the image.
extern "C" __global__ void collect_keys(const float* boxes, const float* scores,
                                        int candidate_count, int pair_count,
                                        const Options* options, const Frame* frames,
                                        int has_frames, u64* keys, int* key_counts) {
    int image = blockIdx.y, pair = thread_index();
    if (pair >= pair_count) return;
    float score = scores[(i64)image * pair_count + pair];
    if (score > options[image].min_score) {
        const u8* class_mask = options[image].class_mask;
        int class_id = pair / candidate_count;
        if (class_mask && !(class_id < options[image].class_count && class_mask[class_id])) return;
        const float* box = boxes + 4 * ((i64)image * candidate_count + pair % candidate_count);
        if (has_frames && !overlaps_image(box, frames[image])) return;
        int slot = atomicAdd(key_counts + image, 1);
        keys[(i64)image * pair_count + slot] = (u64)__float_as_uint(score) << 32 | ~(u32)pair;
    }
}

__device__ bool exceeds_iou(const float* a, const float* b, float iou) {
    float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]);
    float height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
    if (width <= 0 || height <= 0) return false;
    float intersection = width * height;
    return intersection >
           iou * ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection);
}

// One block per image. Each iteration clears the keys that the last selected box suppresses and
// finds the next maximum in the same pass, so no sort is needed. Threads access disjoint keys.
extern "C" __global__ void suppress_overlaps(const float* boxes, int candidate_count,
                                             int pair_count, u64* keys, const int* key_counts,
                                             const Options* options, int row_capacity,
                                             float* kept_boxes, float* kept_scores, int* class_ids,
                                             int* indices, int* counts) {
    int image = blockIdx.x, key_count = key_counts[image], limit = options[image].max_instances;
    float iou = options[image].iou;
    boxes += 4LL * image * candidate_count;
    keys += (i64)image * pair_count;
    u64 selected_key = 0;
    int count = 0, class_start = 0, selected_index = 0;
    for (; count < limit; ++count) {
        u64 best = 0;
        for (int slot = threadIdx.x; slot < key_count; slot += BLOCK) {
            u64 key = keys[slot];
            if (key == 0) continue;
            int index = (int)~(u32)key - class_start;
            bool is_same_class = selected_key != 0 && index >= 0 && index < candidate_count;
            if (key == selected_key ||
                (is_same_class && exceeds_iou(boxes + 4 * selected_index, boxes + 4 * index, iou)))
                keys[slot] = 0;
            else if (key > best)
                best = key;
        }
        selected_key = block_reduce(best, Larger());
        if (selected_key == 0) break;
        int pair = ~(u32)selected_key, row = image * row_capacity + count;
        selected_index = pair % candidate_count;
        class_start = pair - selected_index;
        if (threadIdx.x < 4)
            kept_boxes[4 * row + threadIdx.x] = boxes[4 * selected_index + threadIdx.x];
        if (threadIdx.x == 0) {
            kept_scores[row] = __uint_as_float((u32)(selected_key >> 32));
            class_ids[row] = pair / candidate_count;
            indices[row] = selected_index;
        }
    }
    if (threadIdx.x == 0) counts[image] = count;
}
