// Either pointer may be pinned host memory.
extern "C" __global__ void copy_words(const u32* source, int word_count, u32* target) {
    int index = thread_index();
    if (index < word_count) target[index] = source[index];
}

// One block for each table. `target` is pinned host memory.
extern "C" __global__ void copy_tables(const Table* tables, int table_bytes, Table* target) {
    const Table* table = get_table(tables, table_bytes, blockIdx.x);
    u32* target_words = (u32*)get_table(target, table_bytes, blockIdx.x);
    int word_count = (sizeof(Table) + table->count * sizeof(Row)) / sizeof(u32);
    for (int index = threadIdx.x; index < word_count; index += BLOCK)
        target_words[index] = ((const u32*)table)[index];
}

// A CUDA event that is recorded inside a captured graph cannot be timed; this can.
extern "C" __global__ void write_timestamp(u64* timestamps, int index) {
    u64 nanoseconds;
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
#else
    nanoseconds = read_host_clock();
#endif
    if (threadIdx.x == 0) timestamps[index] = nanoseconds;
}
