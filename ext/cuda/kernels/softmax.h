// Attention's sums over a split of a history, and how those of several splits become its result.
#pragma once

#include "head.h"

namespace treadle::gpu {

// A softmax so far: the peak score, in powers of two, and the total weight relative to it. The peak starts
// finite, so that a page wholly outside a query's window leaves it as skipping that page would.
struct alignas(8) Softmax {
    float peak = -1e30f, total = 0;
};

struct Merge {
    float old_share, new_share;

    DEVICE Merge(Softmax& into, Softmax split) {
        const float peak = fmaxf(into.peak, split.peak);
        old_share = quick_exp2(into.peak - peak), new_share = quick_exp2(split.peak - peak);
        into = {peak, (*this)(into.total, split.total)};
    }
    DEVICE float operator()(float old_sum, float new_sum) const {
        return fmaf(new_sum, new_share, old_sum * old_share);
    }
};

// One query's result, in eight lanes. Merging a single record changes none of its bits.
template <int Width>
class Merged {
public:
    DEVICE void add(const float* record) {
        const Merge merge(whole_, as<Softmax>(record + Width));
        UNROLL for (int i = 0; i < 2 * kChunks; ++i) {
            const float4 sum = as<float4>(record + first_element(i / 2) + i % 2 * 4);
            float* into = x_[i / 2] + i % 2 * 4;
            into[0] = merge(into[0], sum.x), into[1] = merge(into[1], sum.y);
            into[2] = merge(into[2], sum.z), into[3] = merge(into[3], sum.w);
        }
    }

    // The whole warp calls this.
    DEVICE void write(const Output& output, size_t at, int width, bool rotated, bool real) {
        const float inverse = 1 / whole_.total;
        UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
            float (&x)[8] = x_[chunk];
            UNROLL for (int i = 0; i < 8; ++i)
                x[i] *= inverse;
            if (rotated) rotate(x);
            const int element = first_element(chunk), left = real ? width - element : 0;
            if (width % 8 == 0 && !output.values) {
                if (left > 0) as<Octet>(output.operand + at + element) = to_octet(x);
                continue;
            }
            UNROLL for (int i = 0; i < 8; ++i) {
                if (i < left && output.values) output.values[at + element + i] = x[i];
                if (i < left && output.operand) output.operand[at + element + i] = to_bf16(x[i]);
            }
        }
    }

private:
    static constexpr int kChunks = Width / kChunk;
    Softmax whole_;
    float x_[kChunks][8] = {};
};

}  // namespace treadle::gpu
