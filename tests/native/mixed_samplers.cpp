// Samples random rows under random mixes of controls, on threads, and fails unless each instruction set
// chooses real tokens that are nearly always the portable kernels' choice.
#include <cstdio>
#include <random>

#include "sampling/step.h"

using namespace treadle;

constexpr int kRows = 300, kWidth = 3001;

int main() {
    std::mt19937 random{1};
    const auto sometimes = [&](auto& field, auto... values) {
        const double choices[] = {double(values)...};
        if (random() % 4 == 0) field = choices[random() % sizeof...(values)];
    };
    std::vector<int32_t> history(200);
    for (int32_t& token : history) token = random() % 5 * 700;
    std::vector<uint32_t> mask((kWidth + 31) / 32);
    for (uint32_t& word : mask) word = random() | 3;
    std::vector<float> logits(kRows * kWidth);
    for (float& logit : logits)
        logit = std::round(std::extreme_value_distribution(0.0, 2.0)(random) * 16) / 16;

    std::vector<Sampler> samplers(kRows);
    std::vector<Span> spans;
    for (Sampler& s : samplers) {
        s = {.vocabulary = kWidth, .seed = random(), .blocked = {0}, .blocked_before = 999};
        sometimes(s.vocabulary, 2, 65, 129), sometimes(s.top_logprobs, 3, 1000),
            sometimes(s.branches, 2, 128);
        sometimes(s.searches, 0, 1), sometimes(s.temperature, 0, 1e-6, 3), sometimes(s.temperature_last, 1);
        sometimes(s.repetition_penalty, 0.5, 2), sometimes(s.repetition_range, 1, 50),
            sometimes(s.repetition_decay, 99);
        sometimes(s.dry_multiplier, 1), sometimes(s.dry_base, 2, 1e6),
            sometimes(s.smoothing_factor, 0.1, 1e6);
        sometimes(s.top_k, 1, 40, 900), sometimes(s.top_p, 0, 0.9, 0.99999), sometimes(s.top_a, 0.1, 1);
        sometimes(s.min_p, 1e-4, 1), sometimes(s.tfs, 0.5, 0.999), sometimes(s.typical_p, 0.1, 0.9);
        sometimes(s.mirostat_tau, 0.1, 5), sometimes(s.dynatemp_high, 2),
            sometimes(s.xtc_probability, 0.5, 1);
        sometimes(s.xtc_threshold, 0, 0.01), sometimes(s.trace, 5);
        spans.push_back({history, int(history.size()) - 1, {}, {}, 1, &s});
        if (random() % 4 == 0) spans.back().steering = {mask.data(), mask.size()};
    }

    Pool pool(3);
    std::vector<std::vector<Choice>> runs;
    for (auto kernels = available_kernels(); *kernels; ++kernels) {
        std::vector<float> rows = logits;
        runs.push_back(sample_rows(**kernels, pool, spans, {{rows.data(), kWidth}, kWidth}));
    }
    for (const std::vector<Choice>& run : runs) {
        int unreal = 0, different = 0;
        for (int row = 0; row < kRows; ++row) {
            unreal += run[row].token <= 0 || run[row].token >= samplers[row].vocabulary;
            different += run[row].token != runs.back()[row].token;
        }
        std::printf("%d tokens are not real, and %d differ\n", unreal, different);
        if (unreal > 0 || different > kRows / 100) return 1;
    }
}
