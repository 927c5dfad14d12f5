constexpr int ONE = 2048;  // fixed point, rounded at the same steps as on the CPU

struct Neighbours { int first, second, weight; };

// The two source pixels around a target pixel's centre, and the second's weight.
__device__ Neighbours find_neighbours(int index, int source, double scale) {
    float position = __dmul_rn(index + 0.5, scale) - 0.5;  // never a fused multiply-add
    int first = floorf(position);
    return {max(first, 0), min(first + 1, source - 1), (int)rintf((position - first) * ONE)};
}

struct Colour { int channels[3]; };

__device__ int round_to_byte(float value) { return rintf(fminf(fmaxf(value, 0.f), 255.f)); }

// Each chroma sample covers 2x2 pixels, as in FFmpeg's conversion on the CPU.
__device__ Colour read_pixel(const Frame& frame, int y, int x) {
    const u8* pixel = frame.pixels + y * frame.row_stride + x * frame.column_stride;
    if (!frame.chroma)
        return {{pixel[0], pixel[frame.channel_stride], pixel[2 * frame.channel_stride]}};
    const u8* chroma = frame.chroma + y / 2 * frame.chroma_row_stride + x / 2 * 2;
    float luma = (*pixel - frame.luma_offset) * frame.luma_gain;
    float u = chroma[0] - 128, v = chroma[1] - 128;
    return {{round_to_byte(luma + frame.red_v * v),
             round_to_byte(luma + frame.green_u * u + frame.green_v * v),
             round_to_byte(luma + frame.blue_u * u)}};
}

__device__ Colour sample_bilinear(const Frame& frame, Neighbours down, Neighbours across) {
    Colour colour = {{2, 2, 2}};
    for (int side = 0; side < 2; ++side) {
        int y = side ? down.second : down.first, weight = side ? down.weight : ONE - down.weight;
        Colour first = read_pixel(frame, y, across.first);
        Colour second = read_pixel(frame, y, across.second);
        for (int c = 0; c < 3; ++c) {
            int sum = first.channels[c] * (ONE - across.weight) + second.channels[c] * across.weight;
            colour.channels[c] += (sum >> 4) * weight >> 16;
        }
    }
    for (int c = 0; c < 3; ++c) colour.channels[c] >>= 2;
    return colour;
}

// One thread for each pixel of the output; blockIdx.y is the frame.
extern "C" __global__ void resize_frames(const Frame* frames, u8* out, int planes, int out_rows,
                                         int out_columns) {
    int pixel_count = out_rows * out_columns, pixel = thread_index();
    if (pixel >= pixel_count) return;
    const Frame frame = frames[blockIdx.y];
    int x = pixel % out_columns - frame.left, y = pixel / out_columns - frame.top;
    int sums[3] = {frame.pad_value, frame.pad_value, frame.pad_value};
    if (x >= 0 && x < frame.placed_width && y >= 0 && y < frame.placed_height) {
        double scale_x = (double)frame.pixel_columns / (frame.placed_width * frame.column_samples);
        double scale_y = (double)frame.pixel_rows / (frame.placed_height * frame.row_samples);
        int sample_count = frame.row_samples * frame.column_samples;
        sums[0] = sums[1] = sums[2] = sample_count / 2;
        for (int i = 0; i < frame.row_samples; ++i) {
            Neighbours down = find_neighbours(y * frame.row_samples + i, frame.pixel_rows, scale_y);
            for (int j = 0; j < frame.column_samples; ++j) {
                Neighbours across =
                    find_neighbours(x * frame.column_samples + j, frame.pixel_columns, scale_x);
                Colour colour = sample_bilinear(frame, down, across);
                int* rgb = colour.channels;
                if (planes == 1) rgb[0] = (77 * rgb[0] + 150 * rgb[1] + 29 * rgb[2] + 128) >> 8;
                for (int c = 0; c < 3; ++c) sums[c] += rgb[c];
            }
        }
        for (int c = 0; c < 3; ++c) sums[c] /= sample_count;
    }
    out += (i64)blockIdx.y * planes * pixel_count + pixel;
    for (int plane = 0; plane < 3; ++plane)
        if (plane < planes) out[plane * pixel_count] = sums[plane];
}
