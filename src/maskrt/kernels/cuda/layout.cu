// False if the box has no area inside the frame. NaN fails the last comparison.
__device__ bool lay_out_axis(Row& row, int axis, const float* box, int offset, int placed_size,
                             int canvas_size, int source_size, int cell_count, bool spans_input) {
    for (int side = axis; side < 4; side += 2) {
        double fraction = ((double)box[side] - offset) / placed_size;
        row.box[side] = (fraction < 0 ? 0 : fraction > 1 ? 1 : fraction) * source_size;
        row.unit_box[side] = fminf(fmaxf(box[side], offset), offset + placed_size) / canvas_size;
    }
    if (!(row.box[axis + 2] > row.box[axis])) return false;
    set_window(row, axis, row.box[axis], row.box[axis + 2], source_size);
    double scale = (double)source_size / placed_size;
    if (spans_input)
        set_sampling(row, axis, -offset * scale, (canvas_size - offset) * scale, cell_count);
    else
        set_sampling(row, axis, row.box[axis], row.box[axis + 2], cell_count);
    return true;
}

// One block, since each image's words follow the previous image's. With no masks, shape_rows is 0.
extern "C" __global__ void lay_out_boxes(const Frame* frames, const Options* options,
                                         int image_count, int canvas_height, int canvas_width,
                                         int shape_rows, int shape_columns, int spans_input,
                                         const float* boxes, const float* scores,
                                         const int* class_ids, const int* indices,
                                         const int* counts, int row_capacity, Table* tables,
                                         int table_bytes) {
    // One prefix sum serves rows, rows with masks, and words. Each count is at most BLOCK.
    constexpr int COUNT_BITS = 10, COUNT_MASK = (1 << COUNT_BITS) - 1;
    i64 word_stop = 0;
    for (int image = 0; image < image_count; ++image) {
        const Frame frame = frames[image];
        Table* table = get_table(tables, table_bytes, image);
        int kept_count = frame.height ? counts[image] : 0, count = 0, mask_count = 0;
        i64 word_start = word_stop;
        for (int first = 0; first < kept_count; first += BLOCK) {
            int index = first + threadIdx.x, source = image * row_capacity + index;
            Row row;
            bool is_valid = index < kept_count &&
                lay_out_axis(row, 0, boxes + 4 * source, frame.left, frame.placed_width,
                             canvas_width, frame.width, shape_columns, spans_input) &&
                lay_out_axis(row, 1, boxes + 4 * source, frame.top, frame.placed_height,
                             canvas_height, frame.height, shape_rows, spans_input);
            bool has_mask = is_valid && shape_rows && scores[source] > options[image].conf;
            i64 word_count = has_mask ? count_words(row.window) : 0, total;
            i64 fields = (word_count << COUNT_BITS | has_mask) << COUNT_BITS | is_valid;
            i64 prefix = block_prefix_sum(fields, total);
            if (is_valid) {
                row.score = scores[source];
                row.class_id = class_ids[source];
                row.source_index = indices[source];
                row.word_start = word_stop + (prefix >> 2 * COUNT_BITS);
                row.word_stop = row.word_start + word_count;
                get_rows(table)[count + (prefix & COUNT_MASK)] = row;
            }
            word_stop += total >> 2 * COUNT_BITS;
            mask_count += total >> COUNT_BITS & COUNT_MASK;
            count += total & COUNT_MASK;
        }
        if (threadIdx.x == 0) *table = {count, 0, word_start, word_stop, mask_count};
    }
}

// One block for each image. Rows past the table's mask_count become zeros.
extern "C" __global__ void select_rows(Table* tables, int table_bytes, int block_rows,
                                       float* unit_boxes, int* class_ids, int* indices) {
    Table* table = get_table(tables, table_bytes, blockIdx.x);
    int first = table->next_row;
    for (int offset = threadIdx.x; offset < block_rows; offset += BLOCK) {
        Row row = {};
        if (first + offset < table->mask_count) row = get_rows(table)[first + offset];
        int target = blockIdx.x * block_rows + offset;
        for (int side = 0; side < 4; ++side) unit_boxes[4 * target + side] = row.unit_box[side];
        class_ids[target] = row.class_id;
        indices[target] = row.source_index;
    }
    __syncthreads();
    if (threadIdx.x == 0) table->next_row = first + block_rows;
}
