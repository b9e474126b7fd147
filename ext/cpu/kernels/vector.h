// Vector arithmetic that is the same on every instruction set.
#pragma once

#include <utility>

namespace treadle {
namespace {

constexpr float kLog2E = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
    return Ints{Lane...};
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
constexpr Ints kLaneNumbers = lane_numbers(kEachLane);

template <int Distance, class V, int... Lane>
INLINE V swapped(V x, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
    return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

// Lane i trades places with lane i ^ Distance.
template <int Distance, class V>
INLINE V swapped(V x) {
    return swapped<Distance>(x, kEachLane);
}

// The two reductions leave their result in every lane.
template <int Distance = kLanes / 2, int Until = 0, class V>
INLINE V sum_lanes(V x) {
    if constexpr (Distance == Until) return x;
    else return sum_lanes<Distance / 2, Until>(x + swapped<Distance>(x));
}

INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }

template <int Distance = kLanes / 2, class V>
INLINE V max_lanes(V x) {
    if constexpr (Distance == 0) return x;
    else return max_lanes<Distance / 2>(max(x, swapped<Distance>(x)));
}

INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// The first `count` floats, then `filler`.
INLINE Floats load_some(const float* from, int count, float filler) {
    if (count >= kLanes) return load(from);
    Floats x = splat(filler);
    for (int lane = 0; lane < count; ++lane) x[lane] = from[lane];
    return x;
}

INLINE void store_some(float* to, int count, Floats x) {
    if (count >= kLanes) return store(to, x);
    for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

// 2 ** x for x up to 100, within 3e-7, or within 1e-4 if Rough. A NaN stays one. Never less than 2 ** -100,
// which keeps products clear of denormals.
template <bool Rough = false>
INLINE Floats exp2(Floats x) {
    return exp2_from_fraction(max(splat(-100.0f), x), [](Floats fraction) {
        constexpr float kFine[] = {1.86713102e-03f, 9.01702829e-03f, 5.57999146e-02f,
                                   2.40164450e-01f, 6.93151312e-01f, 1};
        constexpr float kRough[] = {7.70671024e-02f, 2.27644925e-01f, 6.95116802e-01f, 1};
        const float* terms = Rough ? kRough : kFine;
        Floats power = splat(terms[0]);
        UNROLL for (int i = 1; i < (Rough ? 4 : 6); ++i)
            power = fma(power, fraction, splat(terms[i]));
        return power;
    });
}

INLINE Floats silu(Floats x) { return x / (1.0f + exp2(min(x * -kLog2E, splat(100.0f)))); }

template <int Distance = 1>
INLINE Floats hadamard_lanes(Floats x) {
    if constexpr (Distance == kLanes) return x;
    else {
        const Floats signs = (kLaneNumbers & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
        return hadamard_lanes<Distance * 2>(fma(x, signs, swapped<Distance>(x)));
    }
}

// The orthonormal Hadamard transform. It spreads an outlier over its block, keeps dot
// products, and is its own inverse.
template <int Vectors>
INLINE void hadamard(Floats (&x)[Vectors]) {
    UNROLL for (int v = 0; v < Vectors; ++v)
        x[v] = hadamard_lanes(x[v]);
    UNROLL for (int distance = 1; distance < Vectors; distance *= 2) {
        UNROLL for (int v = 0; v < Vectors; ++v) {
            if (v & distance) continue;
            const Floats a = x[v], b = x[v + distance];
            x[v] = a + b;
            x[v + distance] = a - b;
        }
    }
    UNROLL for (int v = 0; v < Vectors; ++v)
        x[v] *= 1 / __builtin_sqrtf(Vectors * kLanes);
}

// Copies `count` floats, times `factors` if there are any, into `padded` floats, a block of Size at a time.
template <int Size>
INLINE void copy_blocks(const float* from, const float* factors, int count, bool rotate, float* to,
                        int padded) {
    constexpr int kVectors = Size / kLanes;
    const auto copy = [&](int first, auto read) {
        Floats x[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
            x[v] = read(from, first + v * kLanes);
        if (factors) {
            UNROLL for (int v = 0; v < kVectors; ++v)
                x[v] *= read(factors, first + v * kLanes);
        }
        if (rotate) hadamard(x);
        UNROLL for (int v = 0; v < kVectors; ++v)
            store(to + first + v * kLanes, x[v]);
    };
    int first = 0;
    for (; first + Size <= count; first += Size)
        copy(first, [](const float* values, int i) { return load(values + i); });
    for (; first < padded; first += Size)
        copy(first, [&](const float* values, int i) { return load_some(values + i, count - i, 0); });
}

INLINE void fetch(const void* start, int bytes) {
    for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(static_cast<const char*>(start) + i);
}

// Asks for memory up to two lines at a time from inside a loop, so that fetching overlaps arithmetic.
class Prefetcher {
public:
    // What the steps cannot cover is asked for at once.
    Prefetcher(Upcoming upcoming, int steps) {
        const int at_once = greater(int(upcoming.bytes) - steps * 2 * kLineBytes, 0);
        fetch(upcoming.start, at_once);
        next_ = uintptr_t(upcoming.start) + at_once;
        stride_ = (int(upcoming.bytes) - at_once + steps - 1) / steps;
    }

    INLINE void step() {
        __builtin_prefetch(reinterpret_cast<const void*>(next_));
        __builtin_prefetch(reinterpret_cast<const void*>(next_ + kLineBytes));
        next_ += stride_;
    }

private:
    uintptr_t next_;
    size_t stride_;
};

// Calls body.operator()<rows>(), so that a tile's sums can live in registers.
template <int Most = kTileRows, class Body>
INLINE void with_tile_rows(int rows, Body body) {
    if constexpr (Most > 1) {
        if (rows < Most) return with_tile_rows<Most - 1>(rows, body);
    }
    body.template operator()<Most>();
}

// A tile takes one vector from each half of a panel.
constexpr int kTilesAcross = kHalfPanel / kLanes;

}  // namespace
}  // namespace treadle
