// Decode attention waits for memory, while a batch's matrix products leave it idle part of the time. So the
// products fetch the pages that the next attention will read into the processor's last-level cache.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

#include "kernels.h"

namespace treadle {

class ReadAhead {
public:
    explicit ReadAhead(int threads) : cursors_(threads) {}

    // Spreads a stretch of each page over the next `weight_bytes` of products.
    void start(const uint8_t* first_stretch, size_t page_bytes, size_t stretch_bytes, std::span<const int32_t> pages,
               size_t weight_bytes) {
        base_ = first_stretch, page_bytes_ = page_bytes, stretch_bytes_ = stretch_bytes;
        pages_ = pages.last(std::min(pages.size(), room_ / stretch_bytes));
        share_ = rate_ * double(pages_.size() * stretch_bytes) / double(weight_bytes);
        ++round_;
    }

    void stop() { pages_ = {}; }

    // What a thread should fetch while it multiplies that many bytes of weights.
    Upcoming take(int thread, size_t weight_bytes) {
        Cursor& cursor = cursors_[thread];
        if (cursor.round != round_) cursor = {round_, size_t(thread), 0};
        if (cursor.page >= pages_.size()) return {};
        const size_t left = stretch_bytes_ - cursor.offset;
        const size_t pieces = std::max<size_t>(1, left / (share_ * weight_bytes) + 0.5);
        const Upcoming piece{base_ + pages_[cursor.page] * page_bytes_ + cursor.offset, left / pieces};
        cursor.offset += piece.bytes;
        if (pieces == 1) cursor.page += cursors_.size(), cursor.offset = 0;
        return piece;
    }

private:
    static size_t room_in_cache() {
        if (getenv("ROOM")) return atof(getenv("ROOM")) * 1e6;
#ifdef _SC_LEVEL3_CACHE_SIZE
        return std::max(sysconf(_SC_LEVEL3_CACHE_SIZE), 0L) / 8;  // the weights, and other cores, use it too
#else
        return 0;
#endif
    }

    struct alignas(128) Cursor {
        size_t round, page, offset;
    };

    const size_t room_ = room_in_cache();
    const double rate_ = getenv("RATE") ? atof(getenv("RATE")) : 1;
    std::vector<Cursor> cursors_;
    const uint8_t* base_ = nullptr;
    size_t page_bytes_ = 0, stretch_bytes_ = 0, round_ = 0;
    std::span<const int32_t> pages_;
    double share_ = 0;
};

}  // namespace treadle
