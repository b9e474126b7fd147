// What every binding uses. These are headers so that pybind11 is compiled only once.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../cpu/sampling/scores.h"

namespace treadle {

namespace py = pybind11;
using namespace pybind11::literals;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
template <class T>
using MaybeArray = std::optional<Array<T>>;

inline void require(bool holds, const char* message) {
    if (!holds) throw py::value_error(message);
}

// Keeps an array("i") from being resized while the GIL is released.
class Int32View {
public:
    explicit Int32View(py::handle array) {
        if (PyObject_GetBuffer(array.ptr(), &view_, PyBUF_FORMAT) != 0) throw py::error_already_set();
    }
    Int32View(const Int32View&) = delete;
    ~Int32View() { PyBuffer_Release(&view_); }

    Tokens values() const {
        require(view_.format[0] == 'i', "expected an array of int32");
        return {static_cast<const int32_t*>(view_.buf), size_t(view_.len) / sizeof(int32_t)};
    }

private:
    Py_buffer view_;
};

template <class Work>
auto without_gil(Work work) {
    py::gil_scoped_release released;
    return work();
}

inline const Kernels& kernels_named(const std::string& name) {
    for (auto kernels = available_kernels(); *kernels; ++kernels)
        if (name == (*kernels)->name) return **kernels;
    throw py::value_error("this processor does not run " + name);
}

}  // namespace treadle
