// The search behind n-gram drafts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>

namespace treadle {

// The longest ending of `tokens`, up to `limit`, that also occurs earlier: its length, and the position just
// after its latest occurrence. The length is 0 if the last token is new.
inline std::pair<int, int> longest_repeat(std::span<const int32_t> tokens, int limit) {
    constexpr int kStride = 32;
    const int size = int(tokens.size());
    std::pair best{0, 0};
    for (int stop = size - 1; stop > 0 && best.first < limit; stop -= kStride) {
        const int start = std::max(stop - kStride, 0);
        // Most strides lack the last token, and this test for it vectorises.
        if (std::count(&tokens[start], &tokens[stop], tokens.back()) == 0) continue;
        for (int end = stop; end > start; --end) {
            int length = 0;
            while (length < std::min(limit, end) && tokens[end - 1 - length] == tokens[size - 1 - length])
                ++length;
            if (length > best.first) best = {length, end};
        }
    }
    return best;
}

}  // namespace treadle
