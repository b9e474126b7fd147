// Decode attention waits for memory, while a batch's matrix products leave it idle part of the time. So the
// products fetch the pages that the next attention will read into the processor's last-level cache.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "batch.h"

namespace treadle {

class ReadAhead {
public:
    explicit ReadAhead(int threads) : cursors_(threads) {}

    // Spreads the end of each thread's reads, which it would come to last, over the next `weight_bytes` of products.
    void start(const CacheLayer& layer, const Batch& batch, size_t weight_bytes) {
        layer_ = layer, batch_ = &batch, weight_bytes_ = weight_bytes;
        ++round_;
    }

    void stop() { batch_ = nullptr; }

    // What a thread should fetch while it multiplies that many bytes of weights.
    Upcoming take(int thread, size_t weight_bytes) {
        if (!batch_) return {};
        const std::vector<Stretch>& reads = batch_->decode_reads[thread];
        Cursor& cursor = cursors_[thread];
        if (cursor.round != round_) cursor = begin(reads);
        if (cursor.next == reads.size()) return {};
        const Stretch stretch = reads[cursor.next];
        const size_t left = bytes(stretch) - cursor.offset;
        const size_t pieces = std::max<size_t>(1, left / (cursor.share * weight_bytes) + 0.5);
        const Upcoming piece{layer_.block(stretch.page, stretch.first_head) + cursor.offset, left / pieces};
        cursor.offset += piece.bytes;
        if (pieces == 1) ++cursor.next, cursor.offset = 0;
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
        size_t round, next, offset;
        double share;  // bytes of cache for each byte of weights
    };

    size_t bytes(Stretch stretch) const { return (stretch.end_head - stretch.first_head) * layer_.block_bytes; }

    Cursor begin(const std::vector<Stretch>& reads) const {
        size_t first = reads.size(), total = 0;
        while (first > 0 && total < room_ / cursors_.size()) total += bytes(reads[--first]);
        return {round_, first, 0, rate_ * double(total * cursors_.size()) / double(weight_bytes_)};
    }

    const size_t room_ = room_in_cache();
    const double rate_ = getenv("RATE") ? atof(getenv("RATE")) : 1;
    std::vector<Cursor> cursors_;
    CacheLayer layer_{};
    const Batch* batch_ = nullptr;
    size_t weight_bytes_ = 0, round_ = 0;
};

}  // namespace treadle
