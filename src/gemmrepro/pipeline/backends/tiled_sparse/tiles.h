// Packs a sparse fp16 matrix into tiles, in either of Flash-LLM's two storage orders. Plain C++: it runs on the host.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace tiles {

constexpr int rows = 128, columns = 64, cells = rows * columns;
constexpr int vector = 4;  // entries per load; a tile is padded to a multiple of this with zero entries
constexpr int banks = 32;

// The value in the low half; in the high half, its place in the swizzled dense tile.
using Entry = uint32_t;

#ifdef __CUDACC__
__host__ __device__
#endif
    constexpr int place(int row, int column) {
    return row * columns + (column ^ 8 * (row % 8));
}

inline bool is_zero(Entry entry) { return !(entry & 0x7FFF); }
inline int bank(Entry entry) { return (entry >> 16) % columns / 2; }
inline int pads_for(int count) { return -count & (vector - 1); }

// v1: row order. The pads are the tile's first zeros, in their places.
inline int pack_in_row_order(const Entry* tile, Entry* list) {
    int pads = pads_for(cells - std::count_if(tile, tile + cells, is_zero)), count = 0;
    for (int i = 0; i < cells; ++i) {
        const bool pad = pads && is_zero(tile[i]);
        list[count] = tile[i];
        count += pad | !is_zero(tile[i]);
        pads -= pad;
    }
    return count;
}

// v2: dealt from one queue per shared-memory bank, so that a warp's stores seldom collide.
inline int pack_by_bank(const Entry* tile, Entry* list) {
    Entry queues[banks][cells / banks + 1], dealt[cells + 1];
    int lengths[banks] = {}, count = 0;
    for (int i = 0; i < cells; ++i) {
        const int queue = bank(tile[i]);
        queues[queue][lengths[queue]] = tile[i];
        lengths[queue] += !is_zero(tile[i]);
        count += !is_zero(tile[i]);
    }
    for (; pads_for(count); ++count) {
        const int shortest = std::min_element(lengths, lengths + banks) - lengths;
        queues[shortest][lengths[shortest]++] =
            *std::find_if(tile, tile + cells, [=](Entry each) { return is_zero(each) && bank(each) == shortest; });
    }
    // Always taking the newest entry of the longest queue comes to taking the queues level by level.
    Entry* next = dealt;
    for (int level = *std::max_element(lengths, lengths + banks); level > 0; --level)
        for (int queue = 0; queue < banks; ++queue)
            if (lengths[queue] >= level) *next++ = queues[queue][level - 1];
    // The list fills from its end, in groups of one load by one warp.
    next = dealt;
    for (int end = count; end > 0;) {
        const int start = (end - 1) / (banks * vector) * (banks * vector);
        for (int slot = vector - 1; slot >= 0; --slot)
            for (int i = start + slot; i < end; i += vector) list[i] = *next++;
        end = start;
    }
    return count;
}

// Tile t, counted along K first, has the vectors from starts[t] to starts[t + 1]. Rows of tiles come in pairs.
struct Packed {
    std::vector<Entry> entries;
    std::vector<int64_t> starts{0};
};

inline Packed pack(const uint16_t* a, int64_t m, int64_t k, int64_t row_stride, int64_t column_stride, bool by_bank) {
    Packed packed;
    Entry tile[cells], list[cells + 1];
    for (int64_t top = 0; top < (m + 2 * rows - 1) / (2 * rows) * (2 * rows); top += rows)
        for (int64_t left = 0; left < k; left += columns) {
            for (int row = 0; row < rows; ++row)
                for (int column = 0; column < columns; ++column) {
                    const bool inside = top + row < m && left + column < k;
                    const Entry value = inside ? a[(top + row) * row_stride + (left + column) * column_stride] : 0;
                    tile[row * columns + column] = place(row, column) << 16 | value;
                }
            const int count = by_bank ? pack_by_bank(tile, list) : pack_in_row_order(tile, list);
            packed.entries.insert(packed.entries.end(), list, list + count);
            packed.starts.push_back(packed.entries.size() / vector);
        }
    return packed;
}

}  // namespace tiles
