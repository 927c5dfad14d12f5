constexpr int MAX_CLUSTERS = 32;
constexpr int MAX_ITERATIONS = 100;

template <typename T>
__device__ T squared_distance(const T* a, const T* b, int length) {
    T total = 0;
    for (int i = 0; i < length; ++i) total += (a[i] - b[i]) * (a[i] - b[i]);
    return total;
}

// One thread for each pair of nodes.
extern "C" __global__ void compute_affinity(const float* means, int nodes, int channels,
                                            const float* positions, const u8* active,
                                            float variance, float falloff, float* weights) {
    int pair = thread_index(), i = pair / nodes, j = pair % nodes;
    if (i >= nodes || !active[i] || !active[j]) return;
    float feature_distance =
        sqrtf(squared_distance(means + (i64)i * channels, means + (i64)j * channels, channels));
    float spatial_distance = sqrtf(squared_distance(positions + 2 * i, positions + 2 * j, 2));
    weights[pair] = expf(-feature_distance / variance) / (1 + falloff * spatial_distance);
}

// Lists the active nodes. Every thread gets their count.
__device__ int list_nodes(const u8* active, int padded_count, int* nodes) {
    int n = 0;
    if (threadIdx.x == 0)
        for (int node = 0; node < padded_count; ++node)
            if (active[node]) nodes[n++] = node;
    return block_reduce(n, Sum());
}

// Thread t accesses entries t, t + BLOCK, ... of every vector, so they need no barrier.
#define FOR_THREAD_ENTRIES(i, start, stop)            \
    for (int i = threadIdx.x; i < (stop); i += BLOCK) \
        if (i >= (start))

__device__ double dot_product(const double* a, const double* b, int start, int stop) {
    double part = 0;
    FOR_THREAD_ENTRIES(i, start, stop) part += a[i] * b[i];
    return block_reduce(part, Sum());
}

// Householder reduction of the symmetric n×n `a` to tridiagonal form. Row k receives the k-th
// reflector, with a squared norm of 2. Each thread takes whole columns, so accesses coalesce.
__device__ void reduce_to_tridiagonal(double* a, int n, double* diagonal, double* off_diagonal,
                                      double* w) {
    for (int k = 0; k < n; ++k) {
        double* v = a + (i64)k * n;
        double squared = dot_product(v, v, k + 1, n), first = k + 1 < n ? v[k + 1] : 0;
        double length = first > 0 ? -sqrt(squared) : sqrt(squared);
        double scale = squared > 1e-200 ? 1 / sqrt(squared - first * length) : 0;
        __syncthreads();
        if (threadIdx.x == 0) diagonal[k] = v[k], off_diagonal[k] = length;
        FOR_THREAD_ENTRIES(i, k + 1, n) v[i] = (v[i] - (i == k + 1 ? length : 0)) * scale;
        __syncthreads();
        FOR_THREAD_ENTRIES(i, k + 1, n) {
            double total = 0;
            for (int j = k + 1; j < n; ++j) total += a[(i64)j * n + i] * v[j];
            w[i] = total;
        }
        double half = dot_product(v, w, k + 1, n) / 2;
        FOR_THREAD_ENTRIES(i, k + 1, n) w[i] -= half * v[i];
        __syncthreads();
        FOR_THREAD_ENTRIES(i, k + 1, n)
            for (int j = k + 1; j < n; ++j) a[(i64)j * n + i] -= v[j] * w[i] + w[j] * v[i];
    }
    __syncthreads();
}

// The next pivot of the tridiagonal matrix minus `shift`, clamped away from zero.
__device__ double compute_pivot(double diagonal, double off_diagonal, double previous,
                                double shift) {
    double value = diagonal - shift - off_diagonal * off_diagonal / previous;
    return fabs(value) < 1e-30 ? -1e-30 : value;
}

// The eigenvalue of index `rank`, by multisection. Each thread tests one point of the interval and
// counts the eigenvalues below it from the pivots' signs. A Laplacian's lie in 0..2.
__device__ double find_eigenvalue(const double* diagonal, const double* off_diagonal, int n,
                                  int rank) {
    double low = -0.001, step = 2.002;
    for (int iteration = 0; iteration < 5; ++iteration) {
        step /= BLOCK + 1;
        double value = 1;
        int below_count = 0;
        for (int i = 0; i < n; ++i) {
            value = compute_pivot(diagonal[i], i ? off_diagonal[i - 1] : 0, value,
                                  low + (threadIdx.x + 1) * step);
            below_count += value < 0;
        }
        low += step * block_reduce((int)(below_count <= rank), Sum());
    }
    return low + step / 2;
}

// Solves (T - shift) x = x in place.
__device__ void solve_tridiagonal(const double* diagonal, const double* off_diagonal, int n,
                                  double shift, double* pivots, double* x) {
    pivots[0] = compute_pivot(diagonal[0], 0, 1, shift);
    for (int i = 1; i < n; ++i) {
        pivots[i] = compute_pivot(diagonal[i], off_diagonal[i - 1], pivots[i - 1], shift);
        x[i] -= off_diagonal[i - 1] / pivots[i - 1] * x[i - 1];
    }
    x[n - 1] /= pivots[n - 1];
    for (int i = n - 2; i >= 0; --i) x[i] = (x[i] - off_diagonal[i] * x[i + 1]) / pivots[i];
}

// One block computes `count` eigenvectors of a small Laplacian: tridiagonal reduction,
// multisection, inverse iteration and back-transformation.
// `scratch` has padded_count × (padded_count + 3 + 2 count) elements.
extern "C" __global__ void compute_eigenvectors(const double* matrix, const u8* active,
                                                int padded_count, int count, int* nodes,
                                                double* scratch, double* values, double* vectors) {
    int n = list_nodes(active, padded_count, nodes), vector_count = min(count, n);
    double *a = scratch, *diagonal = a + (i64)n * n, *off_diagonal = diagonal + n,
           *w = off_diagonal + n;
    double *reduced = w + n, *pivots = reduced + vector_count * n;
    FOR_THREAD_ENTRIES(i, 0, n)
        for (int j = 0; j < n; ++j)
            a[(i64)j * n + i] = matrix[(i64)nodes[j] * padded_count + nodes[i]];
    reduce_to_tridiagonal(a, n, diagonal, off_diagonal, w);
    for (int k = 0; k < vector_count; ++k) {
        double value = find_eigenvalue(diagonal, off_diagonal, n, k);
        if (threadIdx.x == 0) values[k] = value;
        // Pseudorandom initial vectors, so that a repeated eigenvalue yields independent vectors.
        FOR_THREAD_ENTRIES(i, 0, n) {
            u64 hash = (k * n + i + 1) * 0x9E3779B97F4A7C15ULL;
            reduced[k * n + i] =
                ((hash ^ hash >> 32) * 0xD6E8FEB86659FD93ULL >> 40) / 16777216.0 - 0.5;
        }
    }
    for (int iteration = 0; iteration < 3; ++iteration) {
        __syncthreads();
        int thread = threadIdx.x;
        // The shift is slightly off, so that a repeated eigenvalue's vectors grow at the same rate.
        if (thread < vector_count)
            solve_tridiagonal(diagonal, off_diagonal, n, values[thread] - 1e-10,
                              pivots + thread * n, reduced + thread * n);
        __syncthreads();
        for (int k = 0; k < vector_count; ++k) {
            double* x = reduced + k * n;
            for (const double* earlier = reduced; earlier < x; earlier += n) {
                double projection = dot_product(x, earlier, 0, n);
                FOR_THREAD_ENTRIES(i, 0, n) x[i] -= projection * earlier[i];
            }
            double length = sqrt(dot_product(x, x, 0, n));
            FOR_THREAD_ENTRIES(i, 0, n) x[i] /= length;
        }
    }
    for (int k = 0; k < vector_count; ++k) {
        double* x = reduced + k * n;
        for (int row = n - 2; row >= 0; --row) {
            const double* v = a + (i64)row * n;
            double projection = dot_product(x, v, row + 1, n);
            FOR_THREAD_ENTRIES(i, row + 1, n) x[i] -= projection * v[i];
        }
        FOR_THREAD_ENTRIES(i, 0, n) vectors[nodes[i] * count + k] = x[i];
    }
}

// One block. `centres` has a capacity of MAX_CLUSTERS points.
extern "C" __global__ void run_kmeans(const double* points, int padded_count, int axis_count,
                                      const double* order_by, const u8* active,
                                      const int* cluster_count, int* nodes, double* centres,
                                      int* labels) {
    int n = list_nodes(active, padded_count, nodes),
        count = min(min(*cluster_count, MAX_CLUSTERS), n);
    FOR_THREAD_ENTRIES(i, 0, n) {
        int rank = 0;
        double sort_key = order_by[nodes[i]];
        for (int j = 0; j < n; ++j)
            rank += order_by[nodes[j]] < sort_key || (order_by[nodes[j]] == sort_key && j < i);
        for (int cluster = 0; cluster < count; ++cluster)
            if (rank == (2 * cluster + 1) * n / (2 * count))
                for (int axis = 0; axis < axis_count; ++axis)
                    centres[cluster * axis_count + axis] =
                        points[(i64)nodes[i] * axis_count + axis];
    }
    for (int iteration = 0; iteration < MAX_ITERATIONS; ++iteration) {
        __syncthreads();
        int has_changed = 0, furthest = -1;
        double max_distance = 1e-18;
        FOR_THREAD_ENTRIES(i, 0, n) {
            int node = nodes[i], label = 0;
            double min_distance = 1e308;
            for (int cluster = 0; cluster < count; ++cluster) {
                double distance = squared_distance(points + (i64)node * axis_count,
                                                   centres + cluster * axis_count, axis_count);
                if (distance < min_distance) label = cluster, min_distance = distance;
            }
            if (min_distance > max_distance) max_distance = min_distance, furthest = node;
            has_changed |= labels[node] != label;
            labels[node] = label;
        }
        bool has_max = block_reduce(max_distance, Larger()) == max_distance && furthest >= 0;
        furthest = padded_count - block_reduce(has_max ? padded_count - furthest : 0, Larger());
        for (int cluster = 0; cluster < count; ++cluster) {
            int size = 0;
            FOR_THREAD_ENTRIES(i, 0, n) size += labels[nodes[i]] == cluster;
            size = block_reduce(size, Sum());
            if (size == 0 && furthest == padded_count) continue;
            FOR_THREAD_ENTRIES(axis, 0, axis_count) {
                double total = 0;
                for (int i = 0; i < n; ++i)
                    if (labels[nodes[i]] == cluster)
                        total += points[(i64)nodes[i] * axis_count + axis];
                centres[cluster * axis_count + axis] =
                    size ? total / size : points[(i64)furthest * axis_count + axis];
            }
            if (size == 0)
                furthest = padded_count, has_changed = 1;  // one reinitialisation per iteration
        }
        if (!block_reduce(has_changed, Larger())) break;
    }
}
