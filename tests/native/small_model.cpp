// Runs a small random model in each format on each instruction set, with no Python, and prints a line a run:
// instruction set, bits of weights, keys and values, whether single rows equal a batch, token, logits.
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>

#include "runner.h"
#include "sampling/step.h"

using namespace treadle;

constexpr int kVocabulary = 150, kWidth = 128, kInner = 192, kHeads = 4, kKvHeads = 2, kHeadWidth = 32,
              kTokens = 75;
enum Buffer { residual, heads, attended, expanded, logits };

// Exact for the values that quantise_weights gives.
uint16_t to_half(float x) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, x * 0x1p-112f);
    return (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
}

struct Model {
    const Kernels& kernels;
    int bits;
    std::mt19937 random{1};
    std::deque<std::vector<uint8_t>> matrices = {};

    std::vector<float> noise(size_t count, float size) {
        std::vector<float> values(count);
        for (float& value : values) value = size * (int(random() % 2001) - 1000) / 1000;
        return values;
    }

    Matrix matrix(int outputs, int inputs) {
        Matrix m = describe_matrix(outputs, inputs, bits, 64, bits == 4, bits != 16);
        m.panels = matrices.emplace_back(m.panel_count * m.panel_bytes).data();
        const int groups = inputs / m.group, steps = bits == 16 ? 32 : 16, step_words = bits == 4 ? 16 : 32;
        for (int output = 0; output < outputs; ++output) {
            std::vector<float> values = noise(inputs, 0.15f), scales(groups), offsets(groups);
            std::vector<uint32_t> words(inputs / 2);
            kernels.quantise_weights(values.data(), m, words.data(), scales.data(), offsets.data());
            const int column = output % kPanelColumns;
            for (int g = 0; g < groups; ++g) {
                uint8_t* group = matrices.back().data() + output / kPanelColumns * m.panel_bytes +
                                 g * (m.panel_bytes / groups);
                uint32_t* codes = reinterpret_cast<uint32_t*>(group);
                for (int step = 0; step < steps; ++step)
                    codes[step * step_words + column % step_words] |= words[g * steps + step]
                                                                      << column / step_words * 4;
                uint8_t* factors = group + steps * step_words * 4;
                const uint16_t halves[] = {to_half(scales[g]), to_half(offsets[g])};
                if (bits == 16) std::memcpy(factors + column * 4, &scales[g], 4);
                else std::memcpy(factors + column * 2, &halves[0], 2);
                if (m.has_offsets) std::memcpy(factors + (kPanelColumns + column) * 2, &halves[1], 2);
            }
        }
        return m;
    }
};

void run(const Kernels& kernels, int bits, int key_bits, int value_bits) {
    Pool pool(3);
    Model model{kernels, bits};
    const CacheShape shape{1, kHeads, kKvHeads, kHeadWidth, key_bits, value_bits};
    std::vector<uint8_t> cache(2 * shape.page_bytes(), 0xff);
    const std::vector<int> widths{kWidth, (kHeads + 2 * kKvHeads) * kHeadWidth, kWidth, kInner, kVocabulary};
    Runner runner(kernels, pool, widths, shape, model.noise(kHeadWidth / 2, 0.5f), cache);
    const std::vector<float> table = model.noise(kVocabulary * kWidth, 1), norm(kWidth, 1.1f);
    const auto linear = [&](Buffer source, Buffer target, bool gated) {
        const Prologue prologue{widths[source], source == residual ? norm.data() : nullptr, 1e-5f, nullptr};
        runner.add(Linear{source,
                          target,
                          model.matrix(widths[target] * (1 + gated), widths[source]),
                          prologue,
                          {nullptr, gated, target == residual}});
    };
    runner.add(Embed{residual, table.data(), Dtype::float32, kVocabulary});
    linear(residual, heads, false);
    runner.add(RotateAndStore{heads, 0});
    runner.add(Attend{heads, attended, 0});
    runner.add(KeepOutputs{{residual, attended}});
    linear(attended, residual, false);
    linear(residual, expanded, true);
    linear(expanded, residual, false);
    linear(residual, logits, false);

    std::vector<int32_t> tokens(kTokens), pages{1, 0};
    for (int32_t& token : tokens) token = model.random() % kVocabulary;
    const Sampler greedy{.vocabulary = kVocabulary, .logprobs = true, .temperature = 0};
    const auto span = [&](int start, int stop) {
        return std::vector<Span>{{Tokens(tokens).first(stop), start, {}, pages, 1, &greedy}};
    };
    const Rows batch = runner.run(span(0, kTokens));
    const std::vector<float> together(batch.data, batch.data + kVocabulary);
    Rows single{};
    for (int position = 0; position < kTokens; ++position) single = runner.run(span(position, position + 1));
    const bool replays = std::equal(together.begin(), together.end(), single.data);
    const Choice choice = sample_rows(kernels, pool, span(kTokens - 1, kTokens), {single, kVocabulary})[0];

    std::printf("%s %d/%d/%d %d %d %g", kernels.name, bits, key_bits, value_bits, replays, choice.token,
                choice.logprob);
    for (float logit : together) std::printf(" %g", logit);
    std::printf("\n");
}

int main() {
    for (auto kernels = available_kernels(); *kernels; ++kernels) {
        run(**kernels, 16, 16, 16);
        run(**kernels, 8, 8, 8);
        run(**kernels, 8, 8, 4);
        run(**kernels, 4, 4, 4);
    }
}
