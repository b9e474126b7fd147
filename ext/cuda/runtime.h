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

// Every kernel takes the step first.
template <class... Parameters, class... Arguments>
void start(void (*kernel)(const Step*, Parameters...), dim3 grid, int threads, int shared_bytes,
           const Launch& launch, const Arguments&... arguments) {
    if (shared_bytes > 48 << 10)
        check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    // Kernels can share a multiprocessor only if they divide its memory alike.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config{};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = launch.stream;
    config.attrs = attributes;
    const auto add = [&](cudaLaunchAttributeID id) -> auto& {
        attributes[config.numAttrs].id = id;
        return attributes[config.numAttrs++].val;
    };
    if (launch.overlaps)
        add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    if (launch.cluster > 1)
        add(cudaLaunchAttributeClusterDimension).clusterDim = {1, 1, unsigned(launch.cluster)};
    if (const Bytes& once = launch.read_once; once.count)
        add(cudaLaunchAttributeAccessPolicyWindow).accessPolicyWindow = {
            const_cast<uint8_t*>(once.data), once.count, 1, cudaAccessPropertyStreaming,
            cudaAccessPropertyStreaming};
    check(cudaLaunchKernelEx(&config, kernel, launch.step, arguments...));
}

}  // namespace treadle::gpu
