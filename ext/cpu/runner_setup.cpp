// Makes a runner, and checks that each op fits it, so that a step need not.
#include <stdexcept>

#include "runner.h"

namespace treadle {
namespace {

void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

template <class... Cases>
struct Overloaded : Cases... {
    using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace

Matrix describe_matrix(int outputs, int inputs, int bits, int group, bool has_offsets, bool rotated) {
    require(bits == 4 || bits == 8 || ((bits == 12 || bits == 16) && !has_offsets),
            "codes have 4 or 8 bits, or 12 or 16 with no offset");
    require(
        (group > 0 && group % kBlockInputs == 0) || ((group == 16 || group == 32) && bits <= 8 && !rotated),
        "a group is a multiple of 64 inputs, or 16 or 32 narrow codes that are not rotated");
    require(outputs > 0 && inputs > 0 && inputs % group == 0, "a matrix has whole groups");
    const size_t column_bytes = inputs * bits / 8 + inputs / group * (bits > 8 ? 4 : 2) * (1 + has_offsets);
    return {nullptr,
            column_bytes * kPanelColumns,
            divide_up(outputs, kPanelColumns),
            inputs,
            bits,
            group,
            has_offsets,
            rotated};
}

Runner::Runner(const Kernels& kernels, Pool& pool, const std::vector<int>& widths, CacheShape shape,
               std::span<uint8_t> cache)
    : kernels_(kernels), pool_(pool), shape_(shape), cache_(cache) {
    const std::pair bits{shape.key_bits, shape.value_bits};
    require(bits == std::pair{16, 16} || bits == std::pair{8, 8} || bits == std::pair{8, 4} ||
                bits == std::pair{4, 4},
            "unsupported cache format");
    require(shape.layers > 0 && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0,
            "heads must share KV heads evenly");
    require(shape.head_width <= kMaxHeadWidth, "a head may be at most 256 wide");
    for (int width : widths) buffers_.push_back({width, {}, {}, false});
}

int Runner::add_rotation(const Rotation& rotation) {
    require(int(rotation.frequencies.size()) * 2 <= shape_.head_width, "a rotation is wider than a head");
    auto found = std::ranges::find(turns_, rotation, &Turns::rotation);
    if (found == turns_.end()) found = turns_.insert(found, {rotation});
    return int(found - turns_.begin());
}

void Runner::check(const Linear& op) const {
    const int per_panel = op.epilogue.gated ? kPanelColumns / 2 : kPanelColumns;
    require(op.prologue.width == width(op.source) && width(op.source) <= op.matrix.inputs,
            "a matrix does not fit its source");
    require(divide_up(width(op.target), per_panel) == op.matrix.panel_count,
            "a matrix does not fit its target");
}

void Runner::add(Op op) {
    const auto require_heads = [&](int source, int layer) {
        require(width(source) == (shape_.heads + 2 * shape_.kv_heads) * shape_.head_width,
                "the source is not all heads");
        require(layer >= 0 && layer < shape_.layers, "the layer has no cache");
    };
    std::visit(
        Overloaded{
            [&](const Embed& embed) { vocabulary_ = embed.by_position ? vocabulary_ : embed.rows; },
            [&](const Linear& linear) { check(linear); },
            [&](const RotateAndStore& store) {
                require_heads(store.source, store.layer);
                require(size_t(store.rotation) < turns_.size(), "the rotation is unknown");
                for (const Norm& norm : store.head_norms)
                    require(norm.width == shape_.head_width &&
                                int(store.head_norms.size()) == shape_.heads + shape_.kv_heads,
                            "the norms do not fit the heads");
            },
            [&](const Normalise& each) {
                require(each.norm.width == width(each.source) && each.norm.width == width(each.target),
                        "a norm does not fit its buffers");
            },
            [&](const Experts& mixture) {
                const int count = int(mixture.ups.size());
                require(0 < mixture.chosen && mixture.chosen <= count && count <= width(mixture.routes),
                        "the experts do not fit their routes");
                for (int i = 0; i < count; ++i) {
                    const Linear &up = mixture.ups[i], &down = mixture.downs.at(i), &first = mixture.ups[0];
                    check(up), check(down);
                    require(up.source == first.source && up.target == first.target &&
                                down.source == up.target && down.target == mixture.downs[0].target &&
                                up.epilogue.gated && !down.epilogue.gated,
                            "the experts are not alike");
                }
            },
            [&](const Attend& attend) {
                const auto* store = ops_.empty() ? nullptr : std::get_if<RotateAndStore>(&ops_.back());
                require(store && store->source == attend.source && store->layer == attend.layer,
                        "attention must follow the store of its heads");
                require(width(attend.target) == shape_.heads * shape_.head_width,
                        "attention does not fit its target");
            },
            [&](const KeepOutputs& keep) {
                std::for_each(keep.buffers.begin(), keep.buffers.end(), [&](int b) { width(b); });
            },
        },
        op);
    ops_.push_back(std::move(op));
}

}  // namespace treadle
