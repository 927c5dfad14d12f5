// The steps of maskrt.kernels.cpu.outlines. A label's margin is stored only where it is the best,
// and is otherwise computed when it is read, so memory does not grow with the number of labels.

constexpr int RADIUS = 2;

// One block. `label_rows` receives each label's row in the table, or -1.
extern "C" __global__ void rank_labels(const float* scores, int label_capacity,
                                       const Options* options, const Frame* frames, int image,
                                       int row_capacity, Table* tables, int table_bytes,
                                       int* label_rows) {
    Table* table = get_table(tables, table_bytes, image);
    float conf = options[image].conf;
    int label_count = 0, count = 0;
    for (int label = threadIdx.x; label < label_capacity; label += BLOCK)
        if (scores[label] > conf && frames[image].height) label_count = label + 1;
    label_count = block_reduce(label_count, Larger());
    for (int label = threadIdx.x; label < label_capacity; label += BLOCK) {
        label_rows[label] = -1;
        if (label >= label_count || !(scores[label] > conf)) continue;
        int rank = 0;
        for (int other = 0; other < label_count; ++other)
            rank += scores[other] > scores[label] || (scores[other] == scores[label] && other < label);
        if (rank >= min(row_capacity, options[image].max_instances)) continue;
        Row row = {};
        row.score = scores[label];
        row.source_index = label;
        get_rows(table)[rank] = row;
        label_rows[label] = rank;
        ++count;
    }
    count = block_reduce(count, Sum());
    if (threadIdx.x == 0) table->mask_count = table->count = count;
}

extern "C" __global__ void map_rows(const int* labels, int pixel_count, const int* label_rows,
                                    int* row_map) {
    int pixel = thread_index();
    if (pixel < pixel_count) row_map[pixel] = labels[pixel] < 0 ? -1 : label_rows[labels[pixel]];
}

struct RowMap {
    const int* rows;
    int height, width;
    const float* taps;

    // Calls `visit(row, weight)` for each pixel under the blur's window.
    template <typename Visit>
    __device__ void visit_window(int y, int x, Visit visit) const {
        for (int i = -RADIUS; i <= RADIUS; ++i)
            for (int j = -RADIUS; j <= RADIUS; ++j)
                if (y + i >= 0 && y + i < height && x + j >= 0 && x + j < width)
                    visit(rows[(y + i) * width + x + j], taps[i + RADIUS] * taps[j + RADIUS]);
    }

    __device__ float blur(int row, int y, int x) const {
        float total = 0;
        visit_window(y, x, [&](int other, float weight) { total += other == row ? weight : 0; });
        return total;
    }
};

// `second` is zero where the window holds one row alone.
struct Contest { int row; float best, second; };

// One thread for each pixel. Until `lay_out_rows`, a row's window holds its bounds on the map, with
// left and top measured from the opposite edges, so that all four are maxima from zero.
extern "C" __global__ void find_best_rows(const int* row_map, int height, int width,
                                          const float* taps, Table* tables, int table_bytes,
                                          int image, Contest* contests) {
    int pixel = thread_index(), y = pixel / width, x = pixel % width;
    if (y >= height) return;
    RowMap map = {row_map, height, width, taps};
    Contest contest = {-1, 0, 0};
    constexpr int NONE = 1 << 30;
    for (int row = -2;;) {  // the window's distinct rows, in rising order
        int next = NONE;
        map.visit_window(y, x, [&](int other, float) { if (other > row) next = min(next, other); });
        if ((row = next) == NONE) break;
        float weight = map.blur(row, y, x);
        contest.second = fmaxf(contest.second, fminf(contest.best, weight));
        if (weight > contest.best) contest.row = row, contest.best = weight;
    }
    contests[pixel] = contest;
    bool is_edge = contest.second > 0 || x == 0 || y == 0 || x == width - 1 || y == height - 1;
    if (is_edge && contest.row >= 0 && contest.best > contest.second) {
        int* bounds = get_rows(get_table(tables, table_bytes, image))[contest.row].window;
        int own[4] = {width - x, height - y, x + 1, y + 1};
        for (int side = 0; side < 4; ++side) atomicMax(bounds + side, own[side]);
    }
}

// One block. The image's words follow the previous image's.
extern "C" __global__ void lay_out_rows(const Frame* frames, int image, int height, int width,
                                        Table* tables, int table_bytes) {
    Table* table = get_table(tables, table_bytes, image);
    i64 word_start = image ? get_table(tables, table_bytes, image - 1)->word_stop : 0;
    i64 word_stop = word_start;
    for (int first = 0; first < table->count; first += BLOCK) {
        int index = first + threadIdx.x;
        Row* row = index < table->count ? get_rows(table) + index : nullptr;
        for (int axis = 0; row && axis < 2; ++axis) {
            int cell_count = axis ? height : width;
            int size = axis ? frames[image].height : frames[image].width;
            int stop = max(row->window[axis + 2], 1);
            int start = row->window[axis + 2] ? cell_count - row->window[axis] : 0;
            double scale = (double)size / cell_count;
            set_window(*row, axis, __dmul_rn(start - 1, scale), __dmul_rn(stop + 1, scale), size);
            set_sampling(*row, axis, 0, size, cell_count);
        }
        i64 word_count = row ? count_words(row->window) : 0, total;
        i64 prefix = block_prefix_sum(word_count, total);
        if (row) row->word_start = word_stop + prefix, row->word_stop = row->word_start + word_count;
        word_stop += total;
    }
    if (threadIdx.x == 0) table->word_start = word_start, table->word_stop = word_stop;
}

// The grid strides over the rows along y.
extern "C" __global__ void paste_outlines(const int* row_map, int height, int width,
                                          const float* taps, const Contest* contests,
                                          const Table* tables, int table_bytes, int image,
                                          const MaskBuffer* buffer) {
    const Table* table = get_table(tables, table_bytes, image);
    if (table->word_stop > buffer->capacity) return;
    RowMap map = {row_map, height, width, taps};
    for (int index = blockIdx.y; index < table->count; index += gridDim.y) {
        auto read_margin = [&](int y, int x) {
            Contest contest = contests[y * width + x];
            if (contest.row == index) return contest.best - contest.second;
            return (contest.second > 0 ? map.blur(index, y, x) : 0) - contest.best;
        };
        const Row& row = get_rows(table)[index];
        paste_mask(read_margin, height, width, row.sampling, row.window, buffer->words + row.word_start);
    }
}
