// Writing tokens into the cache, and reading them back as plain rows.
//
// A tile of keys is 16 tokens by a chunk of the head, stored [tokens][chunk]. A tile of values is 16 elements
// of the head by the page's tokens, in the order in which attention's lanes come to hold their weights.
#include "head.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 4;

struct Place {
    uint32_t* word;
    int shift;

    DEVICE Place(uint8_t* tiles, int bits, int tile, Field field)
        : word(&as<uint32_t>(tiles + tile * kTileBytes<1> * bits + field.byte)), shift(field.shift) {}
};

DEVICE Place key_place(const Cache& cache, uint8_t* block, int token, int element) {
    const int tile = token / kPanel * (cache.padded_width() / kChunk) + element / kChunk;
    return {block, cache.key_bits, tile, Field(cache.key_bits, token % kPanel, element % kChunk)};
}

DEVICE Place value_place(const Cache& cache, uint8_t* block, int token, int element) {
    const int column = token / 32 * 32 + token % 8 / 2 * 8 + token % 32 / 8 * 2 + token % 2;
    return {block + cache.key_bytes(), cache.value_bits, element / kPanel,
            Field(cache.value_bits, element % kPanel, column)};
}

DEVICE float& scale_of(const Cache& cache, uint8_t* block, bool is_value, int token) {
    return as<float>(block + cache.code_bytes() + (is_value * kPageTokens + token) * sizeof(float));
}

DEVICE uint32_t encode(float level, int bits) {
    if (bits == 16) return to_bf16(level);
    return bits == 8 ? __float2int_rn(level) & 0xff : (__float2int_rn(level) + 8) & 0xf;
}

DEVICE float decode(Place place, int bits) {
    const uint32_t code = *place.word >> place.shift;
    return bits == 16 ? first_of(code) : bits == 8 ? float(int8_t(code)) : float(int(code & 0xf) - 8);
}

// An octet of a key fills whole words, which follow one another.
DEVICE void write_key(Place place, int bits, const float (&x)[8]) {
    const auto pair = [&](int i) { return encode(x[2 * i], bits) | encode(x[2 * i + 1], bits) << 16; };
    if (bits == 16) as<Octet>(place.word) = to_octet(x);
    else if (bits == 8) as<uint2>(place.word) = {pair(0) | pair(1) << 8, pair(2) | pair(3) << 8};
    else *place.word = pair(0) | pair(1) << 4 | pair(2) << 8 | pair(3) << 12;
}

DEVICE void write_value(Place place, int bits, float level) {
    const uint32_t code = encode(level, bits);
    uint8_t* byte = reinterpret_cast<uint8_t*>(place.word) + place.shift / 8;
    if (bits == 16) {
        as<uint16_t>(byte) = code;
    } else if (bits == 8) {
        *byte = code;
    } else {  // two tokens share the byte
        atomicAnd(place.word, ~(0xfu << place.shift));
        atomicOr(place.word, code << place.shift);
    }
}

__global__ void compute_turns(const Step* step, const Turns op) {
    const int row = blockIdx.x, i = threadIdx.x;
    await_previous();
    if (row >= step->rows[kAll] || i >= op.count) return;
    float2 turn;
    sincosf(float(step->at<int>(step->positions)[row]) * op.frequencies[i], &turn.y, &turn.x);
    op.turns[size_t(row) * op.count + i] = {turn.x * op.magnitude, turn.y * op.magnitude};
}

// A warp takes one head of four consecutive rows, whose values then land in the same sectors.
template <int Width>
__global__ void __launch_bounds__(kWarps* kLanes) store(const Step* step, const Store op) {
    constexpr int kChunks = Width / kChunk;
    const Cache& cache = op.cache;
    const int rows = step->rows[kAll], first_row = blockIdx.x * kHeadsPerWarp,
              head = blockIdx.y * kWarps + warp();
    const bool real = first_row + head_of_lane() < rows;
    const size_t row = min(first_row + head_of_lane(), rows - 1);
    const int slot = step->at<int>(step->slots)[row];
    await_previous();
    if (first_row >= rows || head >= cache.heads + 2 * cache.kv_heads) return;

    const bool is_value = head >= cache.heads + cache.kv_heads, packed = cache.key_bits < 16;
    const int width = cache.head_width, half = op.pairs;
    const float* source = op.heads + row * op.stride + head * width;
    float x[kChunks][8];
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const int element = first_element(chunk) + i, at = element < 2 * half ? element : 0;
            const bool second = at >= half, stays = is_value || element >= 2 * half;
            const float own = source[min(element, width - 1)],
                        other = second ? source[at - half] : -source[at + half];
            const float2 turn = op.turns[row * half + (second ? at - half : at)];
            x[chunk][i] = element >= width ? 0 : stays ? own : fmaf(own, turn.x, other * turn.y);
        }
    }
    if (packed) {
        UNROLL for (int chunk = 0; chunk < kChunks; ++chunk)
            rotate(x[chunk]);
    }
    if (head < cache.heads) {
        UNROLL for (int chunk = 0; chunk < kChunks; ++chunk)
            if (real)
                as<Octet>(op.queries + (row * cache.heads + head) * Width + first_element(chunk)) =
                    to_octet(x[chunk]);
        return;
    }

    const int bits = is_value ? cache.value_bits : cache.key_bits, token = slot % kPageTokens;
    uint8_t* block = cache.block(slot / kPageTokens, (head - cache.heads) % cache.kv_heads);
    if (packed) {
        float peak = 0x1p-40f, poison = 0;  // a maximum ignores NaN, but it has to reach the logits
        UNROLL for (int i = 0; i < kChunks * 8; ++i)
            peak = fmaxf(peak, fabsf(x[i / 8][i % 8])), poison = fmaf(x[i / 8][i % 8], 0, poison);
        const float scale = max_lanes<1, 8>(peak) / ((1 << (bits - 1)) - 0.501f) + sum_lanes<1, 8>(poison);
        const float inverse = 1 / scale;
        UNROLL for (int i = 0; i < kChunks * 8; ++i)
            x[i / 8][i % 8] *= inverse;
        if (real && lane() % 8 == 0) scale_of(cache, block, is_value, token) = scale;
    }
    if (!real) return;
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (is_value) {
            UNROLL for (int i = 0; i < 8; ++i)
                write_value(value_place(cache, block, token, first_element(chunk) + i), bits, x[chunk][i]);
        } else {
            write_key(key_place(cache, block, token, first_element(chunk)), bits, x[chunk]);
        }
    }
}

// Keys stay rotated, as the queries are.
__global__ void read_cache(const Step* step, const Cache cache, int pages, int tokens, Bf16* keys,
                           Bf16* values) {
    const int wanted = (blockIdx.x * kWarps + warp()) * kHeadsPerWarp + head_of_lane(), kv_head = blockIdx.y;
    const int position = min(wanted, tokens - 1), token = position % kPageTokens,
              width = cache.padded_width();
    const bool is_value = blockIdx.z, packed = cache.key_bits < 16;
    await_previous();
    uint8_t* block = cache.block(step->at<int>(pages)[position / kPageTokens], kv_head);
    const float scale = packed ? scale_of(cache, block, is_value, token) : 1;
    Bf16* target = (is_value ? values : keys) + (size_t(position) * cache.kv_heads + kv_head) * width;
    for (int chunk = 0; chunk < width / kChunk; ++chunk) {
        float x[8];
        UNROLL for (int i = 0; i < 8; ++i) {
            const int element = first_element(chunk) + i;
            x[i] = scale * (is_value ? decode(value_place(cache, block, token, element), cache.value_bits)
                                     : decode(key_place(cache, block, token, element), cache.key_bits));
        }
        if (packed && is_value) rotate(x);
        if (wanted < tokens) as<Octet>(target + first_element(chunk)) = to_octet(x);
    }
}

}  // namespace

void launch(const Turns& op, const Launch& launch) {
    start(compute_turns, dim3(launch.rows[kAll]), kMaxHeadWidth / 2, 0, launch, op);
}

void launch(const Store& op, const Launch& launch) {
    const Cache& cache = op.cache;
    const dim3 grid(divide_up(launch.rows[kAll], kHeadsPerWarp),
                    divide_up(cache.heads + 2 * cache.kv_heads, kWarps));
    with_width(cache, [&](auto width) {
        start(store<decltype(width)::value>, grid, kWarps * kLanes, 0, launch, op);
    });
}

void launch_read_cache(const Cache& cache, int pages, int tokens, Bf16* keys, Bf16* values,
                       const Launch& launch) {
    const dim3 grid(divide_up(tokens, kWarps * kHeadsPerWarp), cache.kv_heads, 2);
    start(read_cache, grid, kWarps * kLanes, 0, launch, cache, pages, tokens, keys, values);
}

}  // namespace treadle::gpu
