// The steps of maskrt.kernels.cpu.votes. Sums that many threads add to are in fixed point, so that
// the order of the threads has no effect on any result.

constexpr int MAX_VOTERS = 400;
constexpr int RUN = 8;  // pixels of one row that a thread sums before an atomic addition
constexpr float UNIT = 16777216.f;

struct Box { float left, top, right, bottom; };

__device__ Box read_vote(const float* votes, int pixel_count, int pixel) {
    return {votes[pixel], votes[pixel_count + pixel], votes[2 * pixel_count + pixel],
            votes[3 * pixel_count + pixel]};
}

__device__ float compute_area(Box box) { return (box.right - box.left) * (box.bottom - box.top); }

__device__ float compute_iou(Box a, Box b) {
    float inside = fmaxf(fminf(a.right, b.right) - fmaxf(a.left, b.left), 0.f) *
                   fmaxf(fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top), 0.f);
    return inside / fmaxf(compute_area(a) + compute_area(b) - inside, 1e-12f);
}

__device__ i64 to_fixed(float fraction) { return fminf(fmaxf(fraction, 0.f), 1.f) * UNIT; }

// Calls `visit(key, y, start_x, stop_x)` for each run of one key among this thread's pixels.
template <typename Visit>
__device__ void visit_runs(const int* keys, int height, int width, Visit visit) {
    int threads_per_row = (width + RUN - 1) / RUN, y = thread_index() / threads_per_row;
    if (y >= height) return;
    int start = thread_index() % threads_per_row * RUN, stop = min(start + RUN, width);
    keys += y * width;
    for (int x = start + 1; x <= stop; ++x)
        if (x == stop || keys[x] != keys[start]) {
            visit(keys[start], y, start, x);
            start = x;
        }
}

// `areas` is indexed by a component's root pixel. Its extra last element receives the largest.
extern "C" __global__ void measure_components(const u8* region, const int* roots, int height,
                                              int width, int* areas) {
    visit_runs(roots, height, width, [=](int root, int y, int start, int stop) {
        if (!region[root]) return;
        int area = atomicAdd(areas + root, stop - start) + stop - start;
        atomicMax(areas + height * width, area);
    });
}

// A flag's low half marks a pixel of a large component, and its high half that component's root.
// The flags' cumulative sum, `ranks`, therefore numbers both.
extern "C" __global__ void flag_pixels(const int* roots, const int* areas, int pixel_count,
                                       double min_relative_area, double min_area, i64* flags) {
    int pixel = thread_index();
    if (pixel >= pixel_count) return;
    bool is_large = areas[roots[pixel]] >= fmax(min_relative_area * areas[pixel_count], min_area);
    flags[pixel] = is_large ? 1 + ((i64)(roots[pixel] == pixel) << 32) : 0;
}

__device__ int find_ranked_pixel(const i64* ranks, int pixel_count, int rank) {
    int low = 0, high = pixel_count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if ((int)ranks[middle] > rank) high = middle;
        else low = middle + 1;
    }
    return low;
}

__device__ int get_component(const i64* ranks, int root) { return (ranks[root] >> 32) - 1; }

// One block. A `required_count` of 0 leaves the number of boxes to the votes. It also clears the
// part of `iou_sums`, (components, boxes), that `choose_boxes` adds to.
extern "C" __global__ void elect_boxes(const float* votes, const int* roots, const i64* ranks,
                                       int pixel_count, const float* counts, int count_classes,
                                       int required_count, float agreement_iou,
                                       float max_object_iou, float min_fill, float count_penalty,
                                       float* elected, int* elected_count, u8* is_occupied,
                                       u64* iou_sums) {
    __shared__ Box voters[MAX_VOTERS], boxes[MAX_VOTERS];
    __shared__ i64 totals[MAX_VOTERS];  // support from the undecided; negative once decided
    __shared__ int voter_pixels[MAX_VOTERS], decided[MAX_VOTERS], decided_count;
    int area = (int)ranks[pixel_count - 1], voter_count = min(MAX_VOTERS, area), box_count = 0;
    auto compute_support = [&](int a, int b) {
        return fmaxf(compute_iou(voters[a], voters[b]) - agreement_iou, 0.f);
    };
    if (threadIdx.x == 0) decided_count = 0;
    for (int voter = threadIdx.x; voter < voter_count; voter += BLOCK) {
        int rank = fmod(voter * 0.6180339887, 1.0) * area;
        voter_pixels[voter] = find_ranked_pixel(ranks, pixel_count, rank);
        voters[voter] = read_vote(votes, pixel_count, voter_pixels[voter]);
    }
    __syncthreads();
    for (int voter = threadIdx.x; voter < voter_count; voter += BLOCK) {
        i64 total = 0;
        for (int other = 0; other < voter_count; ++other)
            total += to_fixed(compute_support(other, voter));
        totals[voter] = total;
    }
    for (int first_decided = 0; first_decided < voter_count;) {
        i64 key = -1;
        for (int voter = threadIdx.x; voter < voter_count; voter += BLOCK)
            if (totals[voter] >= 0) key = max(key, (totals[voter] + 1) * MAX_VOTERS - 1 - voter);
        int leader = MAX_VOTERS - 1 - block_reduce(key, Larger()) % MAX_VOTERS;

        float sums[5] = {};
        for (int voter = threadIdx.x; voter < voter_count; voter += BLOCK) {
            if (totals[voter] < 0) continue;
            float weight = compute_support(leader, voter) + (voter == leader) * 1e-6f;
            Box vote = voters[voter];
            float terms[5] = {vote.left, vote.top, vote.right, vote.bottom, 1};
            for (int k = 0; k < 5; ++k) sums[k] += weight * terms[k];
        }
        for (int k = 0; k < 5; ++k) sums[k] = block_reduce(sums[k], Sum());
        Box box = {sums[0] / sums[4], sums[1] / sums[4], sums[2] / sums[4], sums[3] / sums[4]};

        constexpr int OVERLAP = 1 << 16;  // one sum counts both supporters and overlapping boxes
        int tally = 0;
        for (int voter = threadIdx.x; voter < voter_count; voter += BLOCK) {
            bool is_supporter = totals[voter] >= 0 && compute_iou(box, voters[voter]) > agreement_iou;
            tally += is_supporter;
            if (is_supporter || voter == leader) {
                totals[voter] = -1;
                decided[atomicAdd(&decided_count, 1)] = voter;
            }
        }
        for (int other = threadIdx.x; other < box_count; other += BLOCK)
            tally += OVERLAP * (compute_iou(box, boxes[other]) > max_object_iou);
        tally = block_reduce(tally, Sum());
        int last_decided = decided_count;
        for (int voter = threadIdx.x; voter < voter_count; voter += BLOCK) {
            i64 total = totals[voter];
            for (int k = first_decided; k < last_decided && total > 0; ++k)
                total -= to_fixed(compute_support(decided[k], voter));
            if (totals[voter] >= 0) totals[voter] = max(total, 0LL);
        }
        first_decided = last_decided;

        float stop_probability = 0;
        for (int k = 0; k < min(box_count + 1, count_classes - 1); ++k) stop_probability += counts[k];
        float voter_area = 1e4f * area / pixel_count / voter_count;
        float fill = tally % OVERLAP * voter_area / fmaxf(compute_area(box), 1e-6f);
        bool is_filled = required_count || fill >= min_fill * (1 + count_penalty * stop_probability);
        if (box_count == 0 || (is_filled && tally < OVERLAP)) {
            if (threadIdx.x == 0) {
                boxes[box_count] = ((Box*)elected)[box_count] = box;
                is_occupied[get_component(ranks, roots[voter_pixels[leader]])] = 1;
            }
            if (++box_count == required_count) break;
        }
    }
    if (threadIdx.x == 0) *elected_count = box_count;
    int sum_count = (ranks[pixel_count - 1] >> 32) * box_count;
    for (int index = threadIdx.x; index < sum_count; index += BLOCK) iou_sums[index] = 0;
}

// Each pixel of a large component takes the box that its vote overlaps most; the others get -1.
extern "C" __global__ void choose_boxes(const float* votes, const int* roots, const i64* flags,
                                        const i64* ranks, int pixel_count, const float* elected,
                                        const int* elected_count, const u8* is_occupied,
                                        int* choices, u64* iou_sums) {
    int pixel = thread_index();
    if (pixel >= pixel_count) return;
    int choice = -1;
    if (flags[pixel]) {
        Box vote = read_vote(votes, pixel_count, pixel);
        int component = get_component(ranks, roots[pixel]), box_count = *elected_count;
        float best = 0;
        for (int index = 0; index < box_count; ++index) {
            float iou = compute_iou(((const Box*)elected)[index], vote);
            if (index == 0 || iou > best) best = iou, choice = index;
            if (!is_occupied[component] && iou > 0)
                atomicAdd(iou_sums + component * box_count + index, (u64)to_fixed(iou));
        }
    }
    choices[pixel] = choice;
}

// A component with no object of its own joins one only if it agrees; otherwise it stands alone.
extern "C" __global__ void separate_components(const int* roots, const int* areas,
                                               const i64* ranks, int pixel_count,
                                               const int* elected_count, const u8* is_occupied,
                                               const u64* iou_sums, float min_join_iou,
                                               int* choices, int* is_used) {
    int pixel = thread_index();
    if (pixel >= pixel_count || choices[pixel] < 0) return;
    int component = get_component(ranks, roots[pixel]), box_count = *elected_count;
    if (!is_occupied[component]) {
        u64 best = 0;
        for (int index = 0; index < box_count; ++index)
            best = max(best, iou_sums[component * box_count + index]);
        if (best / UNIT < min_join_iou * areas[roots[pixel]]) choices[pixel] = box_count + component;
    }
    is_used[choices[pixel]] = 1;
}

// `used_ranks` is the cumulative sum of `is_used`.
extern "C" __global__ void renumber_labels(const int* used_ranks, int pixel_count, int* labels) {
    int pixel = thread_index();
    if (pixel < pixel_count && labels[pixel] >= 0) labels[pixel] = used_ranks[labels[pixel]] - 1;
}

// Left and top are measured from the opposite edges, so that all bounds are maxima from zero.
struct LabelSums { u64 area, saliency, iou, left, top, right, bottom; };

extern "C" __global__ void measure_labels(const int* labels, const float* saliency, int height,
                                          int width, LabelSums* sums) {
    visit_runs(labels, height, width, [=](int label, int y, int start, int stop) {
        if (label < 0) return;
        u64 total = 0;
        for (int x = start; x < stop; ++x) total += to_fixed(saliency[y * width + x]);
        atomicAdd(&sums[label].area, (u64)(stop - start));
        atomicAdd(&sums[label].saliency, total);
        // Only a run on the label's edge can extend its bounds.
        const int* row = labels + y * width;
        if (start == 0 || row[start - 1] != label) atomicMax(&sums[label].left, (u64)(width - start));
        if (stop == width || row[stop] != label) atomicMax(&sums[label].right, (u64)stop);
        if (y == 0 || row[start - width] != label) atomicMax(&sums[label].top, (u64)(height - y));
        if (y + 1 == height || row[start + width] != label) atomicMax(&sums[label].bottom, (u64)y + 1);
    });
}

extern "C" __global__ void measure_agreement(const int* labels, const float* votes, int height,
                                             int width, LabelSums* sums) {
    visit_runs(labels, height, width, [=](int label, int y, int start, int stop) {
        if (label < 0) return;
        LabelSums& own = sums[label];
        Box box = {100.f * (width - own.left) / width, 100.f * (height - own.top) / height,
                   100.f * own.right / width, 100.f * own.bottom / height};
        u64 total = 0;
        for (int x = start; x < stop; ++x)
            total += to_fixed(compute_iou(box, read_vote(votes, height * width, y * width + x)));
        atomicAdd(&own.iou, total);
    });
}

extern "C" __global__ void compute_scores(const LabelSums* sums, int label_capacity, int has_votes,
                                          float* scores) {
    int label = thread_index();
    if (label >= label_capacity) return;
    float scale = 1 / (UNIT * max(sums[label].area, 1ULL));
    scores[label] = sums[label].saliency * scale * (has_votes ? sqrtf(sums[label].iou * scale) : 1);
}
