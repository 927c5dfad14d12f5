// u.D, with one thread for each cell of a shape; blockIdx.y is the mask.
extern "C" __global__ void combine_atoms(const float* coefficients, const float* atoms,
                                         int atom_count, int cell_count, float* shapes) {
    int mask = blockIdx.y, cell = thread_index();
    if (cell >= cell_count) return;
    float sum = 0;
#pragma unroll 16
    for (int k = 0; k < atom_count; ++k)
        sum += coefficients[mask * atom_count + k] * atoms[k * cell_count + cell];
    shapes[(i64)mask * cell_count + cell] = sum;
}

// Shapes are stored column by column; blockIdx.y is the mask.
__device__ void paste_shape(const float* shapes, int columns, int rows, const float* sampling,
                            const int* window, u32* words) {
    const float* shape = shapes + (i64)blockIdx.y * rows * columns;
    auto read_cell = [=](int y, int x) { return shape[x * rows + y]; };
    paste_mask(read_cell, rows, columns, sampling, window, words);
}

extern "C" __global__ void paste_shapes(const float* shapes, int columns, int rows,
                                        const float* sampling, const int* windows,
                                        const i64* offsets, u32* words) {
    int mask = blockIdx.y;
    paste_shape(shapes, columns, rows, sampling + 4 * mask, windows + 4 * mask,
                words + offsets[mask]);
}

// The masks of the `block_rows` rows that `select_rows` last took from each table.
extern "C" __global__ void paste_rows(const float* shapes, int columns, int rows,
                                      const Table* tables, int table_bytes, int block_rows,
                                      const MaskBuffer* buffer) {
    const Table* table = get_table(tables, table_bytes, blockIdx.y / block_rows);
    int index = table->next_row - block_rows + blockIdx.y % block_rows;
    if (index >= table->mask_count || table->word_stop > buffer->capacity) return;
    const Row& row = get_rows(table)[index];
    paste_shape(shapes, columns, rows, row.sampling, row.window, buffer->words + row.word_start);
}

// A segmenter's masks. Each image has `block_rows` values of blockIdx.y, which stride over its
// rows. A cell is computed when a pixel reads it, so only the cells under a box are. With a
// `prototype_count` of 0, `maps` has a map for each candidate and `coefficients` is not read.
extern "C" __global__ void paste_segmenter_rows(const float* coefficients, int prototype_count,
                                                const float* maps, int candidate_count, int rows,
                                                int columns, const Table* tables, int table_bytes,
                                                int block_rows, const MaskBuffer* buffer) {
    i64 image = blockIdx.y / block_rows, cell_count = rows * columns;
    const Table* table = get_table(tables, table_bytes, image);
    if (table->word_stop > buffer->capacity) return;
    for (int index = blockIdx.y % block_rows; index < table->mask_count; index += block_rows) {
        const Row& row = get_rows(table)[index];
        i64 candidate = row.source_index, first = image * prototype_count;
        auto read_cell = [=](int y, int x) {
            const float* cell = maps + y * columns + x;
            if (!prototype_count) return cell[(image * candidate_count + candidate) * cell_count];
            float sum = 0;
#pragma unroll 16
            for (int k = 0; k < prototype_count; ++k)
                sum += coefficients[(first + k) * candidate_count + candidate] *
                       cell[(first + k) * cell_count];
            return sum;
        };
        paste_mask(read_cell, rows, columns, row.sampling, row.window,
                   buffer->words + row.word_start);
    }
}
