// The layout of a cache block, and writing a token into it.
//
// Keys and values are signed integers with a scale a token. Both are laid out as the weights of a product
// with 16-bit rows: keys as panels of 32 tokens over the head's width, values as panels of 32 elements
// over the page's tokens. A step of a panel is two halves of 16 lanes, each lane a pair of shorts. Below
// 16 bits, consecutive halves share their shorts as bit fields.
#pragma once

#include "quantise.h"

namespace treadle {
namespace {

// 64 tokens of weight 8191 and value 4095 just fit in 32 bits.
constexpr float kLargestWeight = 8191, kLargestValue = 4095;

struct TokenScales {
    float key[kPageTokens];
    // A value's scale joins its token's score, so that the weights can be rounded to integers.
    float log2_value[kPageTokens];
    float inverse_value[kPageTokens];
};

struct Block {
    uint8_t* keys;
    uint8_t* values;
    TokenScales* scales;

    INLINE Block(const CacheLayer& cache, int page, int kv_head) {
        const int bytes_per_bit = kPageTokens * cache.padded_width / 8;
        keys = cache.block(page, kv_head);
        values = keys + bytes_per_bit * cache.key_bits;
        scales = reinterpret_cast<TokenScales*>(values + bytes_per_bit * cache.value_bits);
    }
};

template <int Bits>
constexpr int panel_bytes(int inputs) {
    return inputs * kPanelColumns * Bits / 8;
}

template <int Bits>
INLINE Ints read_half(const uint8_t* panel, int half) {
    constexpr int kFields = 16 / Bits;
    const auto shorts = load<UnsignedShorts>(panel + half / kFields * 64);
    return Ints(Shorts(shorts << (16 - Bits * (half % kFields + 1))) >> (16 - Bits));
}

template <int Bits>
INLINE void write_keys(uint8_t* keys, int width, unsigned slot, const int16_t* codes) {
    constexpr unsigned kFields = 16 / Bits;
    uint8_t* lane = keys + slot / kPanelColumns * panel_bytes<Bits>(width) + slot % kHalfPanel * 4;
    for (int step = 0; step < width / 2; ++step) {
        const unsigned half = 2 * step + slot / kHalfPanel % 2, shift = half % kFields * Bits;
        const uint32_t mask = 0x10001u * ((1u << Bits) - 1) << shift;
        uint8_t* word = lane + half / kFields * 64;
        store(word, (load<uint32_t>(word) & ~mask) | (load<uint32_t>(codes + 2 * step) << shift & mask));
    }
}

template <int Bits>
INLINE void write_values(uint8_t* values, int width, unsigned slot, const float* head, float scale) {
    constexpr unsigned kFields = 16 / Bits;
    const float inverse = 1 / scale;
    for (int i = 0; i < width; i += kLanes) {
        const unsigned half = slot / 2 * 2 + i / kHalfPanel % 2,
                       shift = slot % 2 * 16 + half % kFields * Bits;
        const uint32_t mask = ((1u << Bits) - 1) << shift;
        uint8_t* words = values + i / kPanelColumns * panel_bytes<Bits>(kPageTokens) + half / kFields * 64 +
                         i % kHalfPanel * 4;
        store(words, (load<Words>(words) & ~mask) |
                         (Words(round_to_ints(load(head + i) * inverse)) << shift & mask));
    }
}

// Asks for the lines that hold a token.
INLINE void fetch_slot(const CacheLayer& cache, const Block& block, int slot) {
    const int width = cache.padded_width, key_panel = panel_bytes<1>(width) * cache.key_bits;
    fetch(block.keys + slot / kPanelColumns * key_panel, key_panel);
    for (int first = 0; first < width; first += kPanelColumns) {
        const int inputs = first / kPanelColumns * kPageTokens + slot / 2 * 2;
        fetch(block.values + panel_bytes<1>(inputs) * cache.value_bits, panel_bytes<1>(2) * cache.value_bits);
    }
    fetch(block.scales, sizeof(TokenScales));
}

// Narrow codes are rotated first, since a few channels of a head are far larger than the rest.
INLINE void copy_head(const float* from, int count, int bits, float* head, int padded) {
    if (padded % 64 == 0) copy_blocks<64>(from, nullptr, count, bits < 16, head, padded);
    else copy_blocks<32>(from, nullptr, count, bits < 16, head, padded);
}

template <class Body>
INLINE void with_cache_bits(const CacheLayer& cache, Body body) {
    if (cache.key_bits == 16) body.template operator()<16, 16>();
    else if (cache.value_bits == 8) body.template operator()<8, 8>();
    else if (cache.key_bits == 8) body.template operator()<8, 4>();
    else body.template operator()<4, 4>();
}

INLINE void turn_head(float* __restrict first, float* __restrict second, const float* turn, int half) {
    for (int i = 0; i < half; ++i) {
        const float a = first[i], b = second[i], cosine = turn[i], sine = turn[half + i];
        first[i] = a * cosine - b * sine;
        second[i] = b * cosine + a * sine;
    }
}

template <int Bits>
constexpr float kLargestCode = Bits == 16 ? kLargestValue : (1 << (Bits - 1)) - 0.501f;

void rotate_and_store(const CacheLayer& cache, int kv_head, float* row, const float* turn, int pairs,
                      const float* centre, Position position) {
    const int width = cache.head_width, padded = cache.padded_width, sharers = cache.heads / cache.kv_heads;
    float* key = row + (cache.heads + kv_head) * width;
    for (int h = 0; h <= sharers; ++h) {
        float* head = h < sharers ? row + (kv_head * sharers + h) * width : key;
        turn_head(head, head + pairs, turn, pairs);
    }
    for (int i = 0; centre && i < width; ++i) key[i] -= centre[i];
    const Block block(cache, position.pages[position.index / kPageTokens], kv_head);
    const int slot = position.index % kPageTokens;
    with_cache_bits(cache, [&]<int KeyBits, int ValueBits>() {
        alignas(64) float head[kMaxHeadWidth];
        alignas(64) int16_t codes[kMaxHeadWidth];
        copy_head(key, width, KeyBits, head, padded);
        float& key_scale = block.scales->key[slot];
        if constexpr (KeyBits == 16) {
            key_scale = quantise_shorts(head, padded, codes);
        } else {
            key_scale = usable(largest_size(head, padded) / kLargestCode<KeyBits>);
            write_shorts(head, padded, key_scale, codes);
        }
        write_keys<KeyBits>(block.keys, padded, slot, codes);

        copy_head(key + cache.kv_heads * width, width, ValueBits, head, padded);
        const float scale = usable(largest_size(head, padded) / kLargestCode<ValueBits>);
        block.scales->log2_value[slot] = __builtin_log2f(scale);
        block.scales->inverse_value[slot] = 1 / scale;
        write_values<ValueBits>(block.values, padded, slot, head, scale);
    });
}

}  // namespace
}  // namespace treadle
