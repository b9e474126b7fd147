// Writing tokens into the cache, and reading them back as plain rows.
#include "head.h"
#include "moments.h"

namespace treadle::gpu {
namespace {

constexpr int kWarps = 4;

// The words that hold the lane's octet of a chunk, in one token's key or value.
DEVICE uint8_t* octet_of(const Cache& cache, uint8_t* block, bool is_value, int token, int chunk) {
    const int bits = is_value ? cache.value_bits : cache.key_bits, byte = first_element(chunk) * bits / 8;
    const int pieces = cache.padded_width() * bits / 8 / kPiece;
    return block + is_value * cache.key_bytes() + place(kPageTokens, pieces, token, byte / kPiece) +
           byte % kPiece;
}

DEVICE float& scale_of(const Cache& cache, uint8_t* block, bool is_value, int token) {
    return as<float>(block + cache.code_bytes() + (is_value * kPageTokens + token) * sizeof(float));
}

DEVICE uint32_t encode(float level, int bits) {
    return (__float2int_rn(level) + (1 << (bits - 1))) & ((1 << bits) - 1);
}

DEVICE void write_octet(uint8_t* words, int bits, const float (&x)[8]) {
    const auto pair = [&](int i) { return encode(x[2 * i], bits) | encode(x[2 * i + 1], bits) << 16; };
    if (bits == 16) as<Octet>(words) = to_octet(x);
    else if (bits == 8) as<uint2>(words) = {pair(0) | pair(1) << 8, pair(2) | pair(3) << 8};
    else as<uint32_t>(words) = pair(0) | pair(1) << 4 | pair(2) << 8 | pair(3) << 12;
}

DEVICE Octet read_octet(const uint8_t* words, int bits) {
    if (bits == 16) return as<Octet>(words);
    const auto pair = [&](int i) {
        return bits == 8 ? levels_of<8>(as<uint32_t>(words + i / 2 * 4), i % 2)
                         : levels_of<4>(as<uint32_t>(words), i);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

// N floats from `element` on, if they are wanted.
template <int N>
DEVICE Run<float, N> load_run(const float* values, int element, bool wanted) {
    return wanted ? as<Run<float, N>>(values + element) : Run<float, N>{};
}

// N elements of a head from `element` on, turned if they are among its first `pairs` pairs.
template <int N, class Load>
DEVICE void load_turned(float* x, Load load, int width, int element, const float2* turns, int pairs) {
    const bool turned = element < 2 * pairs, second = element >= pairs;
    const auto own = load(element, element < width),
               other = load(element + (second ? -pairs : pairs), turned);
    const auto turn = load_run<2 * N>(&turns->x, 2 * (element - second * pairs), turned);
    UNROLL for (int i = 0; i < N; ++i)
        x[i] = turned ? fmaf(own.at[i], turn.at[2 * i],
                             (second ? other.at[i] : -other.at[i]) * turn.at[2 * i + 1])
                      : own.at[i];
}

__global__ void compute_turns(const Step* step, const Turns op) {
    const int row = blockIdx.x, i = threadIdx.x;
    await_previous();
    if (row >= step->rows[kAll] || i >= op.count) return;
    float2 turn;
    sincosf(float(step->at<int>(step->positions)[row]) * op.frequencies[i], &turn.y, &turn.x);
    op.turns[size_t(row) * op.count + i] = {turn.x * op.magnitude, turn.y * op.magnitude};
}

// A warp takes one head of four rows. It loads N floats at a time.
template <int Width, int N, bool Normed>
__global__ void __launch_bounds__(kWarps* kLanes) store(const Step* step, const Store op) {
    constexpr int kChunks = Width / kChunk;
    const Cache& cache = op.cache;
    const int rows = step->rows[kAll], first_row = blockIdx.x * kHeadsPerWarp,
              head = blockIdx.y * kWarps + warp();
    const bool real = first_row + head_of_lane() < rows;
    const size_t row = min(first_row + head_of_lane(), rows - 1);
    const int slot = step->at<int>(step->slots)[row];
    const int width = cache.head_width, normed_heads = cache.heads + cache.kv_heads;
    if (Normed)
        prefetch_floats(op.norm.weight, normed_heads * width),
            prefetch_floats(op.norm.bias, normed_heads * width);
    prefetch_floats(op.centres, cache.kv_heads * width);
    await_previous();
    if (first_row >= rows || head >= cache.heads + 2 * cache.kv_heads) return;

    const bool is_value = head >= normed_heads, packed = cache.key_bits < 16;
    const float* source = op.heads + row * op.stride + head * width;
    Moments moments{};
    if (Normed)
        moments = moments_of(op.norm, source, lane() % 8, 8, [](float x) { return sum_lanes<1, 8>(x); });
    const auto load = [&](int element, bool wanted) {
        auto run = load_run<N>(source, element, wanted);
        if constexpr (Normed) {
            const bool normed = wanted && !is_value;
            const auto weight = load_run<N>(op.norm.weight, head * width + element, normed),
                       bias = load_run<N>(op.norm.bias, head * width + element, normed && op.norm.bias);
            UNROLL for (int i = 0; i < N; ++i)
                run.at[i] = normed ? moments.normalised(run.at[i], weight.at[i], bias.at[i]) : run.at[i];
        }
        return run;
    };
    float x[kChunks][8];
    UNROLL for (int i = 0; i < 8 * kChunks; i += N)
        load_turned<N>(x[i / 8] + i % 8, load, width, first_element(i / 8) + i % 8, op.turns + row * op.pairs,
                       is_value ? 0 : op.pairs);
    if (op.centres && head >= cache.heads && !is_value) {
        UNROLL for (int i = 0; i < 8 * kChunks; ++i) {
            const int element = first_element(i / 8) + i % 8;
            x[i / 8][i % 8] -= element < width ? op.centres[(head - cache.heads) * width + element] : 0;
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
        if (real && lane() % 8 == 0) scale_of(cache, block, is_value, token) = scale * kLevelUnit;
    }
    if (!real) return;
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk)
        write_octet(octet_of(cache, block, is_value, token, chunk), bits, x[chunk]);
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
        const Octet levels = read_octet(octet_of(cache, block, is_value, token, chunk),
                                        is_value ? cache.value_bits : cache.key_bits);
        float x[8];
        UNROLL for (int i = 0; i < 4; ++i)
            x[2 * i] = scale * first_of(word_of(levels, i)),
                  x[2 * i + 1] = scale * second_of(word_of(levels, i));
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
        constexpr int kWidth = decltype(width)::value;
        const bool aligned = cache.head_width % 4 == 0 && op.pairs % 4 == 0;
        const auto plain = aligned ? store<kWidth, 4, false> : store<kWidth, 1, false>;
        const auto normed = aligned ? store<kWidth, 4, true> : store<kWidth, 1, true>;
        start(op.norm.weight ? normed : plain, grid, kWarps * kLanes, 0, launch, op);
    });
}

void launch_read_cache(const Cache& cache, int pages, int tokens, Bf16* keys, Bf16* values,
                       const Launch& launch) {
    const dim3 grid(divide_up(tokens, kWarps * kHeadsPerWarp), cache.kv_heads, 2);
    start(read_cache, grid, kWarps * kLanes, 0, launch, cache, pages, tokens, keys, values);
}

}  // namespace treadle::gpu
