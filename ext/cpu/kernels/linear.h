// Packed weights times quantised rows. Sums within a group are exact integers.
#pragma once

#include "planes.h"
#include "product.h"

namespace treadle {
namespace {

// A tile takes a run of inputs at a time: a whole group of a fixed size, or a line of codes if Group is 0.
template <int Bits, int Group, bool Offsets>
struct Form {
    static constexpr int kBits = Bits, kRunBytes = Group ? Group : kLineBytes,
                         kRun = kRunBytes / (Bits == 16 ? 2 : 1);
    static constexpr int kStepBytes = Bits == 4 ? 64 : 128, kScaleBytes = Bits == 16 ? 4 : 2;
    static constexpr bool kOffsets = Offsets, kRunIsGroup = Group > 0;
    static constexpr bool kSumsShorts = Bits == 4 && kNibbleSumsAreShort;
    // Whether the sums' start cancels the middle of the codes, which then costs no arithmetic.
    static constexpr bool kHasStart = Bits == 8 || kSumsShorts;
};

template <class Body>
INLINE void with_form(const Matrix& matrix, Body body) {
    const auto with_offsets = [&]<int Bits, int Group>() {
        if (matrix.has_offsets) body(Form<Bits, Group, true>{});
        else body(Form<Bits, Group, false>{});
    };
    const auto with_group = [&]<int Bits>() {
        if (matrix.group == 16) return with_offsets.template operator()<Bits, 16>();
        if (matrix.group == 32) return with_offsets.template operator()<Bits, 32>();
        if constexpr (Bits == 4 && kNibbleSumsAreShort) {
            if (matrix.group == 64) return with_offsets.template operator()<Bits, 64>();
        }
        with_offsets.template operator()<Bits, 0>();
    };
    if (matrix.bits == 16) body(Form<16, 0, false>{});
    else if (matrix.bits == 8) with_group.template operator()<8>();
    else with_group.template operator()<4>();
}

// A strip is a vector from each half of a panel. Adds one word of each row's codes to its sums.
template <class F, int R>
INLINE void dot_step(Ints (&sums)[R][2], const uint8_t* weights, const uint8_t* codes) {
    Ints halves[2] = {load<Ints>(weights)};
    if constexpr (F::kBits == 4) {
        halves[1] = high_nibbles(halves[0]);
        halves[0] &= 0x0f0f0f0f;
    } else {
        halves[1] = load<Ints>(weights + 64);
    }
    UNROLL for (int r = 0; r < R; ++r) {
        const Ints x = splat(load<int32_t>(codes + r * kLineBytes));
        UNROLL for (int h = 0; h < 2; ++h) {
            if constexpr (F::kBits == 16) dot_shorts(sums[r][h], halves[h], x);
            if constexpr (F::kBits == 8) dot_bytes(sums[r][h], halves[h], x);
            if constexpr (F::kBits == 4) dot_nibbles(sums[r][h], halves[h], x);
        }
    }
}

// Adds a strip's sums over one group to its totals. `factors` are its scales, and later its offsets.
template <class F, int R>
INLINE void add_group(Floats (*totals)[2], Ints (&sums)[R][2], const uint8_t* factors,
                      const GroupScale* row_scales) {
    if constexpr (F::kBits == 4 && !F::kSumsShorts) {
        UNROLL for (int r = 0; r < R; ++r)
            finish_nibbles(sums[r][0], sums[r][1]);
    }
    const auto read = [&](int first) {
        const uint8_t* from = factors + first * F::kScaleBytes;
        return F::kBits == 16 ? load(from) : load_halves(from);
    };
    constexpr bool kHasMiddle = F::kBits == 4 && !F::kHasStart;
    UNROLL for (int h = 0; h < 2; ++h) {
        const Floats scales = read(h * kHalfPanel);
        Floats zeros = splat(kHasMiddle ? -8.0f : -0.0f);
        if constexpr (F::kOffsets) zeros -= read(kPanelColumns + h * kHalfPanel);
        UNROLL for (int r = 0; r < R; ++r) {
            Floats dot = to_floats(sums[r][h]);
            if constexpr (F::kOffsets || kHasMiddle) dot = fma(zeros, splat(row_scales[r].sum), dot);
            totals[r][h] = fma(dot, scales * row_scales[r].scale, totals[r][h]);
        }
    }
}

// R rows times `Across` strips of each of the bundle's first `Panels`. A bundle with fewer repeats its last.
// `run_steps(add_step)` goes through the steps of a run.
template <class F, int Panels, int Across, int R, class RunSteps>
INLINE void multiply_strips(Floats (&totals)[Panels * Across][R][2], const Product& product, int row,
                            int column, RunSteps run_steps) {
    constexpr int kStrips = Panels * Across;
    // Shorts have room for one run, so a longer group's are added up outside them.
    constexpr bool kInParts = F::kSumsShorts && !F::kRunIsGroup;
    const Matrix& matrix = product.matrix;
    const int groups = matrix.inputs / matrix.group, runs = F::kRunIsGroup ? 1 : matrix.group / F::kRun;
    const size_t rows = product.activations.rows;
    const uint8_t* codes = product.activations.codes + row * kLineBytes;
    const GroupScale* row_scales = product.activations.scales + row;
    const uint8_t* weights[Panels];
    UNROLL for (int p = 0; p < Panels; ++p)
        weights[p] = matrix.panels + product.bundle[lesser(p, product.bundle.count - 1)] * matrix.panel_bytes;
    const auto at = [&](int strip, int bytes_a_column) {
        return weights[strip / Across] + (column + strip % Across * kLanes) * bytes_a_column;
    };
    const auto advance = [&](int bytes) {
        UNROLL for (int p = 0; p < Panels; ++p)
            weights[p] += bytes;
    };

    int in_line = 0;
    for (int g = 0; g < groups; ++g, row_scales += rows) {
        Ints sums[kStrips][R][2];
        UNROLL for (int s = 0; s < kStrips; ++s) {
            UNROLL for (int r = 0; r < R; ++r)
                sums[s][r][0] = sums[s][r][1] = F::kHasStart ? splat(row_scales[r].start) : Ints{};
        }
        int left = runs;
        do {
            Ints parts[kStrips][R][2] = {};
            auto& into = kInParts ? parts : sums;
            run_steps([&](int step) __attribute__((always_inline)) {
                UNROLL for (int s = 0; s < kStrips; ++s)
                    dot_step<F>(into[s], at(s, 4) + step * F::kStepBytes, codes + in_line + step * 4);
            });
            UNROLL for (int s = 0; s < kStrips * F::kSumsShorts; ++s) {
                UNROLL for (int r = 0; r < R; ++r) {
                    finish_nibbles(into[s][r][0], into[s][r][1]);
                    if constexpr (kInParts) sums[s][r][0] += parts[s][r][0], sums[s][r][1] += parts[s][r][1];
                }
            }
            advance(F::kRunBytes / 4 * F::kStepBytes);
            if constexpr (F::kRunIsGroup) in_line = (in_line + F::kRunBytes) % kLineBytes;
            if (in_line == 0) codes += rows * kLineBytes;
        } while (--left);
        UNROLL for (int s = 0; s < kStrips; ++s)
            add_group<F>(totals[s], sums[s], at(s, F::kScaleBytes), row_scales);
        advance(kPanelColumns * F::kScaleBytes * (1 + F::kOffsets));
    }
}

// One strip of a lone panel.
template <class F, int R>
__attribute__((noinline)) void multiply_tile(const Product& product, int row, int column,
                                             Prefetcher& shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    Floats totals[1][R][2] = {};
    multiply_strips<F, 1, 1>(totals, product, row, column, [&](auto add_step) __attribute__((always_inline)) {
        UNROLL for (int step = 0; step < F::kRunBytes / 4; ++step) {
            // Narrow vectors go over a panel several times, so they need not ask for memory at every step.
            if (step % kTilesAcross == 0) prefetcher.step();
            add_step(step);
        }
    });
    shared_prefetcher = prefetcher;
    write_strip(product, 0, row, column, totals[0]);
}

// A whole bundle in one pass. The processor's own prefetcher follows each panel, and is quicker left alone.
template <class F, int R>
__attribute__((noinline)) void multiply_bundle(const Product& product) {
    Floats totals[kBundlePanels * kTilesAcross][R][2] = {};
    multiply_strips<F, kBundlePanels, kTilesAcross>(
        totals, product, 0, 0, [](auto add_step) __attribute__((always_inline)) {
            ROLLED for (int step = 0; step < F::kRunBytes / 4; ++step)
                add_step(step);
        });
    ROLLED for (int s = 0; s < product.bundle.count * kTilesAcross; ++s)
        write_strip(product, s / kTilesAcross, 0, s % kTilesAcross * kLanes, totals[s]);
}

// Adds two steps of a panel of shorts to every row's sums. The weights stay in registers, and the sums do
// not.
template <class F, int R>
INLINE void dot_two_steps(Ints (&sums)[kTilesAcross][R][2], const uint8_t* weights, const uint8_t* codes) {
    constexpr int kVectors = 2 * kTilesAcross, kBytes = 2 * F::kStepBytes;
    UNROLL for (int line = 0; line < kBytes; line += kLineBytes)
        __builtin_prefetch(weights + kBytes + line);
    Ints held[2 * kVectors];
    UNROLL for (int v = 0; v < 2 * kVectors; ++v)
        held[v] = load<Ints>(weights + v * sizeof(Ints));
    asm volatile("" : "+r"(codes));  // or the codes are splatted once for all panels, onto the stack
    UNROLL for (int r = 0; r < R; ++r) {
        const Ints first = splat(load<int32_t>(codes + r * kLineBytes)),
                   second = splat(load<int32_t>(codes + r * kLineBytes + 4));
        UNROLL for (int v = 0; v < kVectors; ++v) {
            Ints& home = sums[v % kTilesAcross][r][v / kTilesAcross];
            Ints sum = home;
            dot_shorts(sum, held[v], first), dot_shorts(sum, held[kVectors + v], second);
            home = sum;
        }
    }
}

// A bundle of 16-bit codes may have more rows than there are registers for, so its panels take turns.
template <class F, int R>
__attribute__((noinline)) void multiply_in_turns(const Product& product, Upcoming upcoming) {
    const Matrix& matrix = product.matrix;
    const int panels = product.bundle.count, runs = matrix.group / F::kRun;
    const size_t rows = product.activations.rows, pitch = product.bundle.spacing * matrix.panel_bytes;
    const uint8_t* weights = matrix.panels + product.bundle.first * matrix.panel_bytes;
    const uint8_t* codes = product.activations.codes;
    Floats totals[kBundlePanels][kTilesAcross][R][2] = {};
    for (int g = 0; g < matrix.inputs / matrix.group; ++g, weights += kPanelColumns * F::kScaleBytes) {
        Ints sums[kBundlePanels][kTilesAcross][R][2] = {};
        for (int run = 0; run < runs; ++run, codes += rows * kLineBytes) {
            ROLLED for (int word = 0; word < kLineBytes; word += 8, weights += 2 * F::kStepBytes) {
                ROLLED for (int p = 0; p < panels; ++p)
                    dot_two_steps<F>(sums[p], weights + p * pitch, codes + word);
            }
        }
        ROLLED for (int p = 0; p < panels; ++p) {
            UNROLL for (int s = 0; s < kTilesAcross; ++s)
                add_group<F>(totals[p][s], sums[p][s], weights + p * pitch + s * kLanes * F::kScaleBytes,
                             product.activations.scales + g * rows);
        }
    }
    ROLLED for (int p = 0; p < panels; ++p) {
        // Memory would stand idle meanwhile. The next bundle is nearly always spaced like this one.
        fetch(reinterpret_cast<const void*>(uintptr_t(upcoming.start) + p * pitch), 8 * kLineBytes);
        ROLLED for (int s = 0; s < kTilesAcross; ++s)
            write_strip(product, p, 0, s * kLanes, totals[p][s]);
    }
}

// One group of R rows times a strip of nibbles that are already apart.
template <class F, int R>
INLINE void add_unpacked(Floats (*totals)[2], const Ints (&weights)[F::kRunBytes / 4][2],
                         const uint8_t* factors, const uint8_t* codes, const GroupScale* row_scales) {
    Ints sums[R][2];
    UNROLL for (int r = 0; r < R; ++r)
        sums[r][0] = sums[r][1] = splat(row_scales[r].start);
    UNROLL for (int step = 0; step < F::kRunBytes / 4; ++step) {
        UNROLL for (int r = 0; r < R; ++r) {
            const Ints x = splat(load<int32_t>(codes + r * kLineBytes + step * 4));
            dot_nibbles(sums[r][0], weights[step][0], x), dot_nibbles(sums[r][1], weights[step][1], x);
        }
    }
    UNROLL for (int r = 0; r < R; ++r)
        finish_nibbles(sums[r][0], sums[r][1]);
    add_group<F>(totals, sums, factors, row_scales);
}

// Fewer rows do not repay the unpacking, and the totals of more crowd the first-level cache.
constexpr int kFewestRowsByGroups = 16, kMostRowsByGroups = 128;

// A lone panel of short groups of nibbles. A tile has no registers left for its totals, so nothing is lost by
// taking all rows through one group before the next: its weights are unpacked once, and rows are read in
// order.
template <class F>
__attribute__((noinline)) void multiply_by_groups(const Product& product, int row, int count,
                                                  Upcoming upcoming) {
    constexpr int kSteps = F::kRunBytes / 4, kCodeBytes = kSteps * F::kStepBytes;
    constexpr int kBytes = kCodeBytes + kPanelColumns * F::kScaleBytes * (1 + F::kOffsets);
    const Matrix& matrix = product.matrix;
    const Activations activations = product.activations;
    const uint8_t* weights = matrix.panels + product.bundle.first * matrix.panel_bytes;
    const int tiles = (count + kTileRows - 1) / kTileRows, low = count / tiles, higher = count % tiles;
    Floats totals[kTilesAcross][kMostRowsByGroups][2];
    for (auto& strip : totals) __builtin_memset(strip, 0, count * sizeof(strip[0]));
    for (size_t g = 0; g < size_t(matrix.inputs / F::kRun); ++g, weights += kBytes) {
        if ((g + 1) * kBytes <= upcoming.bytes) fetch(upcoming.start + g * kBytes, kBytes);
        const size_t input = g * F::kRun;
        const uint8_t* codes = activations.codes +
                               (input / kLineBytes * activations.rows + row) * kLineBytes +
                               input % kLineBytes;
        const GroupScale* row_scales = activations.scales + g * activations.rows + row;
        ROLLED for (int s = 0; s < kTilesAcross; ++s) {
            Ints unpacked[kSteps][2];
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const Ints both = load<Ints>(weights + step * F::kStepBytes + s * sizeof(Ints));
                unpacked[step][0] = both & 0x0f0f0f0f, unpacked[step][1] = high_nibbles(both);
            }
            const uint8_t* factors = weights + kCodeBytes + s * kLanes * F::kScaleBytes;
            for (int tile = 0, r = 0; tile < tiles; ++tile) {
                asm volatile("" : : "r"(unpacked) : "memory");  // leaves the registers to the sums
                with_tile_rows(low + (tile < higher), [&]<int R>() __attribute__((always_inline)) {
                    add_unpacked<F, R>(totals[s] + r, unpacked, factors, codes + r * kLineBytes,
                                       row_scales + r);
                    r += R;
                });
            }
        }
    }
    for (int r = 0; r < count; ++r) {
        UNROLL for (int s = 0; s < kTilesAcross; ++s) {
            Floats one[1][2] = {{totals[s][r][0], totals[s][r][1]}};
            write_strip(product, 0, row + r, s * kLanes, one);
        }
    }
}

template <class F>
INLINE void multiply_lone_panel(const Product& product, int row, int end_row, Upcoming upcoming) {
    if constexpr (F::kSumsShorts && F::kRunIsGroup) {
        if (end_row - row >= kFewestRowsByGroups) {
            for (int blocks = (end_row - row + kMostRowsByGroups - 1) / kMostRowsByGroups; blocks; --blocks) {
                const int count = (end_row - row) / blocks;
                multiply_by_groups<F>(product, row, count, blocks == 1 ? upcoming : Upcoming{});
                row += count;
            }
            return;
        }
    }
    int tiles = (end_row - row + kTileRows - 1) / kTileRows;
    Prefetcher prefetcher(upcoming, tiles * (product.matrix.inputs / (F::kBits == 16 ? 2 : 4)));
    for (; row < end_row; --tiles) {
        const int height = (end_row - row + tiles - 1) / tiles;  // even tiles: a low one wastes its loads
        for (int column = 0; column < kHalfPanel; column += kLanes)
            with_tile_rows(height, [&]<int R>() { multiply_tile<F, R>(product, row, column, prefetcher); });
        row += height;
    }
}

void multiply_panels(const Matrix& matrix, Bundle bundle, const Activations& activations, int row,
                     int end_row, const Epilogue& epilogue, Outputs outputs, Upcoming upcoming) {
    const Product product{matrix, activations, epilogue, bundle, outputs};
    if (matrix.bits == 12) return multiply_planes(product, row, end_row, upcoming);
    with_form(matrix, [&]<class F>(F) {
        if (bundle.count > 1 && end_row <= most_rows_for_bundles(F::kBits))
            return with_tile_rows<most_rows_for_bundles(F::kBits)>(end_row, [&]<int R>() {
                if constexpr (F::kBits == 16 && R > 1) multiply_in_turns<F, R>(product, upcoming);
                else multiply_bundle<F, R>(product);
            });
        for (int index = 0; index < bundle.count; ++index) {
            const Product lone{matrix, activations, epilogue, {bundle[index], 1, 1}, {outputs[index], 0}};
            const Upcoming next{matrix.panels + bundle[index + 1] * matrix.panel_bytes, matrix.panel_bytes};
            multiply_lone_panel<F>(lone, row, end_row, index + 1 < bundle.count ? next : upcoming);
        }
    });
}

}  // namespace
}  // namespace treadle
