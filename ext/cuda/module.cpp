// treadle._cuda: Python objects to pointers and shapes. engine/treadle/_cuda.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <climits>

#include "runner.h"
#include "runtime.h"

namespace py = pybind11;
using namespace pybind11::literals;
using namespace treadle::gpu;

namespace {

// The memory of a contiguous tensor, which must have room for `count` items. None gives null.
template <class T>
T* memory_of(const py::object& tensor, size_t count) {
    if (tensor.is_none()) return nullptr;
    const auto address = tensor.attr("data_ptr")().cast<uintptr_t>();
    require(tensor.attr("is_contiguous")().cast<bool>() && address % 16 == 0,
            "a tensor is not contiguous and aligned");
    require(tensor.attr("nbytes").cast<size_t>() >= count * sizeof(T), "a tensor is too small for its op");
    return reinterpret_cast<T*>(address);
}

std::span<const int32_t> ints_of(const py::buffer_info& view) {
    require(view.item_type_is_equivalent_to<int32_t>() && view.ndim == 1, "expected an array of int32");
    return {static_cast<const int32_t*>(view.ptr), size_t(view.size)};
}

// A Runner with references to the tensors that it points into.
class BoundRunner {
public:
    BoundRunner(int device, Cache shape, int rows, int pages, int vocabulary, int records,
                const py::object& sums, const py::object& arrivals, bool overlaps)
        : runner(device, shape, {rows, pages, vocabulary, records},
                 scratch_of(sums, arrivals, records * shape.kv_heads, shape.record_floats()), overlaps),
          shape_(shape),
          rows_(rows),
          pages_(pages),
          vocabulary_(vocabulary) {}

    void add_gather(bool kept, const py::object& table, int width, const py::object& output, float scale,
                    bool by_position, bool accumulate) {
        const std::string name = py::str(table.attr("dtype"));
        const Dtype dtype = name == "torch.float32"   ? Dtype::float32
                            : name == "torch.float16" ? Dtype::float16
                                                      : Dtype::bfloat16;
        require(dtype != Dtype::bfloat16 || name == "torch.bfloat16", "a table holds floats");
        const int stride = table.attr("stride")(0).cast<int>();
        const size_t positions = by_position ? py::len(table) : 0;
        const size_t bytes = (kept          ? rows_
                              : by_position ? positions
                                            : vocabulary_) *
                             stride * (dtype == Dtype::float32 ? 4 : 2);
        const Gather op{kept ? kKept : kAll,
                        hold<char>(table, bytes),
                        dtype,
                        width,
                        stride,
                        output_of(output),
                        scale,
                        int(positions),
                        accumulate};
        require(!accumulate || op.output.values, "a gather lacks a buffer");
        require(width <= stride && width <= op.output.stride, "a table does not fit its target");
        runner.add(op);
    }

    void add_product(bool kept, const py::object& weights, const py::object& operand,
                     const py::object& squares, int norm_width, float norm_epsilon, const py::object& bias,
                     bool gated, bool accumulate, const py::object& output, int adapter_entry,
                     const py::object& lowered, const py::object& update, int activation, float limit) {
        require(0 <= activation && activation <= Activation::clip, "the activation is unknown");
        Product op = product_of(kept, weights, 1, operand, rows_, rows_);
        const int outputs = op.matrix.tiles * kChunk;
        op.squares = hold<float>(squares, rows_ * op.operand_chunks);
        op.norm_width = norm_width, op.norm_epsilon = norm_epsilon;
        op.bias = hold<float>(bias, outputs);
        op.gated = gated, op.accumulate = accumulate;
        op.output = output_of(output);
        op.adapter_entry = adapter_entry;
        op.lowered = hold<float>(lowered, rows_ * kMaxRank), op.update = hold<float>(update, rows_ * outputs);
        op.activation = {Activation::Kind(activation), limit};
        require(op.operand != op.output.operand, "a product needs an operand apart from its own");
        require(outputs == op.output.stride * (1 + gated), "a matrix does not fit its target");
        require(!gated || !(accumulate || op.output.gain),
                "a gated product neither accumulates nor feeds a norm");
        require((!accumulate || op.output.values) && (!op.update || op.lowered), "a product lacks a buffer");
        runner.add(op);
    }

    void add_normalise(bool kept, const py::object& source, const py::object& norm, bool accumulate,
                       const py::object& output) {
        const Output target = output_of(output);
        const Normalise op{kept ? kKept : kAll, hold<float>(source, rows_ * target.stride), norm_of(norm, 1),
                           accumulate, target};
        require(op.source && op.norm.width <= target.stride && (!accumulate || target.values),
                "a norm does not fit its buffers");
        runner.add(op);
    }

    void add_experts(bool kept, const py::object& mixture, const py::object& routes,
                     const py::object& operand, const py::object& output) {
        const auto number = [&](const char* name) { return mixture.attr(name).cast<int>(); };
        const Output target = output_of(output);
        const int count = number("count"), chosen = number("chosen"), width = target.stride;
        const int routes_stride = routes.attr("stride")(0).cast<int>();
        const size_t slots = std::max<size_t>(rows_, kLeastSlotRows) * chosen;
        Product up = product_of(kept, mixture.attr("up"), count, operand, rows_, slots);
        Product down = product_of(kept, mixture.attr("down"), count, mixture.attr("expanded"), slots, slots);
        up.gated = true, up.output.stride = down.operand_chunks * kChunk,
        up.output.operand = const_cast<Bf16*>(down.operand);
        down.output.stride = width, down.output.values = hold<float>(mixture.attr("results"), slots * width);
        require(0 < chosen && chosen <= count && count <= routes_stride && target.values && up.arranged &&
                    up.matrix.tiles == 2 * down.operand_chunks && down.matrix.tiles * kChunk == width,
                "the experts do not fit their buffers");
        runner.add(Experts{up.phase, hold<float>(routes, rows_ * routes_stride), routes_stride, count, chosen,
                           mixture.attr("renormalises").cast<bool>(), up, down, int(slots),
                           hold<Choice>(mixture.attr("choices"), slots),
                           hold<Band>(mixture.attr("bands"), slots), target});
    }

    void add_turns(const py::object& frequencies, int pairs, float magnitude, const py::object& turns) {
        require(0 < pairs && 2 * pairs <= shape_.head_width, "a rotation does not fit a head");
        runner.add(
            Turns{hold<float>(frequencies, pairs), pairs, magnitude, hold<float2>(turns, rows_ * pairs)});
    }

    void add_store(const py::object& cache, int layer, const py::object& heads, const py::object& turns,
                   int pairs, const py::object& norm, const py::object& centres, const py::object& queries) {
        require(0 <= pairs && 2 * pairs <= shape_.head_width, "a rotation does not fit a head");
        const int stride = heads.attr("stride")(0).cast<int>();
        require(stride >= (shape_.heads + 2 * shape_.kv_heads) * shape_.head_width,
                "the source is not all heads");
        const Norm norms = norm.is_none() ? Norm{} : norm_of(norm, shape_.heads + shape_.kv_heads);
        require(!norms.weight || norms.width == shape_.head_width, "the norms do not fit the heads");
        runner.add(Store{layer_of(cache, layer), hold<float>(heads, rows_ * stride), stride,
                         hold<float2>(turns, rows_ * std::max(pairs, 1)), pairs, norms,
                         hold<float>(centres, shape_.kv_heads * shape_.head_width), queries_of(queries)});
    }

    void add_attend(const py::object& cache, int layer, const py::object& queries, const py::object& output,
                    float scale, int window, float soft_cap, const py::object& slopes) {
        const Attend op{layer_of(cache, layer),
                        queries_of(queries),
                        output_of(output),
                        {scale, window, soft_cap, hold<float>(slopes, shape_.heads)}};
        require(op.output.stride >= shape_.heads * shape_.head_width && !op.output.gain,
                "attention does not fit its target");
        runner.add(op);
    }

    void add_select(const py::object& logits) {
        const int stride = logits.attr("stride")(0).cast<int>();
        require(size_t(stride) >= vocabulary_, "there must be a logit for each token");
        runner.add(Select{hold<float>(logits, rows_ * stride), stride, nullptr});
    }

    void begin(const py::list& objects, int vocabulary, const std::vector<uintptr_t>& adapters,
               uintptr_t stream, std::optional<int> long_rows) {
        require(adapters.empty() || adapters.size() == objects.size(),
                "the adapters are not one for each span");
        std::vector<py::buffer_info> views;
        std::vector<Span> spans;
        for (py::handle object : objects) {
            const auto view = [&](const char* name) {
                return ints_of(views.emplace_back(object.attr(name).cast<py::buffer>().request()));
            };
            const auto known = view("tokens");
            const int start = object.attr("start").cast<int>(), stop = object.attr("stop").cast<int>();
            require(0 <= start && start < stop && size_t(stop) <= known.size(),
                    "a span lies outside its tokens");
            auto tokens = object.attr("draft").cast<std::vector<int32_t>>();
            tokens.insert(tokens.begin(), known.begin() + start, known.begin() + stop);
            const auto* adapter =
                reinterpret_cast<const LowRank*>(adapters.empty() ? 0 : adapters[spans.size()]);
            spans.push_back(
                {std::move(tokens), start, view("pages"), object.attr("outputs").cast<int>(), adapter});
        }
        runner.begin(spans, vocabulary, long_rows.value_or(INT_MAX), reinterpret_cast<cudaStream_t>(stream));
    }

    py::tuple wait() {
        std::span<const Candidates> rows;
        {
            const py::gil_scoped_release released;
            rows = runner.wait();
        }
        const py::ssize_t count = rows.size();
        py::array_t<int32_t> tokens({count, py::ssize_t(kCandidates)});
        py::array_t<float> logits({count, py::ssize_t(kCandidates)}), log_sums(count);
        for (py::ssize_t row = 0; row < count; ++row) {
            std::ranges::copy(rows[row].tokens, tokens.mutable_data(row));
            std::ranges::copy(rows[row].logits, logits.mutable_data(row));
            log_sums.mutable_at(row) = rows[row].log_sum_exp;
        }
        return py::make_tuple(tokens, logits, log_sums);
    }

private:
    std::vector<py::object> tensors_;  // freed after the runner

public:
    Runner runner;

private:
    template <class T>
    T* hold(const py::object& tensor, size_t count) {
        return memory_of<T>(tensors_.emplace_back(tensor), count);
    }

    Scratch scratch_of(const py::object& sums, const py::object& arrivals, int counts, size_t floats_each) {
        return {hold<float>(sums, counts * floats_each), counts * floats_each, hold<int>(arrivals, counts),
                counts};
    }

    // As far as its matrices and its operand go.
    Product product_of(bool kept, const py::object& weights, size_t matrices, const py::object& operand,
                       size_t operand_rows, size_t arranged_rows) {
        const auto number = [&](const char* name) { return weights.attr("shape").attr(name).cast<int>(); };
        const int bits = number("bits"), group = number("group"), outputs = number("outputs"),
                  inputs = number("inputs");
        const int width = operand.attr("stride")(0).cast<int>();
        require(bits == 4 || bits == 8 || bits == 16, "weights have 4, 8 or 16 bits");
        require(group == 16 || group == 32 || group == kChunk, "a group has 16, 32 or 64 inputs");
        require(
            outputs > 0 && inputs > 0 && outputs % kChunk == 0 && inputs % kChunk == 0 && width % kChunk == 0,
            "a matrix is whole chunks");
        Product op{kept ? kKept : kAll, {nullptr, bits, group, outputs / kChunk, inputs / kChunk}};
        op.matrix.data = hold<uint8_t>(weights.attr("data"), matrices * op.matrix.bytes());
        op.matrix.order = hold<int>(weights.attr("order"), matrices * inputs);
        op.operand = hold<Bf16>(operand, operand_rows * width), op.operand_chunks = width / kChunk;
        op.arranged = hold<Bf16>(weights.attr("arranged"), arranged_rows * inputs);
        require(op.matrix.order ? op.arranged != nullptr : inputs == width,
                "a matrix does not fit its source");
        return op;
    }

    Output output_of(const py::object& output) {
        const int stride = output.attr("stride").cast<int>();
        require(stride > 0 && stride % kChunk == 0, "a buffer is whole chunks");
        return {stride, hold<float>(output.attr("values"), rows_ * stride),
                hold<Bf16>(output.attr("operand"), rows_ * stride), hold<float>(output.attr("gain"), stride),
                hold<float>(output.attr("squares"), rows_ * stride / kChunk)};
    }

    Norm norm_of(const py::object& norm, int count) {
        const int width = norm.attr("width").cast<int>();
        return {width, hold<float>(norm.attr("weight"), count * width),
                hold<float>(norm.attr("bias"), count * width), norm.attr("epsilon").cast<float>(),
                norm.attr("centred").cast<bool>()};
    }

    // The cache is [page][layer][bytes].
    Cache layer_of(const py::object& blocks, int layer) {
        Cache cache = shape_;
        const size_t layer_bytes = size_t(cache.kv_heads) * cache.block_bytes();
        cache.page_bytes = blocks.attr("stride")(0).cast<size_t>();
        require(layer >= 0 && (layer + 1) * layer_bytes <= cache.page_bytes, "the layer has no cache");
        cache.blocks = hold<uint8_t>(blocks, pages_ * cache.page_bytes) + layer * layer_bytes;
        return cache;
    }

    Bf16* queries_of(const py::object& queries) {
        return hold<Bf16>(queries, rows_ * shape_.heads * shape_.padded_width());
    }

    Cache shape_;
    size_t rows_, pages_, vocabulary_;
};

int device_count() {
    int count = 0;
    check(cudaGetDeviceCount(&count));
    return count;
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
    module.attr("PAGE_TOKENS") = kPageTokens;
    module.attr("PANEL") = kPanel;
    module.attr("PACKED_UNIT") = kPackedUnit;
    module.attr("CHUNK") = kChunk;
    module.attr("MAX_HEAD_WIDTH") = kMaxHeadWidth;
    module.attr("MAX_RANK") = kMaxRank;
    module.attr("LEAST_SLOT_ROWS") = kLeastSlotRows;
    module.attr("CANDIDATES") = kCandidates;
    module.def("device_count", device_count);
    module.def("compiled_architecture", [](int device) {
        const OnDevice on(device);
        return compiled_architecture();
    });

    // Local, so that the tests can load their emulated build beside the real one.
    py::class_<Cache>(module, "CacheShape", py::module_local())
        .def(py::init([](int heads, int kv_heads, int head_width, int key_bits, int value_bits) {
            return Cache{nullptr, 0, heads, kv_heads, head_width, key_bits, value_bits};
        }))
        .def_property_readonly("padded_width", &Cache::padded_width)
        .def_property_readonly("record_floats", &Cache::record_floats)
        .def_property_readonly("layer_bytes",
                               [](const Cache& cache) { return cache.kv_heads * cache.block_bytes(); });

    py::class_<BoundRunner>(module, "Runner", py::module_local())
        .def(py::init<int, Cache, int, int, int, int, py::object, py::object, bool>(), "device"_a, "shape"_a,
             py::kw_only(), "rows"_a, "pages"_a, "vocabulary"_a, "records"_a, "sums"_a, "arrivals"_a,
             "overlaps"_a)
        .def("add_gather", &BoundRunner::add_gather)
        .def("add_product", &BoundRunner::add_product, py::kw_only(), "kept"_a, "weights"_a, "operand"_a,
             "squares"_a, "norm_width"_a, "norm_epsilon"_a, "bias"_a, "gated"_a, "accumulate"_a, "output"_a,
             "adapter_entry"_a, "lowered"_a, "update"_a, "activation"_a, "limit"_a)
        .def("add_normalise", &BoundRunner::add_normalise)
        .def("add_experts", &BoundRunner::add_experts)
        .def("add_turns", &BoundRunner::add_turns)
        .def("add_store", &BoundRunner::add_store)
        .def("add_attend", &BoundRunner::add_attend)
        .def("add_select", &BoundRunner::add_select)
        .def("begin", &BoundRunner::begin)
        .def("replay", [](BoundRunner& self) { self.runner.replay(); })
        .def("launch", [](BoundRunner& self, size_t op) { self.runner.launch_op(op); })
        .def("end", [](BoundRunner& self) { self.runner.end(); })
        .def("wait", &BoundRunner::wait)
        .def("unpack", [](BoundRunner& self, size_t op,
                          const py::object& rows) { self.runner.unpack(op, memory_of<Bf16>(rows, 0)); })
        .def("finish", [](BoundRunner& self, size_t op,
                          const py::object& sums) { self.runner.finish(op, memory_of<Bf16>(sums, 0)); })
        .def("read_cache",
             [](BoundRunner& self, size_t op, size_t span, const py::object& keys, const py::object& values) {
                 self.runner.read_cache(op, span, py::len(keys), memory_of<Bf16>(keys, 0),
                                        memory_of<Bf16>(values, 0));
             })
        .def_property_readonly("busy_seconds",
                               [](const BoundRunner& self) { return self.runner.busy_seconds; });
}
