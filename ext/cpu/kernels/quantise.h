// Floats to integer codes: weights once, activations before each product.
#pragma once

#include "vector.h"

namespace treadle {
namespace {

// Written so that a NaN stays one, and reaches the logits.
INLINE float usable(float scale) { return scale < 0x1p-40f ? 0x1p-40f : scale; }

// As integers, sizes keep their order and a NaN is the largest.
INLINE Ints size_bits(Floats x) { return Ints(abs(x)); }

// `count` is a multiple of 32, here and below, or of 16 if Short, unless it says otherwise.
template <bool Short, class Size>
INLINE float largest(const float* values, int count, Size size) {
    Ints peak{};
    for (int i = 0; i < count; i += Short ? kLanes : 2 * kLanes) {
        if constexpr (Short) peak = max(peak, size(load(values + i)));
        else peak = max(peak, max(size(load(values + i)), size(load(values + i + kLanes))));
    }
    return Floats(max_lanes(peak))[0];
}

INLINE float largest_size(const float* values, int count) { return largest<false>(values, count, size_bits); }

// Of any count.
INLINE float sum_of_squares(const float* values, int count) {
    Floats even{}, odd{};
    const auto add = [](Floats x, Floats& sum) { sum = fma(x, x, sum); };
    int i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes)
        add(load(values + i), even), add(load(values + i + kLanes), odd);
    for (; i < count; i += kLanes) add(load_some(values + i, count - i, 0), even);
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

INLINE void write_shorts(const float* values, int count, float scale, void* codes,
                         size_t pitch = kLineBytes) {
    write_codes<int16_t>(values, count, scale, codes, pitch, [](Ints) {});
}

// Just under sqrt(2 ** 31). By Cauchy-Schwarz the dot product of two vectors of this length fits in 32 bits
// however many values they have, and typical values still get 12 or 13 bits.
constexpr float kShortsLength = 46000;
// 12-bit weights are this much longer and their rows this much shorter, which makes both about as fine.
constexpr float kTwelveBitStretch = 4;

INLINE float scale_for_shorts(const float* values, int count, float length = kShortsLength,
                              float peak = 32760) {
    const float by_length = __builtin_sqrtf(sum_of_squares(values, count)) * (1 / length);
    const float by_peak = largest_size(values, count) * (1 / peak);
    return usable(by_length > by_peak ? by_length : by_peak);
}

INLINE float quantise_shorts(const float* values, int count, int16_t* codes) {
    const float scale = scale_for_shorts(values, count);
    write_shorts(values, count, scale, codes);
    return scale;
}

// Each code is within 8 of its value. A block's last quarter comes first, and settles the low nibbles of the
// others one after another. kernels.h says how.
float quantise_twelve_bits(const float* values, int count, int16_t* codes) {
    constexpr int kQuarter = kBlockInputs / 4;
    const float scale = scale_for_shorts(values, count, kShortsLength * kTwelveBitStretch, 32750);
    const float inverse = 1 / scale;
    for (int block = 0; block < count; block += kBlockInputs) {
        for (int first = block; first < block + kQuarter; first += kLanes) {
            Ints owed{};
            UNROLL for (int i = first + kPlanes * kQuarter; i >= first; i -= kQuarter) {
                const Ints low = owed & 15;
                const Ints code =
                    round_to_ints((load(values + i) * inverse - to_floats(low)) / 16) * 16 + low;
                store_shorts(codes + i, code);
                owed = (owed ^ code) >> 4;
            }
        }
    }
    return scale;
}

// Whether a group's sums stay in shorts to its end. They fit, if each starts with its own share of the
// middle.
INLINE bool sums_in_shorts(const Matrix& matrix) {
    return kNibbleSumsAreShort && matrix.bits == 4 && matrix.group <= kBlockInputs;
}

template <bool Short>
INLINE float scale_for_bytes(const float* values, const Matrix& matrix) {
    const auto pair_bits = [](Floats x) { return max(size_bits(x), size_bits(x + swapped<1>(x))); };
    const float peak = kBytePairsSaturate && !sums_in_shorts(matrix)
                           ? largest<Short>(values, matrix.group, pair_bits)
                           : largest<Short>(values, matrix.group, size_bits);
    return usable(peak * (1.0f / 127));
}

INLINE GroupScale group_scale(const Matrix& matrix, float scale, Ints code_sums) {
    // A word's first two codes meet the low short, and the others the high one.
    const Ints pairs = sum_lanes<kLanes / 2, 2>(code_sums + swapped<1>(code_sums));
    const int32_t low = pairs[0], high = pairs[2], sum = low + high;
    if (sums_in_shorts(matrix)) return {scale, float(sum), -8 * high * 0x10000 | uint16_t(-8 * low)};
    return {scale, float(sum), sum * (matrix.bits == 8 ? kByteBias - 128 : -8)};
}

// Short groups are part of a line, and others are whole lines.
template <bool Short>
INLINE void quantise_groups(const float* values, float unit, const Matrix matrix, const Activations into,
                            int row, int first, int end) {
    const int group = matrix.group, code_bytes = matrix.in_shorts() ? 2 : 1;
    const float length = matrix.bits == 12 ? kShortsLength / kTwelveBitStretch : kShortsLength;
    const size_t pitch = into.rows * kLineBytes;
    // All scales come first, so that their slow divisions overlap.
    GroupScale* const first_scale = into.scales + first / group * into.rows + row;
    GroupScale* scales = first_scale;
    for (int i = first; i < end; i += group, scales += into.rows)
        scales->scale = code_bytes == 2 ? scale_for_shorts(values + i, group, length)
                                        : scale_for_bytes<Short>(values + i, matrix);
    scales = first_scale;
    for (size_t i = first; i < size_t(end); i += group, scales += into.rows) {
        uint8_t* codes = into.codes + i * code_bytes / kLineBytes * pitch + row * kLineBytes + i % kLineBytes;
        const float scale = scales->scale, inverse = 1 / scale;
        Ints sums{};
        if constexpr (Short) {
            for (int lane = 0; lane < group; lane += kLanes) {
                const Ints code = round_to_ints(load(values + i + lane) * inverse);
                store_bytes(codes + lane, code);
                sums += code;
            }
        } else if (code_bytes == 2) {
            write_shorts(values + i, group, scale, codes, pitch);
        } else {
            write_codes<int8_t>(values + i, group, scale, codes, pitch, [&](Ints code) { sums += code; });
        }
        *scales = group_scale(matrix, scale * unit, sums);
    }
}

// What the norm multiplies a row by, besides its weight.
INLINE float norm_factor(const float* source, const Prologue& prologue) {
    if (!prologue.norm_weight) return 1;
    return 1 /
           __builtin_sqrtf(sum_of_squares(source, prologue.width) / prologue.width + prologue.norm_epsilon);
}

void quantise_row(const float* source, const Prologue& prologue, const Matrix& matrix,
                  const Activations& into, int row, int first, int end, float* values) {
    const int width = prologue.width + prologue.repeats;
    const float* weights = prologue.norm_weight ? prologue.norm_weight : prologue.balance;
    // The norm's divisor goes into the scales, so that nothing waits for it.
    const float unit = norm_factor(source, prologue);
    if (const int32_t* order = prologue.permutation) {
        for (int i = first; i < lesser(end, width); ++i) values[i] = source[order[i]];
        source = values;
    }
    copy_blocks<kBlockInputs>(source + first, weights ? weights + first : nullptr, lesser(end, width) - first,
                              matrix.rotated, values + first, end - first);
    if (matrix.group < kBlockInputs) quantise_groups<true>(values, unit, matrix, into, row, first, end);
    else quantise_groups<false>(values, unit, matrix, into, row, first, end);
}

void quantise_remainder(const float* source, const Prologue& prologue, const Matrix& matrix,
                        const Activations& into, int row, float* values) {
    quantise_row(source, prologue, matrix, into, row, 0, matrix.inputs, values);
    for (float* group = values; group < values + matrix.inputs; group += matrix.group) {
        const float scale = scale_for_bytes<true>(group, matrix), inverse = 1 / scale;
        for (float* x = group; x < group + matrix.group; x += kLanes)
            store(x, load(x) - to_floats(round_to_ints(load(x) * inverse)) * scale);
    }
    const float unit = norm_factor(source, prologue);
    if (matrix.group < kBlockInputs) quantise_groups<true>(values, unit, matrix, into, row, 0, matrix.inputs);
    else quantise_groups<false>(values, unit, matrix, into, row, 0, matrix.inputs);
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

    INLINE Grid storable() const {
        return {as_half(scale < 0x1p-24f ? 0x1p-24f : scale), as_half(offset), half};
    }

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
            grid.scale = usable((high - low) / (2 * half - 1 + (count > kBlockInputs ? 3 : 1.5f) * clipped));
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

void rotate(float* values, int count) {
    copy_blocks<kBlockInputs>(values, nullptr, count, true, values, count);
}

void quantise_weights(float* values, const Matrix& format, void* codes, float* scales, float* offsets) {
    if (format.rotated) rotate(values, format.inputs);
    for (int start = 0, group = 0; start < format.inputs; start += format.group, ++group) {
        if (format.in_shorts()) {
            int16_t* shorts = static_cast<int16_t*>(codes) + start;
            scales[group] = format.bits == 12 ? quantise_twelve_bits(values + start, format.group, shorts)
                                              : quantise_shorts(values + start, format.group, shorts);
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
