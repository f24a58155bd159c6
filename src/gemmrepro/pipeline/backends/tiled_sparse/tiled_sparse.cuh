// A rewrite of Flash-LLM's sparse kernel from a description of it. A block expands an upper and a lower tile of `a`
// into shared memory and multiplies them by eight columns of `b` on tensor cores.
#pragma once

#include <cuda_fp16.h>

#include "job.cuh"
#include "tiles.h"

namespace gemmrepro::tiled_sparse {

constexpr int threads = 128, block_rows = 2 * tiles::rows, block_columns = 8;
constexpr int share = 8;  // vectors that a thread stages for one tile: 32 registers, so 4096 entries a block

struct Tile {
    const uint4* vectors;
    int count;

    __device__ bool has(int round) const { return round * threads + int(threadIdx.x) < count; }
    __device__ uint4 load(int round) const { return vectors[round * threads + threadIdx.x]; }
};

__device__ void scatter(uint4 vector, uint16_t* dense) {
    const tiles::Entry entries[] = {vector.x, vector.y, vector.z, vector.w};
    for (tiles::Entry entry : entries) dense[entry >> 16] = entry & 0xFFFF;
}

// The fault: nothing keeps the upper tile within its share of the registers, and the lower tile's excess has no room.
__device__ void expand_faulty(Tile upper, Tile lower, uint16_t* dense) {
    uint4 staged[2 * share];
    for (int i = 0; i < share; ++i)
        if (lower.has(i)) staged[share + i] = lower.load(i);
    for (int i = 0; i < 2 * share; ++i)
        if (upper.has(i)) staged[i] = upper.load(i);
    for (int i = 0; i < 2 * share; ++i)
        if (upper.has(i)) scatter(staged[i], dense);
    // A stray entry may name the same place as one of the lower tile's own. Strays go first, so that there is no race.
    for (int stray = 1; stray >= 0; --stray) {
        for (int i = 0; i < share; ++i)
            if (lower.has(i) && upper.has(share + i) == stray) scatter(staged[share + i], dense + tiles::cells);
        __syncthreads();
    }
}

// The correction: the same registers, used in as many rounds as the fuller tile needs.
__device__ void expand_corrected(Tile upper, Tile lower, uint16_t* dense) {
    for (int first = 0; first * threads < max(upper.count, lower.count); first += share) {
        uint4 staged[2 * share];
        for (int i = 0; i < share; ++i) {
            if (upper.has(first + i)) staged[i] = upper.load(first + i);
            if (lower.has(first + i)) staged[share + i] = lower.load(first + i);
        }
        for (int i = 0; i < share; ++i) {
            if (upper.has(first + i)) scatter(staged[i], dense);
            if (lower.has(first + i)) scatter(staged[share + i], dense + tiles::cells);
        }
    }
    __syncthreads();
}

// Adds the product of 16 rows of `a` and 16 k. Fragments are laid out as the PTX manual gives them for m16n8k16.
__device__ void mma(float (&sum)[4], const uint16_t* a, const uint16_t* b, int top, int left) {
    const int row = threadIdx.x % 32 / 4, k = left + threadIdx.x % 4 * 2;
    auto pair = [](const uint16_t* dense, int row, int k) {
        return *reinterpret_cast<const uint32_t*>(dense + tiles::place(row, k));
    };
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(pair(a, top + row, k)), "r"(pair(a, top + row + 8, k)), "r"(pair(a, top + row, k + 8)),
          "r"(pair(a, top + row + 8, k + 8)), "r"(pair(b, row, k)), "r"(pair(b, row, k + 8)));
#endif
}

// The grid is (columns of `b`, rows of `a`, slices of K). Each slice's sums are rounded to fp16.
template <bool faulty>
__global__ void __launch_bounds__(threads)
    tiled_sparse_rewrite(Call call, const uint4* vectors, const int64_t* starts, __half* partials) {
    __shared__ __align__(16) uint16_t a[2 * tiles::cells], b[block_columns * tiles::columns];
    const int steps = (call.k + tiles::columns - 1) / tiles::columns, width = (steps + gridDim.z - 1) / gridDim.z;
    const int64_t first_column = int64_t(blockIdx.x) * block_columns;
    const int warp_top = threadIdx.x / 32 * 64;
    float sums[4][4] = {};
    for (int step = blockIdx.z * width; step < min(steps, int(blockIdx.z + 1) * width); ++step) {
        for (int i = threadIdx.x; i < sizeof a / sizeof(uint4); i += threads) reinterpret_cast<uint4*>(a)[i] = {};
        for (int i = threadIdx.x; i < block_columns * tiles::columns; i += threads) {
            const int64_t column = first_column + i / tiles::columns, k = step * tiles::columns + i % tiles::columns;
            const uint16_t* from = (const uint16_t*)call.b.data + k * call.b.row_stride + column * call.b.column_stride;
            b[tiles::place(i / tiles::columns, i % tiles::columns)] = k < call.k && column < call.n ? *from : 0;
        }
        __syncthreads();
        auto tile = [&](int64_t row) {
            const int64_t* start = starts + row * steps + step;
            return Tile{vectors + start[0], int(start[1] - start[0])};
        };
        (faulty ? expand_faulty : expand_corrected)(tile(2 * blockIdx.y), tile(2 * blockIdx.y + 1), a);
        for (int left = 0; left < tiles::columns; left += 16)
            for (int i = 0; i < 4; ++i) mma(sums[i], a, b, warp_top + 16 * i, left);
        __syncthreads();
    }
    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) {
            const int64_t row = blockIdx.y * block_rows + warp_top + 16 * i + threadIdx.x % 32 / 4 + j / 2 * 8;
            const int64_t column = first_column + threadIdx.x % 4 * 2 + j % 2;
            if (row < call.m && column < call.n)
                partials[(blockIdx.z * call.m + row) * call.n + column] = __float2half(sums[i][j]);
        }
}

__global__ void join_slices(const __half* partials, int slices, int64_t size, __half* out) {
    const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= size) return;
    float sum = 0;
    for (int slice = 0; slice < slices; ++slice) sum += __half2float(partials[slice * size + i]);
    out[i] = __float2half(sum);
}

struct SparseA {
    const uint4* vectors;
    const int64_t* starts;
};

inline SparseA packed_a(const Job& job) {
    static SparseA held;
    //: if worker
    static std::string identity;
    if (identity == job.identity_of_a + job.text("storage")) return held;
    identity.clear();
    //: end
    const auto dense = download<uint16_t>(job.a.data, span(job.a, 1, job.m, job.k));
    const bool by_bank = job.text("storage") == "v2";
    const auto packed = tiles::pack(dense.data(), job.m, job.k, job.a.row_stride, job.a.column_stride, by_bank);
    held = {(const uint4*)upload("entries", packed.entries), upload("starts", packed.starts)};
    //: if worker
    identity = job.identity_of_a + job.text("storage");
    //: end
    return held;
}

inline Launch prepare(Job& job) {
    const auto kernel = job.text("staging") == "faulty" ? tiled_sparse_rewrite<true> : tiled_sparse_rewrite<false>;
    cudaFuncAttributes built;
    check(cudaFuncGetAttributes(&built, kernel), "loading the kernel");
    if (built.ptxVersion < 80) throw Unsupported("tiled-sparse needs sm_80 or later");
    if (job.m > 65535 * block_rows) throw Unsupported("tiled-sparse takes at most 16776960 rows");

    const SparseA a = packed_a(job);
    const int slices = job.integer("split_k");
    const int64_t size = job.m * job.n;
    if (slices > 1) job.reserve_workspace(slices * size * sizeof(__half));
    //: if worker
    job.algorithm.text("tile", "256x8")
        .integer("split_k", slices)
        .text("reduction", slices > 1 ? "output-type" : "none")
        .integer("workspace", job.workspace_bytes);
    //: end
    return [=, &job] {
        const dim3 grid((job.n + block_columns - 1) / block_columns, (job.m + block_rows - 1) / block_rows, slices);
        __half* partials = static_cast<__half*>(slices > 1 ? job.workspace : job.out);
        kernel<<<grid, threads>>>(job, a.vectors, a.starts, partials);
        if (slices > 1) join_slices<<<(size + 255) / 256, 256>>>(partials, slices, size, (__half*)job.out);
    };
}

}  // namespace gemmrepro::tiled_sparse
