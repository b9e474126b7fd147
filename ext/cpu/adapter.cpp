#include "adapter.h"

#include <algorithm>

namespace treadle {

LowRank::LowRank(std::span<const float> given_down, std::span<const float> up, int given_ranks)
    : ranks((given_ranks + kRanksAtOnce - 1) / kRanksAtOnce * kRanksAtOnce) {
    const size_t inputs = given_down.size() / given_ranks, pitch = padded_to_lines(inputs);
    float* rows = down_.reserve<float>(ranks * pitch);
    std::fill_n(rows, ranks * pitch, 0);
    for (int rank = 0; rank < given_ranks; ++rank)
        std::copy_n(&given_down[rank * inputs], inputs, rows + rank * pitch);
    down = rows;

    std::vector<float> packed;
    for (size_t start = 0; start < up.size(); start += size_t(kHalfPanel) * given_ranks) {
        const auto at = [&](int column, int rank) { return up[start + column * given_ranks + rank]; };
        const auto is_used = [&](int rank) {
            for (int column = 0; column < kHalfPanel; ++column)
                if (at(column, rank) != 0) return true;
            return false;
        };
        int first = 0, end = given_ranks;
        while (first < end && !is_used(end - 1)) --end;
        while (first < end && !is_used(first)) ++first;
        halves.push_back({nullptr, first, end - first});
        for (int rank = first; rank < end; ++rank)
            for (int column = 0; column < kHalfPanel; ++column) packed.push_back(at(column, rank));
    }
    float* next = up_.reserve<float>(packed.size());
    std::ranges::copy(packed, next);
    for (Half& half : halves) half.up = next, next += half.ranks * kHalfPanel;
}

}  // namespace treadle
