// Each row's best logits and its log-sum-exp, so that the row itself can stay on the device.
#include "warp.h"

namespace treadle::gpu {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / kLanes;
constexpr int kTeamLanes = 8, kTeams = kThreads / kTeamLanes;
static_assert(kTeams >= kCandidates);

// Orders by logit and then by the lower token. No logit has the key 0.
using Key = unsigned long long;

DEVICE Key key_of(float logit, int token) {
    const uint32_t bits = __float_as_uint(logit + 0.0f);  // which makes -0 equal to 0
    return Key(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~uint32_t(token);
}

struct Shared {
    Key keys[kThreads];
    Key floor;
    float peaks[kWarps], masses[kWarps];
    int count;
};

// How many of the keys beat the thread's own.
DEVICE int rank_among(const Key* keys, int count) {
    const Key own = keys[threadIdx.x];
    int rank = 0;
    for (int i = 0; i < count; ++i) rank += keys[i] > own;
    return rank;
}

// Raises the floor to the key that is last among the best. With too few keys it stays.
DEVICE void raise_floor(Shared& shared, int count) {
    if (int(threadIdx.x) < count && shared.keys[threadIdx.x] &&
        rank_among(shared.keys, count) == kCandidates - 1)
        shared.floor = shared.keys[threadIdx.x];
    if (threadIdx.x == 0) shared.count = 0;
    __syncthreads();
}

// The best key of each team of lanes gives a floor that about 90 logits reach. Only those are sorted.
__global__ void __launch_bounds__(kThreads) select_candidates(const Step* step, const Select op) {
    const int row = blockIdx.x, thread = threadIdx.x;
    await_previous();
    if (row >= step->rows[kKept]) return;
    const int vocabulary = step->vocabulary;
    const float* logits = op.logits + size_t(row) * op.stride;
    Shared& shared = as<Shared>(shared_memory());

    Key best = 0;
    float peak = -INFINITY;
    _Pragma("unroll 8") for (int token = thread; token < vocabulary; token += kThreads) {
        const float logit = logits[token];
        best = max(best, key_of(logit, token)), peak = fmaxf(peak, logit);
    }
    UNROLL for (int bit = 1; bit < kTeamLanes; bit *= 2)
        best = max(best, __shfl_xor_sync(kWholeWarp, best, bit));
    peak = max_lanes<1, kLanes>(peak);
    if (thread % kTeamLanes == 0) shared.keys[thread / kTeamLanes] = best;
    if (lane() == 0) shared.peaks[warp()] = peak;
    if (thread == 0) shared.floor = 0;
    __syncthreads();
    peak = max_lanes<1, kLanes>(shared.peaks[lane()]);

    int count = kTeams;
    do {  // again only if more keys reach the floor than there is room for
        raise_floor(shared, min(count, kThreads));
        const Key floor = shared.floor;
        float mass = 0;
        for (int first = thread; first < vocabulary; first += 8 * kThreads) {
            float some[8];
            UNROLL for (int i = 0; i < 8; ++i)
                some[i] = logits[min(first + i * kThreads, vocabulary - 1)];
            UNROLL for (int i = 0; i < 8; ++i) {
                const int token = first + i * kThreads;
                if (token >= vocabulary) break;
                // The product with zero lets no infinity go unnoticed.
                mass += fmaf(some[i], 0, quick_exp2((some[i] - peak) * float(M_LOG2E)));
                if (const Key key = key_of(some[i], token); key >= floor)
                    if (const int at = atomicAdd(&shared.count, 1); at < kThreads) shared.keys[at] = key;
            }
        }
        mass = sum_lanes<1, kLanes>(mass);
        if (lane() == 0) shared.masses[warp()] = mass;
        __syncthreads();
        count = shared.count;
        __syncthreads();
    } while (count > kThreads);

    Candidates& candidates = op.candidates[row];
    const float mass = sum_lanes<1, kLanes>(shared.masses[lane()]);
    if (thread == 0) candidates.log_sum_exp = peak + logf(mass);
    if (thread >= count) {
        if (thread < kCandidates) candidates.tokens[thread] = -1, candidates.logits[thread] = -INFINITY;
    } else if (const int rank = rank_among(shared.keys, count); rank < kCandidates) {
        const int token = ~uint32_t(shared.keys[thread]);
        candidates.tokens[rank] = token, candidates.logits[rank] = logits[token];
    }
}

}  // namespace

void launch(const Select& op, const Launch& launch) {
    start(select_candidates, dim3(launch.rows[kKept]), kThreads, sizeof(Shared), launch, op);
}

}  // namespace treadle::gpu
