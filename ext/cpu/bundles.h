// How a product's panels are cut into tasks.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels.h"

namespace treadle {

inline int divide_up(int a, int b) { return (a + b - 1) / b; }

// A run of panels, cut into the bundles that suit so many rows. Each bundle carries on the streams of the
// last. Where a panel is better read by itself, a bundle is so many `neighbours`, one after another.
struct Bundles {
    int first, panels;
    int neighbours;  // 0 where a bundle's panels are spaced out
    int count;

    Bundles(const Matrix& matrix, int rows, int first, int end, int neighbours = 1)
        : first(first),
          panels(end - first),
          neighbours(rows > most_rows_for_bundles(matrix.bits) ? neighbours : 0),
          count(divide_up(panels, this->neighbours ? this->neighbours : kBundlePanels)) {}

    Bundle operator[](int index) const {
        if (neighbours)
            return {first + index * neighbours, 1, std::min(neighbours, panels - index * neighbours)};
        return {first + index, count, divide_up(panels - index, count)};
    }
};

inline Outputs outputs_of(Bundle bundle, const Epilogue& epilogue, Rows target) {
    const size_t width = epilogue.gated ? kHalfPanel : kPanelColumns;
    return {{target.data + bundle.first * width, target.stride}, bundle.spacing * width};
}

// Numbers the bundles of several runs.
class BundleTasks {
public:
    struct Task {
        int run;
        Bundle bundle;
    };

    void clear() { runs_.clear(), firsts_.resize(1); }
    void add(Bundles run) { runs_.push_back(run), firsts_.push_back(firsts_.back() + run.count); }
    int first(int run) const { return firsts_[run]; }
    int count() const { return firsts_.back(); }

    Task find(int task) const {
        const int run = int(std::ranges::upper_bound(firsts_, task) - firsts_.begin()) - 1;
        return {run, runs_[run][task - firsts_[run]]};
    }

private:
    std::vector<Bundles> runs_;
    std::vector<int> firsts_{0};
};

}  // namespace treadle
