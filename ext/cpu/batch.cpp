#include "batch.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace treadle {
namespace {

bool all_below(Tokens values, int limit) {
    return std::all_of(values.begin(), values.end(),
                       [&](int32_t value) { return value >= 0 && value < limit; });
}

bool is_short(const Span& span) { return span.rows() <= Batch::kRowsPerAttentionTask; }

int pages_of(Position position) { return position.index / kPageTokens + 1; }

bool mostly_share_pages(Position a, Position b) {
    const int middle = std::max(pages_of(a), pages_of(b)) / 3;
    return middle < std::min(pages_of(a), pages_of(b)) && a.pages[middle] == b.pages[middle];
}

}  // namespace

Batch::Batch(const std::vector<Span>& spans, int vocabulary, int pages, int kv_heads, int threads) {
    std::vector<int> first_rows;
    for (const Span& span : spans) {
        const int first = first_rows.emplace_back(int(tokens.size())), end = span.start + span.rows();
        if (size_t(end) > span.pages.size() * kPageTokens || !all_below(span.pages, pages))
            throw std::invalid_argument("a span's pages do not hold its tokens");
        tokens.insert(tokens.end(), span.known.begin() + span.start, span.known.end());
        tokens.insert(tokens.end(), span.draft.begin(), span.draft.end());
        for (int index = span.start; index < end; ++index) positions.push_back({span.pages.data(), index});
        for (int row = span.rows() - span.outputs; row < span.rows(); ++row) outputs.push_back(first + row);
    }
    if (!all_below(tokens, vocabulary)) throw std::invalid_argument("a token is outside the vocabulary");

    int64_t pages_read = 0;
    for (Position position : positions) pages_read += pages_of(position);
    // No task may be so large a part of the whole that one thread is left to finish it alone.
    std::vector<Group> groups = group_short_spans(spans, first_rows, pages_read * kv_heads / (3 * threads));
    for (size_t s = 0; s < spans.size(); ++s)
        if (!is_short(spans[s])) split_long_span(spans[s], first_rows[s], kv_heads, groups);
    share_attention(groups, kv_heads, threads, pages_read);
}

void Batch::add_row(Group& group, int row) {
    attention_rows.push_back(row);
    ++group.count;
    group.pages += pages_of(positions[row]);
}

// Jobs with a common prefix read it together. The largest groups come first, leaving small ones to steal.
std::vector<Batch::Group> Batch::group_short_spans(const std::vector<Span>& spans,
                                                   const std::vector<int>& first_rows, int64_t largest) {
    std::vector<int> order;
    for (size_t s = 0; s < spans.size(); ++s)
        if (is_short(spans[s])) order.push_back(int(s));
    std::ranges::sort(order, std::ranges::lexicographical_compare, [&](int s) { return spans[s].pages; });

    std::vector<Group> groups;
    const auto can_join = [&](const Group& group, int s) {
        return group.count + spans[s].rows() <= kRowsPerAttentionTask &&
               (group.count == 1 || group.pages < largest) &&
               mostly_share_pages(positions[attention_rows[group.first]], positions[first_rows[s]]);
    };
    for (int s : order) {
        if (groups.empty() || !can_join(groups.back(), s))
            groups.push_back({int(attention_rows.size()), 0, 0, true});
        for (int row = 0; row < spans[s].rows(); ++row) add_row(groups.back(), first_rows[s] + row);
    }
    std::ranges::stable_sort(groups, std::greater(), &Group::pages);
    return groups;
}

void Batch::split_long_span(const Span& span, int first_row, int kv_heads, std::vector<Group>& groups) {
    for (int row = 0; row < span.rows(); ++row) {
        if (row % kRowsPerAttentionTask == 0) groups.push_back({int(attention_rows.size()), 0, 0, false});
        add_row(groups.back(), first_row + row);
    }
    for (int row = 0, count; row < span.rows(); row += count) {
        count = std::min(span.rows() - row, kPageTokens - (span.start + row) % kPageTokens);
        for (int head = 0; head < kv_heads; ++head) store_tasks.push_back({first_row + row, count, head});
    }
}

void Batch::share_attention(const std::vector<Group>& groups, int kv_heads, int threads, int64_t pages) {
    int64_t done = 0;
    for (const Group& group : groups) {
        for (int head = 0; head < kv_heads; ++head, done += group.pages) {
            const int thread = int((done + group.pages / 2) * threads / (pages * kv_heads));
            first_attention_tasks.resize(thread + 1, int(attention_tasks.size()));
            attention_tasks.push_back({group.first, group.count, head, group.whole_spans});
        }
    }
    first_attention_tasks.resize(threads + 1, int(attention_tasks.size()));
}

}  // namespace treadle
