// The CUDA runtime's calls, checked.
#pragma once

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace treadle::gpu {

inline void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // or the next call would report it again
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

// The current device belongs to the thread, and PyTorch shares it, so it is put back.
class OnDevice {
public:
    explicit OnDevice(int device) : device_(device) {
        check(cudaGetDevice(&before_));
        check(cudaSetDevice(device));
    }
    OnDevice(const OnDevice&) = delete;
    ~OnDevice() {
        if (before_ != device_) cudaSetDevice(before_);
    }

private:
    int device_, before_;
};

template <class... Parameters>
void allow_shared_memory(void (*kernel)(Parameters...), int bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

// Every kernel takes the step first.
template <class... Parameters, class... Arguments>
void start(void (*kernel)(const Step*, Parameters...), dim3 grid, int threads, int shared_bytes,
           const Launch& launch, const Arguments&... arguments) {
    cudaLaunchAttribute overlap{};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = launch.stream;
    config.attrs = &overlap;
    config.numAttrs = launch.overlaps;
    check(cudaLaunchKernelEx(&config, kernel, launch.step, arguments...));
}

}  // namespace treadle::gpu
