// The structs of maskrt.kernels.batch and maskrt.kernels.cuda.batch.

// A frame of zero height pads a short batch.
struct Frame {
    const u8* pixels;  // RGB, or NV12's luma
    const u8* chroma;  // null for RGB
    i64 row_stride, column_stride, channel_stride, chroma_row_stride;
    int height, width;
    int pixel_rows, pixel_columns;  // of `pixels`; smaller than the above for a ReducedImage
    int left, top, placed_width, placed_height;  // in the network's input
    int row_samples, column_samples, pad_value;
    float luma_gain, luma_offset, red_v, green_u, green_v, blue_u;
};

struct Options {
    float conf, iou, min_score;  // scores from min_score to conf get no mask
    int max_instances;
    i64 class_count;       // the length of class_mask; higher classes are dropped
    const u8* class_mask;  // pinned host memory; null keeps every class
};

// Pinned host memory. Masks that do not fit are skipped, and the host repeats the step.
struct MaskBuffer {
    u32* words;
    i64 capacity;
};

struct Row {
    float box[4];
    int window[4];
    float unit_box[4], sampling[4], score;
    int class_id;
    i64 source_index, word_start, word_stop;
};

// The header of one image's rows, which follow it.
struct Table {
    int count, next_row;
    i64 word_start, word_stop, mask_count;
};

__device__ inline Table* get_table(const Table* tables, int table_bytes, int image) {
    return (Table*)((const u8*)tables + (i64)image * table_bytes);
}

__device__ inline Row* get_rows(const Table* table) { return (Row*)(table + 1); }
