// The end of every kernel that makes rows: a product's norm, bias, gate and residual, and the next operand.
//
// The eight quads of a warp hold the eight pairs of one panel. A lane may hold its pair for several rows.
#pragma once

#include "warp.h"

namespace treadle::gpu {

// Rows come as the matrix instruction leaves them: two neighbours, then the two that are eight further on.
DEVICE int nth_row(int first_row, int n) { return first_row + n / 2 * 8 + n % 2; }

template <int N>
DEVICE void emit(const Output& output, int first_row, int rows, int panel, const float2 (&pairs)[N]) {
    const int column = panel * kPanel + 2 * quad();
    const float2 gain = output.gain ? as<float2>(output.gain + column) : float2{1, 1};
    UNROLL for (int n = 0; n < N; ++n) {
        const int row = nth_row(first_row, n);
        const size_t at = size_t(row) * output.stride + column;
        const float2 x = pairs[n];
        if (row < rows && output.values) as<float2>(output.values + at) = x;
        if (row < rows && output.operand)
            as<uint32_t>(output.operand + at) = to_pair(x.x * gain.x, x.y * gain.y);
    }
    if (!output.squares) return;
    float sums[N];
    UNROLL for (int n = 0; n < N; ++n)
        sums[n] = sum_lanes<4, kLanes>(fmaf(pairs[n].x, pairs[n].x, pairs[n].y * pairs[n].y));
    UNROLL for (int n = 0; n < N; ++n) {
        const size_t row = nth_row(first_row, n);
        if (int(row) < rows && quad() == 0) output.squares[row * (output.stride / kPanel) + panel] = sums[n];
    }
}

// What the product's norm multiplies some consecutive rows by. The whole warp works it out.
template <int N>
DEVICE void norm_units(const Product& op, int first_row, int rows, float (&units)[N]) {
    UNROLL for (int n = 0; n < N; ++n)
        units[n] = 1;
    if (!op.squares) return;
    const int chunks = op.matrix.chunks;
    float sums[N] = {};
    _Pragma("unroll 1") for (int first = lane(); first < chunks; first += 2 * kLanes) {
        UNROLL for (int i = 0; i < 2 * N; ++i) {
            const size_t row = min(first_row + i / 2, rows - 1);
            const int chunk = first + i % 2 * kLanes;
            const float4 x = chunk < chunks ? as<float4>(op.squares + (row * chunks + chunk) * 4) : float4{};
            sums[i / 2] += (x.x + x.y) + (x.z + x.w);
        }
    }
    const float share = __fdividef(1, op.norm_width);
    UNROLL for (int n = 0; n < N; ++n)
        units[n] = rsqrtf(fmaf(sum_lanes<1, kLanes>(sums[n]), share, op.norm_epsilon));
}

template <int N>
DEVICE void add_rows(float2 (&pairs)[N], const float* column, size_t stride, int first_row, int rows) {
    UNROLL for (int n = 0; n < N; ++n) {
        const int row = nth_row(first_row, n);
        const float2 other = row < rows ? as<float2>(column + row * stride) : float2{0, 0};
        pairs[n] = {pairs[n].x + other.x, pairs[n].y + other.y};
    }
}

// A NaN stays one, and zero stays zero, as padding must.
template <int N>
DEVICE void activate(float2 (&pairs)[N], Activation activation, bool gated) {
    const auto each = [&](auto function) {
        UNROLL for (int n = 0; n < N; ++n)
            pairs[n] = {function(pairs[n].x), gated ? pairs[n].y : function(pairs[n].y)};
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

// `units` are the norm's, from `first_row` on.
template <int N>
DEVICE void finish(const Product& op, int first_row, int rows, int panel, float2 (&pairs)[N],
                   const float* units) {
    const Output& output = op.output;
    const int column = panel * kPanel + 2 * quad();
    if (op.update) add_rows(pairs, op.update + column, op.matrix.panels * kPanel, first_row, rows);
    const float2 bias = op.bias ? as<float2>(op.bias + column) : float2{0, 0};
    UNROLL for (int n = 0; n < N; ++n) {
        const float unit = nth_row(first_row, n) < rows ? units[nth_row(0, n)] : 0;
        pairs[n] = {fmaf(pairs[n].x, unit, bias.x), fmaf(pairs[n].y, unit, bias.y)};
    }
    if (op.gated || op.activation.kind != Activation::none) activate(pairs, op.activation, op.gated);
    if (op.gated) {
        UNROLL for (int n = 0; n < N; ++n) {
            const int row = nth_row(first_row, n);
            const size_t at = size_t(row) * output.stride + column / 2;
            const float x = pairs[n].x * pairs[n].y;
            if (row < rows && output.values) output.values[at] = x;
            if (row < rows && output.operand) output.operand[at] = to_bf16(x);
        }
        return;
    }
    if (op.accumulate) add_rows(pairs, output.values + column, output.stride, first_row, rows);
    emit(output, first_row, rows, panel, pairs);
}

}  // namespace treadle::gpu
