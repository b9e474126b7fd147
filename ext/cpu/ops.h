// A Program's ops, with pointers for its names. engine/treadle/backends/program.py says what each means.
#pragma once

#include <variant>
#include <vector>

#include "kernels.h"

namespace treadle {

enum class Dtype { float32, float16, bfloat16 };

struct Embed {
    int target;
    const void* table;
    Dtype dtype;
    int rows;
    float scale = 1;
    bool by_position = false, accumulate = false;
    Matrix packed = {};  // where there is no table
};

struct Linear {
    int source, target;
    Matrix matrix;
    Prologue prologue;
    Epilogue epilogue;
    Activation activation = {};
};

struct Rotation {
    std::vector<float> frequencies;
    float magnitude = 1;

    bool operator==(const Rotation&) const = default;
};

struct RotateAndStore {
    int source, layer;
    int rotation;                        // from `Runner::add_rotation`
    std::vector<Norm> head_norms = {};   // of the queries, then the keys
    const float* key_centres = nullptr;  // one for each KV head, which its turned keys are stored less
};

struct Attend {
    int source, target, layer;
    Scoring scoring;
};

struct KeepOutputs {
    std::vector<int> buffers;
};

struct Normalise {
    int source, target;
    Norm norm;
    bool accumulate;
};

struct Experts {
    int routes;
    std::vector<Linear> ups, downs;
    int chosen;
    bool renormalises;
};

using Op = std::variant<Embed, Linear, RotateAndStore, Attend, KeepOutputs, Normalise, Experts>;

}  // namespace treadle
