// A warp's panel of a tile of weights, as the matrix instruction takes it.
//
// For each 16 inputs, member m of quad q has inputs 2m and 2m + 1 of outputs q and q + 8, then the same eight
// inputs further on. A packed panel has each lane's codes in that order, stored [piece][lane], and then for
// each quad and group the bfloat16 scale and shift of its two outputs.
//
// The scale makes up for the smallness of `codes_of` as far as its range allows, so that scale * code + shift
// is the weight over `kPackedUnit`.
#pragma once

#include "lines.h"

namespace treadle::gpu {

constexpr int kSteps = kChunk / 16;  // matrix instructions in a chunk
constexpr int kTilePanels = kChunk / kPanel;

template <int Bits, int Group>
struct Weights {
    static constexpr int kBits = Bits, kCodeBytes = kPanel * kChunk * Bits / 8;
    static constexpr int kTileBytes = tile_bytes(Bits, Group), kPanelBytes = kTileBytes / kTilePanels;

    struct alignas(Group < kChunk ? kPiece : sizeof(uint2)) Factors {
        uint2 of[kChunk / Group];
    };

    uint4 steps[kSteps];

    DEVICE void read(const uint8_t* tile) {
        const int panel = warp() % kTilePanels;
        if constexpr (Bits == 16) {
            UNROLL for (int step = 0; step < kSteps; ++step)
                steps[step] = load_matrices(
                    tile + place(kChunk, 8, panel * kPanel + lane() % 16, 2 * step + lane() / 16));
        } else {
            constexpr int kPairs = 16 / Bits;  // in a word
            const uint8_t* codes = tile + panel * kPanelBytes;
            uint4 pieces[Bits / 4];
            UNROLL for (int i = 0; i < Bits / 4; ++i)
                pieces[i] = as<uint4>(codes + (i * kLanes + lane()) * kPiece);
            const Factors factors = as<Factors>(codes + kCodeBytes + quad() * sizeof(Factors));
            const auto pair = [&](int index) {
                const uint32_t word = word_of(pieces[index / kPairs / 4], index / kPairs % 4);
                const uint2 own = factors.of[index / 4 * 16 / Group];
                return scale_and_shift(codes_of<Bits>(word, index % kPairs), index % 2 ? own.y : own.x);
            };
            UNROLL for (int step = 0; step < kSteps; ++step)
                steps[step] = {pair(4 * step), pair(4 * step + 1), pair(4 * step + 2), pair(4 * step + 3)};
        }
    }
};

// Calls the body with the `Weights` that read this matrix.
template <class Body>
void with_form(const Matrix& matrix, Body body) {
    const auto with_group = [&](auto bits) {
        constexpr int kBits = decltype(bits)::value;
        if (matrix.group == 16) body(Weights<kBits, 16>());
        else if (matrix.group == 32) body(Weights<kBits, 32>());
        else body(Weights<kBits, kChunk>());
    };
    if (matrix.bits == 16) body(Weights<16, kChunk>());
    else if (matrix.bits == 8) with_group(std::integral_constant<int, 8>());
    else with_group(std::integral_constant<int, 4>());
}

}  // namespace treadle::gpu
