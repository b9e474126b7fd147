// Runs a small random model in each format on each instruction set, with no Python, and prints a line a run:
// instruction set, bits of weights, keys and values with the group, whether single rows equal a batch, token,
// logits.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>

#include "runner.h"
#include "sampling/step.h"

using namespace treadle;

constexpr int kVocabulary = 150, kWidth = 128, kInner = 192, kHeads = 4, kKvHeads = 2, kHeadWidth = 32,
              kTokens = 75, kRanks = 5;
enum Buffer { residual, heads, attended, expanded, logits };

// Exact for the values that quantise_weights gives.
uint16_t to_half(float x) {
    const uint32_t bits = __builtin_bit_cast(uint32_t, x * 0x1p-112f);
    return (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
}

struct Model {
    const Kernels& kernels;
    int bits, group;
    std::mt19937 random{1};
    std::deque<std::vector<uint8_t>> matrices = {};

    std::vector<float> noise(size_t count, float size) {
        std::vector<float> values(count);
        for (float& value : values) value = size * (int(random() % 2001) - 1000) / 1000;
        return values;
    }

    void write_planes(const Matrix& m, int output, const std::vector<uint32_t>& words,
                      const std::vector<float>& scales) {
        const auto write = [&](size_t line, const void* word) {
            std::memcpy(&matrices.back()[line * kLineBytes + output % kHalfPanel * 4], word, 4);
        };
        const int half = output / kHalfPanel, halves = 2 * m.panel_count, steps = m.inputs / 8;
        for (int plane = 0; plane < kPlanes; ++plane)
            for (int step = 0; step < steps; ++step)
                write((plane * halves + half) * steps + step, &words[step / 8 * 32 + plane * 8 + step % 8]);
        for (size_t g = 0; g < scales.size(); ++g)
            write(kPlanes * halves * steps + half * scales.size() + g, &scales[g]);
    }

    Matrix matrix(int outputs, int inputs) {
        Matrix m =
            describe_matrix(outputs, inputs, bits, group, bits == 4, bits <= 8 && group == kBlockInputs);
        m.panels = matrices.emplace_back(m.panel_count * m.panel_bytes).data();
        const int groups = inputs / m.group, steps = group / (bits == 16 ? 2 : 4),
                  step_words = bits == 4 ? 16 : 32;
        for (int output = 0; output < outputs; ++output) {
            std::vector<float> values = noise(inputs, 0.15f), scales(groups), offsets(groups);
            std::vector<uint32_t> words(inputs / 2);
            kernels.quantise_weights(values.data(), m, words.data(), scales.data(), offsets.data());
            if (bits == 12) {
                write_planes(m, output, words, scales);
                continue;
            }
            const int column = output % kPanelColumns;
            for (int g = 0; g < groups; ++g) {
                uint8_t* start = matrices.back().data() + output / kPanelColumns * m.panel_bytes +
                                 g * (m.panel_bytes / groups);
                uint32_t* codes = reinterpret_cast<uint32_t*>(start);
                for (int step = 0; step < steps; ++step)
                    codes[step * step_words + column % step_words] |= words[g * steps + step]
                                                                      << column / step_words * 4;
                uint8_t* factors = start + steps * step_words * 4;
                const uint16_t halves[] = {to_half(scales[g]), to_half(offsets[g])};
                if (bits == 16) std::memcpy(factors + column * 4, &scales[g], 4);
                else std::memcpy(factors + column * 2, &halves[0], 2);
                if (m.has_offsets) std::memcpy(factors + (kPanelColumns + column) * 2, &halves[1], 2);
            }
        }
        return m;
    }
};

void run(const Kernels& kernels, int bits, int key_bits, int value_bits, int group) {
    Pool pool(3);
    Model model{kernels, bits, group};
    const CacheShape shape{1, kHeads, kKvHeads, kHeadWidth, key_bits, value_bits};
    std::vector<uint8_t> cache(2 * shape.page_bytes(), 0xff);
    const std::vector<int> widths{kWidth, (kHeads + 2 * kKvHeads) * kHeadWidth, kWidth, kInner, kVocabulary};
    Runner runner(kernels, pool, widths, shape, cache);
    std::vector<float> frequencies = model.noise(kHeadWidth / 2, 0.5f);
    const std::vector<float> table = model.noise(kVocabulary * kWidth, 1), norm(kWidth, 1.1f);
    Adapter adapter(&runner);
    const auto product = [&](Buffer source, Buffer target, bool gated) {
        const Matrix matrix = model.matrix(widths[target] * (1 + gated), widths[source]);
        const Prologue prologue{widths[source], source == residual ? norm.data() : nullptr, 1e-5f, nullptr};
        return Linear{source, target, matrix, prologue, {nullptr, gated, target == residual}};
    };
    // The runs that have an adapter also have the options that Llama does without.
    const bool options = group != kBlockInputs || bits == 12;
    const auto linear = [&](size_t index, Buffer source, Buffer target, bool gated) {
        Linear op = product(source, target, gated);
        if (options && gated) op.activation = {Activation::gelu};
        runner.add(op);
        const std::vector<float> down = model.noise(kRanks * widths[source], 0.1f);
        runner.adapt(adapter, index, down, model.noise(kRanks * op.matrix.panel_count * kPanelColumns, 0.1f),
                     kRanks);
    };
    const std::vector<float> slopes{0.05f, 0.02f, 0.01f, 0};
    const float scale = 1 / std::sqrt(float(kHeadWidth));
    if (options) frequencies.resize(5);
    const int rotation = runner.add_rotation({frequencies});
    const std::vector<Norm> head_norms(options * (kHeads + kKvHeads),
                                       {kHeadWidth, norm.data(), nullptr, 1e-5f, false});
    runner.add(Embed{residual, table.data(), Dtype::float32, kVocabulary});
    linear(1, residual, heads, false);
    runner.add(RotateAndStore{heads, 0, rotation, head_norms, options ? nullptr : table.data()});
    runner.add(Attend{heads, attended, 0, options ? Scoring{scale, 9, 3, slopes.data()} : Scoring{scale}});
    linear(4, attended, residual, false);
    if (options) {
        runner.add(Normalise{residual, attended, {kWidth, norm.data(), table.data(), 1e-5f, true}, false});
        Experts experts{attended, {}, {}, 3, false};  // all three, so that rounding cannot change the choice
        for (int i = 0; i < 3; ++i) {
            experts.ups.push_back(product(residual, expanded, true));
            experts.downs.push_back(product(expanded, residual, false));
        }
        runner.add(experts);
    }
    runner.add(KeepOutputs{{residual}});
    linear(6 + 2 * options, residual, expanded, true);
    linear(7 + 2 * options, expanded, residual, false);
    linear(8 + 2 * options, residual, logits, false);

    std::vector<int32_t> tokens(kTokens), pages{1, 0};
    for (int32_t& token : tokens) token = model.random() % kVocabulary;
    const Sampler greedy{.vocabulary = kVocabulary, .logprobs = true, .temperature = 0};
    const auto span = [&](int start, int stop) {
        const Adapter* used = options ? &adapter : nullptr;
        return std::vector<Span>{{Tokens(tokens).first(stop), start, {}, pages, 1, &greedy, {}, {}, used}};
    };
    const Rows batch = runner.run(span(0, kTokens));
    const std::vector<float> together(batch.data, batch.data + kVocabulary);
    Rows single{};
    for (int position = 0; position < kTokens; ++position) single = runner.run(span(position, position + 1));
    const bool replays = std::equal(together.begin(), together.end(), single.data);
    const Choice choice = sample_rows(kernels, pool, span(kTokens - 1, kTokens), {single, kVocabulary})[0];

    std::printf("%s %d/%d/%d:%d %d %d %g", kernels.name, bits, key_bits, value_bits, group, replays,
                choice.token, choice.logprob);
    for (float logit : together) std::printf(" %g", logit);
    std::printf("\n");
}

int main() {
    for (auto kernels = available_kernels(); *kernels; ++kernels) {
        run(**kernels, 16, 16, 16, 64);
        run(**kernels, 8, 8, 8, 64);
        run(**kernels, 8, 8, 4, 64);
        run(**kernels, 4, 4, 4, 64);
        // These have an adapter too.
        run(**kernels, 12, 16, 16, 64);
        run(**kernels, 8, 16, 16, 32);
        run(**kernels, 8, 8, 8, 16);
        run(**kernels, 4, 4, 4, 32);
    }
}
