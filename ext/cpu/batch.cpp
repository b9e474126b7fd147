#include "batch.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace treadle {
namespace {

bool all_below(Tokens values, int limit) {
    return std::all_of(values.begin(), values.end(), [&](int32_t value) { return value >= 0 && value < limit; });
}

int pages_of(Position position) { return position.index / kPageTokens + 1; }

bool mostly_share_pages(Position a, Position b) {
    const int middle = std::max(pages_of(a), pages_of(b)) / 3;
    return middle < std::min(pages_of(a), pages_of(b)) && a.pages[middle] == b.pages[middle];
}

}  // namespace

Batch::Batch(const std::vector<Span>& spans, int vocabulary, int pages, int kv_heads, const Pool& pool) {
    for (const Span& span : spans) {
        const int first = int(tokens.size()), end = span.start + span.rows();
        if (size_t(end) > span.pages.size() * kPageTokens || !all_below(span.pages, pages))
            throw std::invalid_argument("a span's pages do not hold its tokens");
        tokens.insert(tokens.end(), span.known.begin() + span.start, span.known.end());
        tokens.insert(tokens.end(), span.draft.begin(), span.draft.end());
        for (int index = span.start; index < end; ++index) positions.push_back({span.pages.data(), index});
        for (int row = span.rows() - span.outputs; row < span.rows(); ++row) outputs.push_back(first + row);
        for (int index = span.start, count; index < end; index += count) {
            count = std::min(end - index, kPageTokens - index % kPageTokens);
            for (int head = 0; head < kv_heads; ++head) store_tasks.push_back({first + index - span.start, count, head});
        }
    }
    if (!all_below(tokens, vocabulary)) throw std::invalid_argument("a token is outside the vocabulary");
    plan_attention(spans, kv_heads, pool);
}

void Batch::plan_attention(const std::vector<Span>& spans, int kv_heads, const Pool& pool) {
    std::vector<int> order(spans.size()), first_rows(spans.size());
    std::iota(order.begin(), order.end(), 0);
    std::transform_exclusive_scan(spans.begin(), spans.end(), first_rows.begin(), 0, std::plus(), std::mem_fn(&Span::rows));
    std::sort(order.begin(), order.end(),
              [&](int a, int b) { return std::ranges::lexicographical_compare(spans[a].pages, spans[b].pages); });
    Tokens previous;
    for (int s : order) {
        for (int row = 0; row < spans[s].rows(); ++row) attention_rows.push_back(first_rows[s] + row);
        if (spans[s].rows() > kRowsPerAttentionTask) continue;
        const Tokens pages = spans[s].pages.first(pages_of(positions[attention_rows.back()]));
        decode_pages.insert(decode_pages.end(), std::ranges::mismatch(pages, previous).in1, pages.end());
        previous = pages;
    }

    // No task may be so large a part of the whole that one thread is left to finish it alone.
    int64_t whole = 0;
    for (Position position : positions) whole += pages_of(position) * kv_heads;
    const int64_t largest = whole / (3 * pool.size());

    std::vector<std::pair<int64_t, RowTask>> sized;
    const auto position = [&](size_t entry) { return positions[attention_rows[entry]]; };
    for (size_t first = 0, last; first < attention_rows.size(); first = last) {
        int64_t size = pages_of(position(first));
        for (last = first + 1; last < attention_rows.size() && last - first < kRowsPerAttentionTask; ++last) {
            const bool would_be_alone = last - first == 1;
            if (!mostly_share_pages(position(first), position(last)) || (size >= largest && !would_be_alone)) break;
            size += pages_of(position(last));
        }
        for (int head = 0; head < kv_heads; ++head) sized.push_back({size, {int(first), int(last - first), head}});
    }
    std::stable_sort(sized.begin(), sized.end(), [](const auto& a, const auto& b) { return a.first > b.first; });
    const int count = int(sized.size());
    attention_tasks.resize(count);
    for (int i = 0; i < count; ++i) attention_tasks[pool.first_task(count, i % pool.size()) + i / pool.size()] = sized[i].second;
}

std::vector<Choice> sample_rows(const Kernels& kernels, Pool& pool, const std::vector<Span>& spans, Rows logits, int width) {
    std::vector<std::pair<const Span*, size_t>> rows;  // with the number of tokens before the one to choose
    for (const Span& span : spans) {
        if (span.outputs > 0 && !span.sampler) throw std::invalid_argument("a span with outputs needs a sampler");
        for (int later = span.outputs - 1; later >= 0; --later) rows.push_back({&span, span.start + span.rows() - later});
    }
    std::vector<Choice> choices(rows.size());
    pool.run(int(rows.size()), [&](int row, int) {
        const auto [span, position] = rows[row];
        const Tokens known = span->known.first(std::min(position, span->known.size()));
        const Tokens drafted = Tokens(span->draft).first(position - known.size());
        choices[row] = span->sampler->choose(kernels, {logits.data + row * logits.stride, size_t(width)}, known, drafted);
    });
    return choices;
}

}  // namespace treadle
