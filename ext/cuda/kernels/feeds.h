// A thread's part in copying a matrix to shared memory, `Depth` chunks at a time.
//
// Chunks past the last come as zeros. Lines past the last are not copied, and their results are dropped.
#pragma once

#include "lines.h"

namespace treadle::gpu {

// From plain rows of bfloat16, to [chunk][line].
template <int Lines, int Depth, int Threads>
class PlainFeed {
public:
    DEVICE PlainFeed(const void* rows, int chunks, int first_line, int end_line, int first_chunk)
        : source_(static_cast<const uint8_t*>(rows) +
                  (size_t(first_line + line()) * chunks + first_chunk) * kLineBytes + piece() * kPiece),
          step_(chunks * kLineBytes * kLinesAtOnce),
          lines_left_(min(end_line - first_line, Lines) - line()) {}

    DEVICE void copy(uint8_t* target, int chunks_left) {
        const uint8_t* source = source_;
        UNROLL for (int next = 0; next < Lines; next += kLinesAtOnce, source += step_)
            copy_async(target + place(Lines, kPieces, line() + next % 8, piece()) + next / 8 * 8 * kLineBytes,
                       source, Depth == 1 || piece() / 8 < chunks_left, next < lines_left_);
        source_ += Depth * kLineBytes;
    }

private:
    static constexpr int kPieces = 8 * Depth, kLinesAtOnce = Threads / kPieces;
    DEVICE static int line() { return threadIdx.x / kPieces; }
    DEVICE static int piece() { return threadIdx.x % kPieces; }

    const uint8_t* source_;
    const unsigned step_;
    const int lines_left_;
};

// From packed tiles, to [tile][chunk].
template <int Tiles, int TileBytes, int Depth, int Threads>
class PackedFeed {
public:
    DEVICE PackedFeed(const uint8_t* tiles, int chunks, int first_line, int end_line, int first_chunk)
        : source_(tiles + (size_t(first_line / kChunk) * chunks + first_chunk) * TileBytes + own()),
          step_(chunks * TileBytes),
          tiles_left_((end_line - first_line) / kChunk) {}

    DEVICE void copy(uint8_t* target, int chunks_left) {
        const uint8_t* source = source_;
        const int bytes_left = chunks_left * TileBytes - own();
        UNROLL for (int tile = 0; tile < Tiles; ++tile, source += step_) {
            UNROLL for (int at = 0; at < kBytes; at += Threads * kPiece)
                copy_async(target + own() + tile * kBytes + at, source + at,
                           at + Threads * kPiece <= TileBytes || at < bytes_left,
                           (tile == 0 || tile < tiles_left_) &&
                               (at + Threads * kPiece <= kBytes || own() < kBytes - at));
        }
        source_ += kBytes;
    }

private:
    static constexpr int kBytes = Depth * TileBytes;
    DEVICE static int own() { return threadIdx.x * kPiece; }

    const uint8_t* source_;
    const unsigned step_;
    const int tiles_left_;
};

}  // namespace treadle::gpu
