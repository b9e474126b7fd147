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
    BoundRunner(int device, Cache shape, int rows, int pages, int vocabulary, int records, bool overlaps)
        : runner(device, shape, {rows, pages, vocabulary, records}, overlaps),
          shape_(shape),
          rows_(rows),
          pages_(pages),
          vocabulary_(vocabulary),
          records_(records) {}

    void add_gather(bool kept, const py::object& table, int width, const py::object& output) {
        const std::string name = py::str(table.attr("dtype"));
        const Dtype dtype = name == "torch.float32"   ? Dtype::float32
                            : name == "torch.float16" ? Dtype::float16
                                                      : Dtype::bfloat16;
        require(dtype != Dtype::bfloat16 || name == "torch.bfloat16", "a table holds floats");
        const int stride = table.attr("stride")(0).cast<int>();
        const size_t bytes = (kept ? rows_ : vocabulary_) * stride * (dtype == Dtype::float32 ? 4 : 2);
        const Gather op{kept ? kKept : kAll, hold<char>(table, bytes), dtype, width, stride,
                        output_of(output)};
        require(width <= stride && width <= op.output.stride, "a table does not fit its target");
        runner.add(op);
    }

    void add_product(bool kept, const py::object& weights, int bits, int outputs, int inputs,
                     const py::object& operand, const py::object& squares, int norm_width, float norm_epsilon,
                     const py::object& bias, bool gated, bool accumulate, const py::object& output,
                     int adapter_entry, const py::object& lowered, const py::object& update) {
        require(bits == 4 || bits == 8 || bits == 16, "weights have 4, 8 or 16 bits");
        require(outputs > 0 && inputs > 0 && outputs % kChunk == 0 && inputs % kChunk == 0,
                "a matrix is whole chunks");
        const size_t bytes = size_t(outputs) * (inputs / kChunk) * (kChunk * bits / 8 + (bits < 16) * 4);
        const Product op{kept ? kKept : kAll,
                         {hold<uint8_t>(weights, bytes), bits, outputs / kPanel, inputs / kChunk},
                         hold<Bf16>(operand, rows_ * inputs),
                         hold<float>(squares, rows_ * inputs / kPanel),
                         norm_width,
                         norm_epsilon,
                         hold<float>(bias, outputs),
                         gated,
                         accumulate,
                         output_of(output),
                         adapter_entry,
                         hold<float>(lowered, rows_ * kMaxRank),
                         hold<float>(update, rows_ * outputs)};
        require(op.operand && op.operand != op.output.operand,
                "a product needs an operand apart from its own");
        require(outputs == op.output.stride * (1 + gated), "a matrix does not fit its target");
        require(!gated || !(accumulate || op.output.gain),
                "a gated product neither accumulates nor feeds a norm");
        require((!accumulate || op.output.values) && (!op.update || op.lowered), "a product lacks a buffer");
        runner.add(op);
    }

    void add_turns(const py::object& frequencies, const py::object& turns) {
        const int count = shape_.head_width / 2;
        runner.add(Turns{hold<float>(frequencies, count), count, hold<float2>(turns, rows_ * count)});
    }

    void add_store(const py::object& cache, int layer, const py::object& heads, const py::object& turns,
                   const py::object& queries) {
        const int stride = heads.attr("stride")(0).cast<int>();
        require(stride >= (shape_.heads + 2 * shape_.kv_heads) * shape_.head_width,
                "the source is not all heads");
        runner.add(Store{layer_of(cache, layer), hold<float>(heads, rows_ * stride), stride,
                         hold<float2>(turns, rows_ * shape_.head_width / 2), queries_of(queries)});
    }

    void add_attend(const py::object& cache, int layer, const py::object& queries, const py::object& records,
                    const py::object& arrivals, const py::object& output) {
        const size_t count = records_ * shape_.kv_heads;
        const Attend op{layer_of(cache, layer), queries_of(queries),
                        hold<float>(records, count * shape_.record_floats()), hold<int>(arrivals, count),
                        output_of(output)};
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

    Output output_of(const py::object& output) {
        const int stride = output.attr("stride").cast<int>();
        require(stride > 0 && stride % kChunk == 0, "a buffer is whole chunks");
        return {stride, hold<float>(output.attr("values"), rows_ * stride),
                hold<Bf16>(output.attr("operand"), rows_ * stride), hold<float>(output.attr("gain"), stride),
                hold<float>(output.attr("squares"), rows_ * stride / kPanel)};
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
    size_t rows_, pages_, vocabulary_, records_;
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
    module.attr("CHUNK") = kChunk;
    module.attr("MAX_HEAD_WIDTH") = kMaxHeadWidth;
    module.attr("MAX_RANK") = kMaxRank;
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
        .def(py::init<int, Cache, int, int, int, int, bool>(), "device"_a, "shape"_a, py::kw_only(), "rows"_a,
             "pages"_a, "vocabulary"_a, "records"_a, "overlaps"_a)
        .def("add_gather", &BoundRunner::add_gather)
        .def("add_product", &BoundRunner::add_product, py::kw_only(), "kept"_a, "weights"_a, "bits"_a,
             "outputs"_a, "inputs"_a, "operand"_a, "squares"_a, "norm_width"_a, "norm_epsilon"_a, "bias"_a,
             "gated"_a, "accumulate"_a, "output"_a, "adapter_entry"_a, "lowered"_a, "update"_a)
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
