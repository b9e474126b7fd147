// A LoRA adapter, laid out for one runner's products.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "kernels.h"
#include "scratch.h"

namespace treadle {

class Runner;

// What an adapter adds to one product: up @ down @ row. The ranks of stacked matrices follow one another, so
// each half of a panel needs only a run of them.
class LowRank {
public:
    struct Half {
        const float* up;  // [rank][kHalfPanel]
        int first_rank, ranks;
    };

    // `down` is [ranks][inputs], with any norm's weight folded in. `up` is [outputs][ranks], in panel order.
    LowRank(std::span<const float> down, std::span<const float> up, int ranks);

    int ranks;          // padded to a multiple of kRanksAtOnce
    const float* down;  // each row padded to whole lines
    std::vector<Half> halves;

private:
    Scratch down_, up_;
};

struct Adapter {
    explicit Adapter(const Runner* runner) : runner(runner) {}
    Adapter(Adapter&&) = default;

    const Runner* runner;
    std::map<size_t, LowRank> terms;  // by the op's place in the program
};

}  // namespace treadle
