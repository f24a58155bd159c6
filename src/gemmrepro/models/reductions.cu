// The sums of hashes.py and separation.py, each in one launch. Those files say what the figures mean.

typedef unsigned long long u64;
constexpr int WARP = 32;

template <typename T>
__device__ T sum_of_warp(T x) {
    for (int step = WARP / 2; step; step /= 2) x += __shfl_down_sync(~0u, x, step);
    return x;
}

// ---- Hashes

constexpr long long COLUMNS_OF_A_WARP = 1024;

__device__ u64 factor(u64 number) {
    u64 x = (number + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return (x ^ x >> 31) | 1;
}

// The bits of a NaN, but for the sign, are above those of `infinity`.
template <typename Word>
__device__ u64 sum_of_words(const Word* line, long long step, long long first, long long end, u64 seed, u64 infinity) {
    u64 total = 0;
#pragma unroll 4
    for (long long column = first; column < end; column += WARP) {
        long long word = line[column * step];
        if ((word & ~0ull >> (65 - 8 * sizeof(Word))) > infinity) word = -1;
        if (sizeof(Word) == 8) word ^= word >> 32 & 0xFFFFFFFFll;
        total += word * factor(seed + column);
    }
    return total;
}

extern "C" __global__ void hash(u64* total, const char* matrix, long long width, u64 infinity, long long rows,
                                long long columns, long long row_step, long long step, u64 row_seed, u64 seed) {
    const long long parts = (columns + COLUMNS_OF_A_WARP - 1) / COLUMNS_OF_A_WARP;
    const long long warps = gridDim.x * blockDim.x / WARP, lane = threadIdx.x % WARP;
    u64 own = 0;
    for (long long item = (blockIdx.x * blockDim.x + threadIdx.x) / WARP; item < rows * parts; item += warps) {
        const long long row = item / parts, start = item % parts * COLUMNS_OF_A_WARP;
        const long long first = start + lane, end = min(columns, start + COLUMNS_OF_A_WARP);
        const char* line = matrix + row * row_step * width;
        const u64 sum = width == 1   ? sum_of_words((const signed char*)line, step, first, end, seed, infinity)
                        : width == 2 ? sum_of_words((const short*)line, step, first, end, seed, infinity)
                        : width == 4 ? sum_of_words((const int*)line, step, first, end, seed, infinity)
                                     : sum_of_words((const long long*)line, step, first, end, seed, infinity);
        own += sum * factor(row_seed + row);
    }
    own = sum_of_warp(own);
    if (lane == 0) atomicAdd(total, own);
}

// ---- Separations

enum Format { BF16, FP16, FP32, FP64 };
enum Figure {
    LARGEST, ABSOLUTE, SQUARES, OWN_ABSOLUTE, OWN_SQUARES, OTHER_ABSOLUTE, OTHER_SQUARES,
    FINITE, NON_FINITE, UNLIKE, MISROUNDED, BEYOND, FIGURES
};
constexpr int AT_ONCE = 4;  // loads of each tensor that are under way together

__device__ float from_fp16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ void load(double* values, const void* tensor, long long format, const long long* places) {
#define LOAD(Stored, converted)                           \
    _Pragma("unroll") for (int i = 0; i < AT_ONCE; ++i) { \
        const Stored x = ((const Stored*)tensor)[places[i]]; \
        values[i] = converted;                            \
    }
    if (format == BF16) LOAD(unsigned short, __uint_as_float((unsigned)x << 16))
    else if (format == FP16) LOAD(unsigned short, from_fp16(x))
    else if (format == FP32) LOAD(float, x)
    else LOAD(double, x)
}

// By way of fp32, as PyTorch converts.
__device__ double rounded(double value, long long format) {
    const float single = value;
    if (format == FP64 || isnan(value)) return value;
    if (format == FP32) return single;
    if (format == BF16) {
        const unsigned bits = __float_as_uint(single);
        return __uint_as_float((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000u);
    }
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(single));
    return from_fp16(bits);
}

__device__ bool are_alike(double x, double y) { return x == y || (isnan(x) && isnan(y)); }

extern "C" __global__ void separation(double* figures, long long count, const void* own, long long own_format,
                                      const void* other, long long other_format, double unit, double least_half_ulp,
                                      double slack) {
    double sums[FINITE] = {};
    unsigned counts[FIGURES] = {};
    const long long threads = gridDim.x * blockDim.x;
    for (long long first = blockIdx.x * blockDim.x + threadIdx.x; first < count; first += AT_ONCE * threads) {
        long long places[AT_ONCE];
        double xs[AT_ONCE], ys[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) places[i] = min(first + i * threads, count - 1);
        load(xs, own, own_format, places);
        load(ys, other, other_format, places);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
            if (first + i * threads >= count) break;
            const double x = xs[i], y = ys[i], gap = fabs(x - y);
            const bool is_misrounded = !are_alike(x, rounded(y, own_format));
            counts[MISROUNDED] += is_misrounded;
            if (!isfinite(x) || !isfinite(y)) {
                counts[NON_FINITE] += !isfinite(x);
                counts[UNLIKE] += !are_alike(x, y);
                counts[BEYOND] += is_misrounded;
                continue;
            }
            const double binade = __longlong_as_double(__double_as_longlong(x) & 0x7FFll << 52);
            counts[BEYOND] += gap > fmax(binade * unit, least_half_ulp) + slack * fabs(y);
            counts[FINITE] += 1;
            sums[LARGEST] = fmax(sums[LARGEST], gap);
            sums[ABSOLUTE] += gap, sums[SQUARES] += gap * gap;
            sums[OWN_ABSOLUTE] += fabs(x), sums[OWN_SQUARES] += x * x;
            sums[OTHER_ABSOLUTE] += fabs(y), sums[OTHER_SQUARES] += y * y;
        }
    }

    // Numbers that are not negative have the order of their bits, so the largest can be found among integers.
    __shared__ double of_block[FIGURES];
    if (threadIdx.x < FIGURES) of_block[threadIdx.x] = 0;
    __syncthreads();
    double largest = sums[LARGEST];
    for (int step = WARP / 2; step; step /= 2) largest = fmax(largest, __shfl_down_sync(~0u, largest, step));
    if (threadIdx.x % WARP == 0) atomicMax((long long*)of_block, __double_as_longlong(largest));
#pragma unroll
    for (int figure = ABSOLUTE; figure < FIGURES; ++figure) {
        const double total = sum_of_warp(figure < FINITE ? sums[figure % FINITE] : (double)counts[figure]);
        if (threadIdx.x % WARP == 0 && total != 0) atomicAdd(of_block + figure, total);
    }
    __syncthreads();
    if (threadIdx.x == LARGEST) atomicMax((long long*)figures, __double_as_longlong(of_block[LARGEST]));
    else if (threadIdx.x < FIGURES) atomicAdd(figures + threadIdx.x, of_block[threadIdx.x]);
}
