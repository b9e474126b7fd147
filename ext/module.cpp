// treadle._cpu: Python objects to pointers and shapes. engine/treadle/_cpu.pyi describes it.
#include "bindings/sampling.h"
#include "cpu/ngram.h"
#include "cpu/runner.h"

using namespace treadle;

namespace {

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (auto kernels = available_kernels(); *kernels; ++kernels) names.push_back((*kernels)->name);
    return names;
}

struct Processor {
    Processor(const std::string& instruction_set, int threads)
        : kernels(kernels_named(instruction_set)), pool(std::max(threads, 1)) {}

    py::tuple quantise(Array<float> weights, int bits, int group, bool has_offsets, bool rotated) {
        require(weights.ndim() == 2, "weights are [outputs, inputs]");
        const py::ssize_t outputs = weights.shape(0), inputs = weights.shape(1);
        const Matrix format = describe_matrix(outputs, inputs, bits, group, has_offsets, rotated);
        const py::ssize_t groups = inputs / group;
        py::array codes(format.in_shorts() ? py::dtype::of<int16_t>() : py::dtype::of<uint8_t>(),
                        {outputs, inputs});
        Array<float> scales({outputs, groups}), offsets({outputs, groups});
        float *values = weights.mutable_data(), *scale = scales.mutable_data(),
              *offset = offsets.mutable_data();
        char* code = static_cast<char*>(codes.mutable_data());
        const py::ssize_t stride = codes.strides(0);
        without_gil([&] {
            pool.run(outputs, [&](int row, int) {
                kernels.quantise_weights(values + row * inputs, format, code + row * stride,
                                         scale + row * groups, offset + row * groups);
            });
        });
        return py::make_tuple(codes, scales, has_offsets ? py::object(offsets) : py::none());
    }

    const Kernels& kernels;
    Pool pool;
};

// A Runner with references to the arrays that it points into.
class BoundRunner {
public:
    BoundRunner(Processor& processor, const std::vector<int>& widths, CacheShape shape, Array<uint8_t> cache)
        : processor_(processor),
          shape_(shape),
          runner(processor.kernels, processor.pool, widths, shape,
                 {cache.mutable_data(), size_t(cache.size())}),
          arrays_{cache} {}

    void add_embed(int target, const py::array& table, float scale, bool by_position, bool accumulate) {
        const std::string name = py::str(table.dtype());
        require(name == "float32" || name == "float16" || name == "bfloat16", "an embedding holds floats");
        require(
            table.ndim() == 2 && table.shape(1) == runner.width(target) && table.flags() & py::array::c_style,
            "an embedding does not fit its target");
        arrays_.push_back(table);
        const Dtype dtype = name == "float32"   ? Dtype::float32
                            : name == "float16" ? Dtype::float16
                                                : Dtype::bfloat16;
        runner.add(Embed{target, table.data(), dtype, int(table.shape(0)), scale, by_position, accumulate});
    }

    void add_packed_embed(int target, Matrix matrix, Array<uint8_t> panels, int rows, float scale) {
        require(!matrix.in_shorts() && runner.width(target) <= matrix.inputs &&
                    rows <= matrix.panel_count * kPanelColumns,
                "an embedding does not fit its target");
        matrix.panels = hold<uint8_t>(panels, matrix.panel_count * matrix.panel_bytes);
        runner.add(Embed{target, nullptr, Dtype::float16, rows, scale, false, false, matrix});
    }

    Linear linear(int source, int target, Matrix matrix, Array<uint8_t> panels,
                  MaybeArray<int32_t> permutation, MaybeArray<float> norm_weight, float norm_epsilon,
                  MaybeArray<float> balance, MaybeArray<float> bias, bool gated, bool accumulate,
                  int activation, float limit) {
        const int width = runner.width(source);
        matrix.panels = hold<uint8_t>(panels, matrix.panel_count * matrix.panel_bytes);
        const int stored = permutation ? int(permutation->size()) : width;
        require(width <= stored && stored <= matrix.inputs, "a matrix does not fit its source");
        const int32_t* order = hold(permutation, stored);
        require(!order || std::all_of(order, order + stored, [&](int32_t i) { return 0 <= i && i < width; }),
                "a permutation points outside its source");
        require(0 <= activation && activation <= Activation::clip, "the activation is unknown");
        return {
            source,
            target,
            matrix,
            {width, hold(norm_weight, stored), norm_epsilon, order, stored - width, hold(balance, stored)},
            {hold(bias, matrix.panel_count * kPanelColumns), gated, accumulate},
            {Activation::Kind(activation), limit}};
    }

    Norm norm(Array<float> weight, MaybeArray<float> bias, float epsilon, bool centred) {
        const int width = int(weight.size());
        return {width, hold<float>(weight, width), hold(bias, width), epsilon, centred};
    }

    void add_rotate_and_store(int source, int layer, std::vector<float> frequencies, float magnitude,
                              std::vector<Norm> head_norms, MaybeArray<float> key_centres) {
        const int rotation = runner.add_rotation({std::move(frequencies), magnitude});
        const float* centres = hold(key_centres, shape_.kv_heads * shape_.head_width);
        runner.add(RotateAndStore{source, layer, rotation, std::move(head_norms), centres});
    }

    void add_attend(int source, int target, int layer, float scale, int window, float soft_cap,
                    MaybeArray<float> slopes) {
        require(window >= 0 && soft_cap >= 0, "a window or a cap is negative");
        runner.add(Attend{source, target, layer, {scale, window, soft_cap, hold(slopes, shape_.heads)}});
    }

    void adapt(Adapter& adapter, size_t op, Array<float> down, Array<float> up) const {
        require(down.ndim() == 2 && up.ndim() == 2 && up.shape(1) == down.shape(0), "the ranks must agree");
        runner.adapt(adapter, op, {down.data(), size_t(down.size())}, {up.data(), size_t(up.size())},
                     int(down.shape(0)));
    }

    py::tuple sample(const py::list& objects) {
        const Spans batch(objects, true);
        return batch.report(without_gil([&] {
            return sample_rows(processor_.kernels, processor_.pool, batch.spans,
                               {runner.run(batch.spans), runner.output_width()});
        }));
    }

    Array<float> logits(const py::list& objects) {
        const Spans batch(objects, true);
        const Rows rows = without_gil([&] { return runner.run(batch.spans); });
        const py::ssize_t width = runner.output_width();
        Array<float> result({batch.outputs, width});
        for (py::ssize_t row = 0; row < batch.outputs; ++row)
            std::copy_n(rows.data + row * rows.stride, width, result.mutable_data(row));
        return result;
    }

private:
    template <class T>
    const T* hold(const MaybeArray<T>& array, size_t size) {
        if (!array) return nullptr;
        require(size_t(array->size()) == size, "an array has the wrong size for its op");
        arrays_.push_back(*array);
        return array->data();
    }

    Processor& processor_;
    CacheShape shape_;

public:
    Runner runner;

private:
    std::vector<py::array> arrays_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
    module.attr("PAGE_TOKENS") = kPageTokens;
    module.attr("PANEL_COLUMNS") = kPanelColumns;
    module.attr("BLOCK_INPUTS") = kBlockInputs;
    module.attr("MAX_HEAD_WIDTH") = kMaxHeadWidth;
    module.def("instruction_sets", instruction_sets);
    bind_sampling(module);
    module.def("longest_repeat", [](py::handle tokens, int limit) {
        return longest_repeat(Int32View(tokens).values(), limit);
    });

    py::class_<Matrix>(module, "Matrix")
        .def(py::init(&describe_matrix), "outputs"_a, "inputs"_a, "bits"_a, "group"_a, "has_offsets"_a,
             "rotated"_a)
        .def_property_readonly("nbytes",
                               [](const Matrix& matrix) { return matrix.panel_count * matrix.panel_bytes; });

    py::class_<CacheShape>(module, "CacheShape")
        .def(py::init<int, int, int, int, int, int>(), "layers"_a, "heads"_a, "kv_heads"_a, "head_width"_a,
             "key_bits"_a, "value_bits"_a)
        .def_property_readonly("page_bytes", &CacheShape::page_bytes);

    py::class_<Processor>(module, "Processor")
        .def(py::init<const std::string&, int>())
        .def("quantise", &Processor::quantise, "weights"_a, "bits"_a, "group"_a, "has_offsets"_a,
             "rotated"_a);

    py::class_<Adapter>(module, "Adapter");

    py::class_<Linear>(module, "Linear");
    py::class_<Norm>(module, "Norm");

    py::class_<BoundRunner>(module, "Runner")
        .def(py::init<Processor&, const std::vector<int>&, CacheShape, Array<uint8_t>>(),
             py::keep_alive<1, 2>(), "processor"_a, "widths"_a, "shape"_a, "cache"_a.noconvert())
        .def("linear", &BoundRunner::linear, "source"_a, "target"_a, "matrix"_a, "panels"_a, py::kw_only(),
             "permutation"_a = py::none(), "norm_weight"_a = py::none(), "norm_epsilon"_a = 0,
             "balance"_a = py::none(), "bias"_a = py::none(), "gated"_a = false, "accumulate"_a = false,
             "activation"_a = 0, "limit"_a = 0)
        .def("norm", &BoundRunner::norm)
        .def("add_embed", &BoundRunner::add_embed, "target"_a, "table"_a, "scale"_a = 1,
             "by_position"_a = false, "accumulate"_a = false)
        .def("add_packed_embed", &BoundRunner::add_packed_embed)
        .def("add_linear", [](BoundRunner& self, const Linear& op) { self.runner.add(op); })
        .def("add_rotate_and_store", &BoundRunner::add_rotate_and_store)
        .def("add_attend", &BoundRunner::add_attend)
        .def("add_normalise",
             [](BoundRunner& self, int source, int target, Norm norm, bool accumulate) {
                 self.runner.add(Normalise{source, target, norm, accumulate});
             })
        .def("add_experts",
             [](BoundRunner& self, int routes, std::vector<Linear> ups, std::vector<Linear> downs, int chosen,
                bool renormalises) {
                 self.runner.add(Experts{routes, std::move(ups), std::move(downs), chosen, renormalises});
             })
        .def("add_keep_outputs",
             [](BoundRunner& self, std::vector<int> buffers) {
                 self.runner.add(KeepOutputs{std::move(buffers)});
             })
        .def(
            "new_adapter", [](const BoundRunner& self) { return Adapter(&self.runner); },
            py::keep_alive<0, 1>())
        .def("adapt", &BoundRunner::adapt)
        .def("sample", &BoundRunner::sample)
        .def("logits", &BoundRunner::logits)
        .def_property_readonly("seconds", [](const BoundRunner& self) { return self.runner.seconds; });
}
