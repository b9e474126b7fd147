#include "runner.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime.h"

namespace treadle::gpu {
namespace {

// Blocks past a step's rows leave at once, so a bucket may be up to twice as large.
int bucket_of(int rows, int least) { return rows ? std::max<int>(least, std::bit_ceil(unsigned(rows))) : 0; }

template <class T>
T* create(auto make) {
    T* handle = nullptr;
    check(make(&handle));
    return handle;
}

}  // namespace

void Mirror::reserve(size_t bytes) {
    if (bytes <= size) return;
    const size_t wanted = std::bit_ceil(bytes);
    size = 0;
    device.reset(create<void>([&](void** memory) { return cudaMalloc(memory, wanted); }));
    host.reset(create<void>([&](void** memory) { return cudaMallocHost(memory, wanted); }));
    size = wanted;
}

Runner::Runner(int device, const Cache& cache, const Limits& limits, const Scratch& scratch, bool overlaps)
    : device_(device), limits_(limits) {
    const std::pair bits{cache.key_bits, cache.value_bits};
    require(bits == std::pair{16, 16} || bits == std::pair{8, 8} || bits == std::pair{8, 4} ||
                bits == std::pair{4, 4},
            "unsupported cache format");
    require(cache.kv_heads > 0 && cache.heads % cache.kv_heads == 0, "heads must share KV heads evenly");
    require(cache.head_width <= kMaxHeadWidth && cache.head_width % 2 == 0,
            "a head is even, and at most 256 wide");
    sharers_ = cache.heads / cache.kv_heads;

    const OnDevice on(device);
    check(cudaDeviceGetAttribute(&launch_.multiprocessors, cudaDevAttrMultiProcessorCount, device));
    check(cudaDeviceGetAttribute(&launch_.most_read_once, cudaDevAttrMaxAccessPolicyWindowSize, device));
    // Code built for an older GPU may run on this one, but it would not wait for the kernel before it.
    launch_.overlaps = overlaps && compiled_architecture() >= 90;
    launch_.has_groups = runs_groups();
    launch_.has_clusters = compiled_architecture() >= 90;
    launch_.scratch = scratch;
    // Tasks should be short, for an even finish, yet long enough to be worth a block's start.
    wanted_tasks_ = divide_up(launch_.multiprocessors * 2 * cache.key_bits, cache.kv_heads);
    capturing_.reset(create<CUstream_st>(
        [](auto stream) { return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking); }));
    for (auto* event : {&began_, &ended_})
        event->reset(
            create<CUevent_st>([](auto made) { return cudaEventCreateWithFlags(made, cudaEventDefault); }));
    step_.reserve(1 << 16);
}

void Runner::add(Op op) {
    if (auto* select = std::get_if<Select>(&op)) {
        const OnDevice on(device_);
        candidates_.reserve(limits_.rows * sizeof(Candidates));
        select->candidates = static_cast<Candidates*>(candidates_.device.get());
        selects_ = true;
    }
    if (std::holds_alternative<Experts>(op))
        least_bucket_ = 1;  // whose blocks are as many as the rows' choices
    ops_.push_back(op);
}

void Runner::begin(const std::vector<Span>& spans, int vocabulary, int long_rows, cudaStream_t stream) {
    const OnDevice on(device_);
    // A step that was given up may still be reading the pinned memory.
    if (running_) check(cudaStreamSynchronize(launch_.stream));
    batch_ = Batch(spans, vocabulary, limits_, sharers_, long_rows, wanted_tasks_);
    if (batch_.bytes.size() > step_.size) graphs_.clear();
    step_.reserve(batch_.bytes.size());
    std::memcpy(step_.host.get(), batch_.bytes.data(), batch_.bytes.size());

    launch_.stream = stream;
    launch_.step = static_cast<const Step*>(step_.device.get());
    for (Phase phase : {kAll, kKept}) launch_.rows[phase] = bucket_of(batch_.step.rows[phase], least_bucket_);
    for (Breadth breadth : {kNarrow, kWide}) launch_.breadths[breadth] = batch_.step.task_counts[breadth] > 0;
    running_ = true;
    check(cudaMemcpyAsync(step_.device.get(), step_.host.get(), batch_.bytes.size(), cudaMemcpyHostToDevice,
                          stream));
    check(cudaEventRecord(began_.get(), stream));
}

void Runner::replay() {
    const OnDevice on(device_);
    auto& graph = graphs_[{launch_.rows[kAll], launch_.rows[kKept], batch_.adapted, launch_.breadths[kNarrow],
                           launch_.breadths[kWide]}];
    if (!graph) graph = capture();
    check(cudaGraphLaunch(graph.get(), launch_.stream));
}

Owned<cudaGraphExec_t, cudaGraphExecDestroy> Runner::capture() const {
    Launch captured = launch_;
    captured.stream = capturing_.get();
    // In this mode no other thread's use of CUDA is restricted, and a kernel may be loaded at its first
    // launch.
    check(cudaStreamBeginCapture(captured.stream, cudaStreamCaptureModeRelaxed));
    std::exception_ptr failure;
    try {
        for (size_t index = 0; index < ops_.size(); ++index) launch_on(index, captured);
    } catch (...) {
        failure = std::current_exception();
    }
    cudaGraph_t made = nullptr;
    const cudaError_t status = cudaStreamEndCapture(captured.stream, &made);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(made);
    if (failure) std::rethrow_exception(failure);
    check(status);
    return Owned<cudaGraphExec_t, cudaGraphExecDestroy>(
        create<CUgraphExec_st>([&](auto ready) { return cudaGraphInstantiateWithFlags(ready, made, 0); }));
}

void Runner::launch_op(size_t index) {
    const OnDevice on(device_);
    launch_on(index, alone());
}

void Runner::launch_on(size_t index, const Launch& where) const {
    std::visit(
        [&]<class Kind>(const Kind& op) {
            Phase phase = std::is_same_v<Kind, Select> ? kKept : kAll;
            if constexpr (requires { op.phase; }) phase = op.phase;
            if (where.rows[phase] == 0) return;
            if constexpr (std::is_same_v<Kind, Product>) launch(product(index), where);
            else launch(op, where);
        },
        ops_.at(index));
}

Product Runner::product(size_t index) const {
    Product op = std::get<Product>(ops_.at(index));
    if (!batch_.adapted) op.update = nullptr;
    op.follows_attention = index > 0 && std::holds_alternative<Attend>(ops_[index - 1]);
    for (size_t later = index + 1; later < ops_.size() && !op.next.data; ++later)
        if (const auto* next = std::get_if<Product>(&ops_[later])) op.next = next->matrix;
    return op;
}

// Among a library's kernels, which have rules of their own, nothing overlaps.
Launch Runner::alone() const {
    Launch launch = launch_;
    launch.overlaps = false;
    return launch;
}

void Runner::unpack(size_t index, Bf16* rows) {
    const OnDevice on(device_);
    launch_unpack(product(index).matrix, rows, alone());
}

void Runner::finish(size_t index, const Bf16* sums) {
    const OnDevice on(device_);
    launch_finish(product(index), sums, alone());
}

void Runner::read_cache(size_t index, size_t span, int tokens, Bf16* keys, Bf16* values) {
    const OnDevice on(device_);
    launch_read_cache(std::get<Attend>(ops_.at(index)).cache, batch_.page_tables.at(span), tokens, keys,
                      values, alone());
}

void Runner::end() {
    const OnDevice on(device_);
    if (const size_t bytes = selects_ * batch_.step.rows[kKept] * sizeof(Candidates))
        check(cudaMemcpyAsync(candidates_.host.get(), candidates_.device.get(), bytes, cudaMemcpyDeviceToHost,
                              launch_.stream));
    check(cudaEventRecord(ended_.get(), launch_.stream));
}

std::span<const Candidates> Runner::wait() {
    const OnDevice on(device_);
    check(cudaEventSynchronize(ended_.get()));
    running_ = false;
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, began_.get(), ended_.get()));
    busy_seconds += milliseconds / 1e3;
    return {static_cast<const Candidates*>(candidates_.host.get()),
            size_t(selects_ * batch_.step.rows[kKept])};
}

}  // namespace treadle::gpu
