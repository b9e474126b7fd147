// Devices, memory, streams and graphs, which refuse what real ones refuse.
//
// Kernels run as they are launched. While they do, other devices' memory and pinned memory cannot be reached.
// A copy to the host arrives only once the host has waited for it.
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "cuda_runtime.h"

using Clock = std::chrono::steady_clock;

struct CUgraph_st {
    int device;
    std::vector<std::function<void()>> kernels;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
    int device;
    std::unique_ptr<CUgraph_st> capture;
};

struct CUevent_st {
    int device;
    Clock::time_point time;
    bool awaited;
};

#define EXPORTED extern "C" __attribute__((visibility("default")))

// The tests set these, and read the counts.
extern "C" {
__attribute__((visibility("default"))) struct {
    int devices = 1, multiprocessors = 4, architecture = 90;
    int kernels = 0, captures = 0, replays = 0;
} emulated;
}

namespace {

constexpr int kHost = -1;
constexpr size_t kSharedByDefault = 48 << 10, kMostOnHopper = 227 << 10;
constexpr size_t kMostShared = 99 << 10;  // the least of any supported GPU

struct Allocation {
    int device;
    std::unique_ptr<emulation::Guarded> memory;
};

struct Arrival {
    int device;
    void* target;
    std::vector<char> bytes;
};

thread_local int current_device;
// Never destroyed, because Python may free tensors later.
auto& allocations = *new std::map<const void*, Allocation>;
auto& arrivals = *new std::vector<Arrival>;
std::map<std::pair<int, const void*>, size_t> allowed_shared;

bool belongs_to(int device, const void* start, size_t bytes) {
    const auto found = allocations.find(start);
    return found != allocations.end() && found->second.device == device &&
           bytes <= found->second.memory->bytes;
}

cudaError_t check_stream(cudaStream_t stream, bool may_capture = false) {
    if (stream && stream->device != current_device) return "invalid resource handle";
    return stream && stream->capture && !may_capture ? "operation not permitted when stream is capturing"
                                                     : cudaSuccess;
}

void deliver(int device) {
    std::erase_if(arrivals, [&](const Arrival& arrival) {
        if (arrival.device == device && allocations.contains(arrival.target))
            std::memcpy(arrival.target, arrival.bytes.data(), arrival.bytes.size());
        return arrival.device == device;
    });
}

void run(const std::vector<std::function<void()>>& kernels) {
    const auto set_others = [](bool reachable) {
        for (const auto& [_, allocation] : allocations)
            if (allocation.device != current_device) allocation.memory->set_reachable(reachable);
    };
    set_others(false);
    for (const auto& kernel : kernels) kernel(), ++emulated.kernels;
    set_others(true);
}

}  // namespace

EXPORTED void* emulated_allocate(int device, size_t bytes) {
    auto memory = std::make_unique<emulation::Guarded>(bytes);
    void* start = memory->data;
    allocations[start] = {device, std::move(memory)};
    return start;
}

EXPORTED void emulated_free(void* memory) { allocations.erase(memory); }

EXPORTED size_t emulated_used_bytes(int device) {
    size_t used = 0;
    for (const auto& [_, allocation] : allocations)
        used += (allocation.device == device) * allocation.memory->bytes;
    return used;
}

int emulation::architecture() { return emulated.architecture; }

cudaError_t emulation::allow_shared_memory(const void* kernel, int bytes) {
    if (size_t(bytes) > (emulated.architecture == 90 ? kMostOnHopper : kMostShared))
        return "invalid argument";
    allowed_shared[{current_device, kernel}] = bytes;
    return cudaSuccess;
}

cudaError_t emulation::launch(const cudaLaunchConfig_t& config, const void* kernel,
                              std::function<void()> thread) {
    const dim3 grid = config.gridDim;
    const unsigned threads = config.blockDim.x;
    const auto allowed = allowed_shared.find({current_device, kernel});
    if (cudaError_t error = check_stream(config.stream, true)) return error;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024 ||
        threads % 32)
        return "invalid configuration argument";
    if (config.dynamicSmemBytes > (allowed == allowed_shared.end() ? kSharedByDefault : allowed->second))
        return "invalid argument";
    int cluster = 1;
    for (const auto& [id, value] : std::span(config.attrs, config.numAttrs)) {
        if (id != cudaLaunchAttributeAccessPolicyWindow && emulated.architecture < 90)
            return "operation not supported";
        if (id == cudaLaunchAttributeClusterDimension) cluster = value.clusterDim.z;
    }
    if (cluster > kMostInCluster || grid.z % cluster) return "invalid cluster size";
    const auto whole = [=, bytes = config.dynamicSmemBytes] {
        run_grid(grid, cluster, threads, bytes, thread);
    };
    if (config.stream && config.stream->capture) config.stream->capture->kernels.push_back(whole);
    else run({whole});
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
    *count = emulated.devices;
    return *count ? cudaSuccess : "no CUDA-capable device is detected";
}

cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= emulated.devices) return "invalid device ordinal";
    return current_device = device, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int) {
    return *value = attribute == cudaDevAttrMultiProcessorCount ? emulated.multiprocessors : 1 << 20,
           cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
    return *memory = emulated_allocate(current_device, bytes), cudaSuccess;
}
cudaError_t cudaMallocHost(void** memory, size_t bytes) {
    return *memory = emulated_allocate(kHost, bytes), cudaSuccess;
}
cudaError_t cudaFree(void* memory) { return emulated_free(memory), cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { return emulated_free(memory), cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    const bool up = kind == cudaMemcpyHostToDevice;
    if (cudaError_t error = check_stream(stream)) return error;
    if (!belongs_to(up ? current_device : kHost, target, bytes) ||
        !belongs_to(up ? kHost : current_device, source, bytes))
        return "a copy is not between pinned memory and the current device";
    const char* from = static_cast<const char*>(source);
    if (up) std::memset(target, 0xff, allocations[target].memory->bytes), std::memcpy(target, source, bytes);
    else std::memset(target, 0xff, bytes), arrivals.push_back({current_device, target, {from, from + bytes}});
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    return *stream = new CUstream_st{current_device}, cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return deliver(current_device), check_stream(stream);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return *event = new CUevent_st{current_device}, cudaSuccess;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->time = Clock::now(), event->awaited = false;
    return event->device == current_device ? check_stream(stream) : "invalid resource handle";
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return deliver(event->device), event->awaited = true, cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
    *milliseconds = std::chrono::duration<float, std::milli>(to->time - from->time).count();
    return to->awaited && *milliseconds >= 0 ? cudaSuccess : "device not ready";
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    if (!stream) return "the default stream cannot capture";
    if (cudaError_t error = check_stream(stream)) return error;
    stream->capture.reset(new CUgraph_st{current_device}), ++emulated.captures;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    return (*graph = stream->capture.release()) ? cudaSuccess : "the stream is not capturing";
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
    return *ready = new CUgraphExec_st{*graph}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    if (cudaError_t error =
            graph->device == current_device ? check_stream(stream) : "invalid resource handle")
        return error;
    return run(graph->kernels), ++emulated.replays, cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }
