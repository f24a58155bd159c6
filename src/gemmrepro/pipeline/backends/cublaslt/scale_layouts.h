// Where cuBLASLt looks for each scale, from "Narrow Precision Data Types Usage" in its manual. Plain C++.
#pragma once

#include <cstdint>

namespace gemmrepro::cublaslt {

// The numbers of cublasLtMatmulMatrixScale_t, which older headers lack though a newer library may be loaded.
enum ScaleMode : int32_t { VEC16_UE4M3 = 1, VEC32_UE8M0 = 2, OUTER_VEC_32F = 3, VEC128_32F = 4, BLK128x128_32F = 5 };

// The scales of one factor. `outer` counts its blocks along m or n, and `inner` those along k.
struct ScaleLayout {
    ScaleMode mode;
    int64_t outer, inner;

    static int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }
    bool is_tiled() const { return mode == VEC16_UE4M3 || mode == VEC32_UE8M0; }

    // With the padding.
    int64_t size() const {
        if (is_tiled()) return round_up(outer, 128) * round_up(inner, 4);
        return outer * (mode == BLK128x128_32F ? round_up(inner, 4) : inner);
    }

    int64_t place(int64_t i, int64_t j) const {
        if (mode == BLK128x128_32F) return i * round_up(inner, 4) + j;  // k runs fastest, padded to a multiple of 4
        if (!is_tiled()) return j * outer + i;                          // m or n runs fastest
        // Tiles of 128 x 4, one row of tiles after another. A tile's four bands of 32 rows are interleaved.
        const int64_t tile = i / 128 * round_up(inner, 4) / 4 + j / 4;
        return 512 * tile + 16 * (i % 32) + 4 * (i % 128 / 32) + j % 4;
    }
};

}  // namespace gemmrepro::cublaslt
