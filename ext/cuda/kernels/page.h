// A page's keys or values for one KV head in shared memory, and their products with a warp's 16 queries.
#pragma once

#include "lines.h"

namespace treadle::gpu {

template <int Width, int Bits, int Threads>
struct Page {
    static constexpr unsigned kPairs = 16 / Bits;  // in a word
    static constexpr int kPieces = Width * Bits / 8 / kPiece, kBytes = kPageTokens * kPieces * kPiece;
    static constexpr int kCutBytes = std::min(kPieces, 8) * kPiece;  // of a line; see `place`

    // Among the elements of a head, where the lane's pair for a band of eight starts.
    DEVICE static int element(unsigned band) {
        return 2 * ((band / kPairs * 4 + member()) * kPairs + band % kPairs);
    }

    // Later tokens may hold anything, so they come as zeros.
    DEVICE static void copy(uint8_t* target, const uint8_t* source, int tokens) {
        const int own = threadIdx.x * kPiece, real = tokens * kCutBytes - own;
        UNROLL for (int at = 0; at < kBytes; at += Threads * kPiece)
            copy_async(target + own + at, source + own + at, at % (kPageTokens * kCutBytes) < real);
    }

    // The queries' products with the keys of so many bands of tokens.
    template <int Bands>
    DEVICE static void score(float4 (&scores)[Bands], const uint4 (&queries)[Width / 16], const uint8_t* keys,
                             int first_token) {
        UNROLL for (int i = 0; i < kPieces / 2 * Bands / 2; ++i) {
            const int piece = i / (Bands / 2) * 2, band = i % (Bands / 2) * 2;
            const uint4 words = load<false>(keys, first_token + band * kBand, piece);
            UNROLL for (unsigned j = 0; j < 2 * kPairs; ++j) {
                const int step = j / 2, later = j % 2;
                mma(scores[band + later], queries[piece / 2 * kPairs + step],
                    {pair(words, 2 * step, later), pair(words, 2 * step + 1, later)});
            }
        }
    }

    // Adds the weighted values, for so many bands of their elements.
    template <unsigned Bands>
    DEVICE static void add(float4 (&sums)[Bands], const uint4 (&weights)[kPageTokens / 16],
                           const uint8_t* values, unsigned part) {
        constexpr unsigned kAtOnce = Bands < 2 * kPairs ? Bands : 2 * kPairs, kLoads = Bands / kAtOnce;
        UNROLL for (unsigned i = 0; i < kPageTokens / 16 * kLoads; ++i) {
            const unsigned step = i / kLoads, first = i % kLoads * kAtOnce, band = part * Bands + first;
            const uint4 words = load<true>(values, 16 * step, band / (2 * kPairs) * 2);
            UNROLL for (unsigned k = 0; k < kAtOnce; ++k)
                mma(sums[first + k], weights[step],
                    {pair(words, band % (2 * kPairs) + k, 0), pair(words, band % (2 * kPairs) + k, 1)});
        }
    }

private:
    // Two pieces of 16 tokens: the first of the earlier tokens, of the later ones, then the same of the
    // second.
    template <bool Transposed>
    DEVICE static uint4 load(const uint8_t* lines, int first_token, int first_piece) {
        return load_matrices<Transposed>(lines +
                                         place(kPageTokens, kPieces, lane() % 16, first_piece + lane() / 16) +
                                         first_token * kCutBytes);
    }

    DEVICE static uint32_t pair(uint4 words, unsigned band, int later) {
        return levels_of<Bits>(word_of(words, band / kPairs * 2 + later), band % kPairs);
    }
};

}  // namespace treadle::gpu
