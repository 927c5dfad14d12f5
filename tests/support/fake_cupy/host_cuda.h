// Runs CUDA kernels on the CPU, for tests. In a kernel with barriers, each thread of a block is a
// fibre that yields at a barrier, so shared memory and shuffles behave as on a GPU. The threads of
// any other kernel run in a plain loop. Data races are not detected.
#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define CONTEXT_SWITCH __attribute__((noinline, no_sanitize("address", "undefined")))

using std::max;
using std::min;

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, gridDim;

namespace host {

struct Barrier { int thread_count, waiting_count, generation; };
static Barrier block, warps[BLOCK / 32];
static void *scheduler[5], *fibres[BLOCK][5];
static bool finished[BLOCK];
static long event_count;
static void (*run_thread)(void**);  // null unless the current kernel uses fibres
static void** thread_arguments;

// swapcontext would make a system call at every switch.
CONTEXT_SWITCH static void restore_context(void** to) { __builtin_longjmp(to, 1); }
CONTEXT_SWITCH static void switch_context(void** from, void** to) { if (!__builtin_setjmp(from)) restore_context(to); }
static void yield_to_scheduler() { switch_context(fibres[threadIdx.x], scheduler); }

static void release_if_full(Barrier& barrier) {
    ++event_count;
    if (barrier.waiting_count == barrier.thread_count) barrier.waiting_count = 0, ++barrier.generation;
}

static void wait_at_barrier(Barrier& barrier) {
    if (!run_thread) fputs("barrier in a kernel that was classified as barrier-free\n", stderr), abort();
    int generation = barrier.generation;
    ++barrier.waiting_count;
    release_if_full(barrier);
    while (barrier.generation == generation) yield_to_scheduler();
}

static void run_fibre() {
    for (;;) {
        yield_to_scheduler();
        run_thread(thread_arguments);
        finished[threadIdx.x] = true;
        for (Barrier* barrier : {&block, &warps[threadIdx.x / 32]}) {
            --barrier->thread_count;
            release_if_full(*barrier);
        }
    }
}

CONTEXT_SWITCH static void start_fibre() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_size = 1 << 17;
    context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size);
    makecontext(&context, run_fibre, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void schedule_fibres() {
    static bool has_fibres;
    if (!std::exchange(has_fibres, true))
        for (threadIdx.x = 0; threadIdx.x < BLOCK; ++threadIdx.x) start_fibre();
    block = {BLOCK, 0, 0};
    std::fill(warps, warps + BLOCK / 32, Barrier{32, 0, 0});
    std::fill(finished, finished + BLOCK, false);
    while (block.thread_count) {
        long previous_count = event_count;
        for (unsigned i = 0; i < BLOCK; ++i) {
            // Alternate the order, so that code which relies on one is more likely to fail.
            threadIdx.x = previous_count % 2 ? BLOCK - 1 - i : i;
            if (!finished[threadIdx.x]) switch_context(scheduler, fibres[threadIdx.x]);
        }
        if (event_count == previous_count) fputs("deadlock at a barrier\n", stderr), abort();
    }
}

template <typename T> T decode_argument(void* data) {
    if constexpr (std::is_pointer_v<T>) return static_cast<T>(data);
    else return *static_cast<T*>(data);
}

template <auto kernel, bool has_barriers, typename... T, size_t... I>
void run_block(void (*)(T...), void** data, std::index_sequence<I...>) {
    if constexpr (has_barriers) {
        run_thread = [](void** data) { kernel(decode_argument<T>(data[I])...); };
        thread_arguments = data;
        schedule_fibres();
    } else {
        run_thread = nullptr;
        static bool is_reversed;  // alternates, as in `schedule_fibres`
        is_reversed = !is_reversed;
        [](T... arguments) {
            for (unsigned i = 0; i < BLOCK; ++i) {
                threadIdx.x = is_reversed ? BLOCK - 1 - i : i;
                kernel(arguments...);
            }
        }(decode_argument<T>(data[I])...);
    }
}

template <typename... T> auto index_parameters(void (*)(T...)) { return std::index_sequence_for<T...>(); }

template <auto kernel, bool has_barriers> void run_grid(void** data) {
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
            run_block<kernel, has_barriers>(kernel, data, index_parameters(kernel));
}

static int64_t read_int64() {
    int64_t value;
    if (fread(&value, 8, 1, stdin) != 1) exit(0);
    return value;
}

struct Buffer { void* data; size_t size; };

// Reuses a buffer of the previous launch, since a new one costs page faults and shadow updates.
static void* take_buffer(std::vector<Buffer>& spares, size_t size) {
    for (Buffer& spare : spares)
        if (spare.data && spare.size == size) return std::exchange(spare.data, nullptr);
    return malloc(size);
}

// Serves launches from standard input. Each argument gets an allocation of exactly its size, so
// AddressSanitizer sees any access past it. Buffers that a struct points to follow the arguments.
static int serve_launches(std::vector<void (*)(void**)> launchers) {
    std::vector<Buffer> spares;
    for (;;) {
        auto launcher = launchers[read_int64()];
        gridDim.x = read_int64(), gridDim.y = read_int64();
        std::vector<void*> data(read_int64());
        std::vector<size_t> output_sizes;
        std::vector<Buffer> buffers;
        for (void*& item : data) {
            size_t size = read_int64();
            output_sizes.push_back(read_int64() ? size : 0);
            item = take_buffer(spares, size);
            buffers.push_back({item, size});
            if (fread(item, 1, size, stdin) != size) abort();
        }
        for (int64_t pointer_count = read_int64(); pointer_count > 0; --pointer_count) {
            char* field = static_cast<char*>(data[read_int64()]);
            field += read_int64();
            char* target = static_cast<char*>(data[read_int64()]);
            target += read_int64();
            memcpy(field, &target, sizeof target);
        }
        launcher(data.data());
        for (size_t i = 0; i < data.size(); ++i) fwrite(data[i], 1, output_sizes[i], stdout);
        for (Buffer& spare : std::exchange(spares, buffers)) free(spare.data);
        putchar('.'), fflush(stdout);
    }
}

}  // namespace host

inline void __syncthreads() { host::wait_at_barrier(host::block); }

template <typename T> T __shfl_xor_sync(unsigned, T value, int xor_mask) {
    static T exchanged[BLOCK];
    exchanged[threadIdx.x] = value;
    host::wait_at_barrier(host::warps[threadIdx.x / 32]);
    value = exchanged[threadIdx.x ^ xor_mask];
    host::wait_at_barrier(host::warps[threadIdx.x / 32]);
    return value;
}

template <typename T> T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }
template <typename T> T atomicMin(T* address, T value) { return std::exchange(*address, min(*address, value)); }
template <typename T> T atomicMax(T* address, T value) { return std::exchange(*address, max(*address, value)); }
template <typename T> T atomicCAS(T* address, T expected, T value) { return *address == expected ? std::exchange(*address, value) : *address; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned value) { return __builtin_bit_cast(float, value); }
inline uint64_t read_host_clock() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }
inline double __dmul_rn(double a, double b) { volatile double product = a * b; return product; }
