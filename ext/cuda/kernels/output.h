// The end of every kernel that makes rows: a product's norm, bias, gate and residual, and the next operand.
//
// A lane has four neighbouring columns, and half a warp one chunk. Whole warps make every call, and lanes
// with no row or no columns say that they are not real.
#pragma once

#include "warp.h"

namespace treadle::gpu {

constexpr int kLaneColumns = 4, kChunkLanes = kChunk / kLaneColumns;

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

DEVICE float4 scaled_onto(float4 x, float factor, float4 base) {
    return {fmaf(x.x, factor, base.x), fmaf(x.y, factor, base.y), fmaf(x.z, factor, base.z),
            fmaf(x.w, factor, base.w)};
}

class Columns {
public:
    DEVICE Columns(const Output& output, int column)
        : output_(output),
          column_(column),
          gain_(output.gain && column < output.stride ? as<float4>(output.gain + column)
                                                      : float4{1, 1, 1, 1}) {}

    DEVICE float4 held(size_t row, bool real) const {
        return real ? as<float4>(output_.values + row * output_.stride + column_) : float4{};
    }

    DEVICE void emit(size_t row, bool real, float4 x) const {
        const size_t at = row * output_.stride + column_;
        if (real && output_.values) as<float4>(output_.values + at) = x;
        if (real && output_.operand)
            as<uint2>(output_.operand + at) = {to_pair(x.x * gain_.x, x.y * gain_.y),
                                               to_pair(x.z * gain_.z, x.w * gain_.w)};
        if (!output_.squares) return;
        const float sum = sum_lanes<1, kChunkLanes>(fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w));
        if (real && lane() % kChunkLanes == 0) output_.squares[at / kChunk] = sum;
    }

    // Neighbours are a gate and the value that it gates.
    DEVICE void emit_gated(size_t row, bool real, float4 x) const {
        const size_t at = row * output_.stride + column_ / 2;
        const float2 gated{x.x * x.y, x.z * x.w};
        if (real && output_.values) as<float2>(output_.values + at) = gated;
        if (real && output_.operand) as<uint32_t>(output_.operand + at) = to_pair(gated.x, gated.y);
    }

private:
    const Output& output_;
    int column_;
    float4 gain_;
};

constexpr int kNormLanes = 8;

// What the product's norm multiplies some rows by. Eight lanes work out each.
template <int N>
DEVICE void norm_units(const Product& op, int first_row, int row_step, int rows, float (&units)[N]) {
    UNROLL for (int n = 0; n < N; ++n)
        units[n] = 1;
    if (!op.squares) return;
    const int chunks = op.operand_chunks;
    float sums[N] = {};
    _Pragma("unroll 1") for (int first = lane() % kNormLanes; first < chunks; first += 8 * kNormLanes) {
        UNROLL for (int i = 0; i < 8 * N; ++i) {
            const int row = first_row + i / 8 * row_step, chunk = first + i % 8 * kNormLanes;
            sums[i / 8] += row < rows && chunk < chunks ? op.squares[size_t(row) * chunks + chunk] : 0;
        }
    }
    const float share = __fdividef(1, op.norm_width);
    UNROLL for (int n = 0; n < N; ++n)
        units[n] = rsqrtf(fmaf(sum_lanes<1, kNormLanes>(sums[n]), share, op.norm_epsilon));
}

// A NaN stays one, and zero stays zero, as padding must.
template <int N>
DEVICE void activate(float4 (&values)[N], Activation activation, bool gated) {
    const auto each = [&](auto function) {
        UNROLL for (int n = 0; n < N; ++n) {
            float4& x = values[n];
            x.x = function(x.x), x.z = function(x.z);
            if (!gated) x.y = function(x.y), x.w = function(x.w);
        }
    };
    const float limit = activation.limit;
    switch (activation.kind) {
        case Activation::gelu:
            return each([](float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); });
        case Activation::gelu_tanh:
            return each(
                [](float x) { return times_sigmoid(x, x * fmaf(x * x, 0.0713548163f, 1.59576912f)); });
        case Activation::relu:
            return each([](float x) { return x < 0 ? 0 : x; });
        case Activation::soft_cap:
            return each([&](float x) { return soft_cap(x, limit); });
        case Activation::clip:
            return each([&](float x) { return x > limit ? limit : x < -limit ? -limit : x; });
        default:
            return each([](float x) { return times_sigmoid(x, x); });
    }
}

// Ends a product for N rows that are `row_step` apart. It is made before their sums are known, so that its
// loads are on their way meanwhile.
template <int N>
class Ending {
public:
    DEVICE Ending(const Product& op, int first_row, int row_step, int rows, int column)
        : op_(op),
          columns_(op.output, column),
          first_row_(first_row),
          row_step_(row_step),
          rows_(column < op.matrix.tiles * kChunk ? rows : 0),
          column_(column),
          bias_(op.bias && real(0) ? as<float4>(op.bias + column) : float4{}) {
        UNROLL for (int n = 0; n < N; ++n)
            held_[n] = columns_.held(row(n), op.accumulate && real(n));
    }

    DEVICE int row(int n) const { return first_row_ + n * row_step_; }
    DEVICE bool real(int n) const { return row(n) < rows_; }

    // `unit_of` gives each row's norm.
    template <class Unit>
    DEVICE void finish(float4 (&x)[N], Unit unit_of) const {
        if (op_.update) {
            UNROLL for (int n = 0; n < N; ++n)
                if (real(n))
                    x[n] =
                        x[n] + as<float4>(op_.update + size_t(row(n)) * op_.matrix.tiles * kChunk + column_);
        }
        UNROLL for (int n = 0; n < N; ++n)
            x[n] = scaled_onto(x[n], unit_of(n), bias_);
        if (op_.gated || op_.activation.kind != Activation::none) activate(x, op_.activation, op_.gated);
        UNROLL for (int n = 0; n < N; ++n) {
            if (op_.gated) columns_.emit_gated(row(n), real(n), x[n]);
            else columns_.emit(row(n), real(n), x[n] + held_[n]);
        }
    }

private:
    const Product& op_;
    const Columns columns_;
    const int first_row_, row_step_, rows_, column_;
    const float4 bias_;
    float4 held_[N];
};

}  // namespace treadle::gpu
