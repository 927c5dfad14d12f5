// Prepended to every .cu file. Blocks are one-dimensional, of BLOCK threads.

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP = 32;

__device__ inline i64 thread_index() { return (i64)blockIdx.x * BLOCK + threadIdx.x; }

// Reduces one value per thread of the block in a fixed order. Every thread gets the result.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
    __shared__ T partial[BLOCK / WARP];
    for (int step = WARP / 2; step > 0; step /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, step));
    __syncthreads();  // the last call's readers are done with `partial`
    if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < BLOCK / WARP; ++warp) value = combine(value, partial[warp]);
    return value;
}

// The sum of the values of the block's earlier threads. `total` receives the sum of all.
__device__ inline i64 block_prefix_sum(i64 value, i64& total) {
    __shared__ i64 warp_totals[BLOCK / WARP];
    i64 prefix = 0;
    for (int step = 1; step < WARP; step *= 2) {
        i64 other = __shfl_xor_sync(0xffffffffu, value, step);
        if (threadIdx.x & step) prefix += other;
        value += other;
    }
    __syncthreads();  // the last call's readers are done with `warp_totals`
    if (threadIdx.x % WARP == 0) warp_totals[threadIdx.x / WARP] = value;
    __syncthreads();
    total = 0;
    for (int warp = 0; warp < BLOCK / WARP; ++warp) {
        if (warp < threadIdx.x / WARP) prefix += warp_totals[warp];
        total += warp_totals[warp];
    }
    return prefix;
}

struct Larger {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a + b; }
};
