// Floats to integer codes: weights once, activations before each product.
#pragma once

#include "vector.h"

namespace treadle {
namespace {

// Written so that a NaN stays one, and reaches the logits.
INLINE float usable(float scale) { return scale < 0x1p-40f ? 0x1p-40f : scale; }

// As integers, sizes keep their order and a NaN is the largest.
INLINE Ints size_bits(Floats x) { return Ints(abs(x)); }

INLINE float largest_size(const float* values, int count) {
    Ints peak{};
    for (int i = 0; i < count; i += kLanes) peak = max(peak, size_bits(load(values + i)));
    return Floats(max_lanes(peak))[0];
}

INLINE float sum_of_squares(const float* values, int count) {
    Floats even{}, odd{};
    for (int i = 0; i < count; i += 2 * kLanes) {
        even = fma(load(values + i), load(values + i), even);
        odd = fma(load(values + i + kLanes), load(values + i + kLanes), odd);
    }
    return sum_lanes(even + odd)[0];
}

// Codes go a cache line at a time, with `pitch` bytes from the start of one line to the next.
template <class Code, class Visit>
INLINE void write_codes(const float* values, int count, float scale, void* codes, size_t pitch, Visit visit) {
    constexpr int kPerLine = kLineBytes / sizeof(Code);
    const float inverse = 1 / scale;
    for (int first = 0; first < count; first += kPerLine, codes = static_cast<char*>(codes) + pitch) {
        UNROLL for (int i = 0; i < kPerLine; i += kLanes) {
            const Ints code = round_to_ints(load(values + first + i) * inverse);
            (sizeof(Code) == 2 ? store_shorts : store_bytes)(static_cast<Code*>(codes) + i, code);
            visit(code);
        }
    }
}

INLINE void write_shorts(const float* values, int count, float scale, void* codes, size_t pitch = kLineBytes) {
    write_codes<int16_t>(values, count, scale, codes, pitch, [](Ints) {});
}

// Gives the codes a length under sqrt(2 ** 31). By Cauchy-Schwarz the dot product of two such vectors fits
// in 32 bits however long they are, and typical values still get 12 or 13 bits.
INLINE float quantise_shorts(const float* values, int count, void* codes, size_t pitch = kLineBytes) {
    const float by_length = __builtin_sqrtf(sum_of_squares(values, count)) * (1.0f / 46000);
    const float by_peak = largest_size(values, count) * (1.0f / 32760);
    const float scale = usable(by_peak > by_length ? by_peak : by_length);
    write_shorts(values, count, scale, codes, pitch);
    return scale;
}

INLINE GroupScale quantise_bytes(const float* values, int count, void* codes, size_t pitch) {
    Ints peak{};
    for (int i = 0; i < count; i += kLanes) {
        const Floats x = load(values + i);
        peak = max(peak, size_bits(x));
        if constexpr (kBytePairsSaturate) peak = max(peak, size_bits(x + swapped<1>(x)));
    }
    const float scale = usable(Floats(max_lanes(peak))[0] * (1.0f / 127));
    Ints sums{};
    write_codes<int8_t>(values, count, scale, codes, pitch, [&](Ints code) { sums += code; });
    const int32_t sum = sum_lanes(sums)[0];
    return {scale, float(sum), sum * (kByteBias - 128)};
}

void quantise_row(const float* source, const Prologue& prologue, const Matrix& matrix, const Activations& into,
                  int row, float* values) {
    const int width = prologue.width;
    const float* norm_weight = prologue.norm_weight;
    for (int i = 0; i < matrix.inputs; i += kLanes) store(values + i, load_some(source + i, width - i, 0));
    float unit = 1;
    if (norm_weight) {
        unit = 1 / __builtin_sqrtf(sum_of_squares(values, matrix.inputs) / width + prologue.norm_epsilon);
        for (int i = 0; i < width; i += kLanes)
            store(values + i, load(values + i) * unit * load_some(norm_weight + i, width - i, 0));
    }
    if (prologue.permutation) {
        for (int i = 0; i < width; ++i) {
            const int from = prologue.permutation[i];
            values[i] = source[from] * unit * (norm_weight ? norm_weight[from] : 1);
        }
    }
    if (matrix.rotated) hadamard<kBlockInputs>(values, matrix.inputs);

    const int group = matrix.group, bits = matrix.bits, inputs = matrix.inputs;
    const size_t pitch = into.rows * kLineBytes, lines = group * (bits == 16 ? 2 : 1) / kLineBytes;
    uint8_t* codes = into.codes + row * kLineBytes;
    GroupScale* scales = into.scales + row;
    for (int i = 0; i < inputs; i += group, scales += into.rows, codes += lines * pitch) {
        if (bits == 16) *scales = {quantise_shorts(values + i, group, codes, pitch), 0, 0};
        else *scales = quantise_bytes(values + i, group, codes, pitch);
    }
}

// The nearest float16, so that codes are chosen against the scale that will be stored.
INLINE float as_half(float x) {
    const float binade = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, x) & 0x7f800000);
    const float rounder = (binade < 0x1p-14f ? 0x1p-14f : binade) * 0x1.8p13f;
    return (x + rounder) - rounder;
}

// value = scale * (level - offset), for whole levels from -half to half - 1.
struct Grid {
    float scale, offset;
    int half;

    INLINE Floats levels(Floats x) const {
        const Floats level = fma(x, splat(1 / scale), splat(offset));
        return (min(max(level, splat(float(-half))), splat(float(half - 1))) + kRounder) - kRounder;
    }

    INLINE Grid storable() const { return {as_half(scale < 0x1p-24f ? 0x1p-24f : scale), as_half(offset), half}; }

    INLINE float error(const float* values, int count) const {
        Floats squares{};
        for (int i = 0; i < count; i += kLanes) {
            const Floats miss = fma(levels(load(values + i)) - offset, splat(-scale), load(values + i));
            squares = fma(miss, miss, squares);
        }
        return sum_lanes(squares)[0];
    }

    // The least-squares grid for the levels that this one picks.
    INLINE Grid refitted(const float* values, int count, bool with_offset) const {
        Floats sum_l{}, sum_ll{}, sum_x{}, sum_lx{};
        for (int i = 0; i < count; i += kLanes) {
            const Floats x = load(values + i), level = levels(x);
            sum_l += level;
            sum_x += x;
            sum_ll = fma(level, level, sum_ll);
            sum_lx = fma(level, x, sum_lx);
        }
        const float mean_l = with_offset ? sum_lanes(sum_l)[0] / count : 0;
        const float mean_x = with_offset ? sum_lanes(sum_x)[0] / count : 0;
        const float spread = sum_lanes(sum_ll)[0] / count - mean_l * mean_l;
        const float slope = (sum_lanes(sum_lx)[0] / count - mean_l * mean_x) / spread;
        return spread > 0 && slope > 0 ? Grid{slope, mean_l - mean_x / slope, half} : *this;
    }
};

// Tries grids that clip the extremes by up to a level and a half, and keeps the one with the least error.
Grid fit_grid(const float* values, int count, int bits, bool with_offset) {
    Floats highs{}, negated_lows{};
    for (int i = 0; i < count; i += kLanes) {
        highs = max(highs, load(values + i));
        negated_lows = max(negated_lows, -load(values + i));
    }
    const float high = max_lanes(highs)[0], low = -max_lanes(negated_lows)[0];
    const int half = 1 << (bits - 1);
    Grid best{1, 0, half};
    float least = kInfinity;
    for (int attempt = 0; attempt < 8; ++attempt) {
        const float clipped = 0.25f * (attempt - 1);
        Grid grid{usable((high > -low ? high : -low) / (half - 1 + clipped)), 0, half};
        if (with_offset) {
            grid.scale = usable((high - low) / (2 * half - 1 + 1.5f * clipped));
            grid.offset = -0.5f - (high + low) / (2 * grid.scale);
            grid = grid.refitted(values, count, true);
        }
        grid = grid.refitted(values, count, with_offset).storable();
        const float error = grid.error(values, count);
        if (error < least) least = error, best = grid;
    }
    // Weights that are not finite must not come out looking as if they were.
    if (!(least < kInfinity)) best.scale = kInfinity;
    return best;
}

void quantise_weights(float* values, const Matrix& format, void* codes, float* scales, float* offsets) {
    if (format.rotated) hadamard<kBlockInputs>(values, format.inputs);
    for (int start = 0, group = 0; start < format.inputs; start += format.group, ++group) {
        if (format.bits == 16) {
            scales[group] = quantise_shorts(values + start, format.group, static_cast<int16_t*>(codes) + start);
            continue;
        }
        const Grid grid = fit_grid(values + start, format.group, format.bits, format.has_offsets);
        scales[group] = grid.scale;
        if (format.has_offsets) offsets[group] = grid.offset;
        uint8_t* bytes = static_cast<uint8_t*>(codes) + start;
        for (int i = 0; i < format.group; i += kLanes)
            store_bytes(bytes + i, round_to_ints(grid.levels(load(values + start + i))));
        for (int i = 0; i < format.group; ++i) bytes[i] += grid.half;
    }
}

}  // namespace
}  // namespace treadle
