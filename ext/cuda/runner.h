// Runs one GPU's ops over a batch. Weights, cache and buffers are the caller's.
#pragma once

#include <map>
#include <memory>
#include <variant>

#include "batch.h"

namespace treadle::gpu {

using Op = std::variant<Gather, Product, Turns, Store, Attend, Select, Normalise, Experts>;

// Frees a handle of the runtime. At exit the runtime may have gone first, so failures are ignored.
template <auto Free>
struct Release {
    template <class T>
    void operator()(T* handle) const {
        Free(handle);
    }
};

template <class Handle, auto Free>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Free>>;

// The same bytes on the device and in pinned memory, which a stream can copy between without waiting.
struct Mirror {
    // Growing moves it, and loses the content.
    void reserve(size_t bytes);

    Owned<void*, cudaFree> device;
    Owned<void*, cudaFreeHost> host;
    size_t size = 0;
};

class Runner {
public:
    Runner(int device, const Cache&, const Limits&, const Scratch&, bool overlaps);

    void add(Op op);

    // A step is `begin`, then `replay` or else each op in turn, then `end` and `wait`.
    void begin(const std::vector<Span>& spans, int vocabulary, int long_rows, cudaStream_t stream);
    // All ops, as the graph of the step's bucket.
    void replay();
    void launch_op(size_t index);
    void end();
    // Returns the kept rows' candidates, if this runner selects them.
    std::span<const Candidates> wait();

    // For an op whose arithmetic a library does.
    void unpack(size_t index, Bf16* rows);
    void finish(size_t index, const Bf16* sums);
    void read_cache(size_t index, size_t span, int tokens, Bf16* keys, Bf16* values);

    double busy_seconds = 0;

private:
    using Bucket = std::tuple<int, int, bool, bool, bool>;  // rows, kept rows, adapters, and each breadth

    Product product(size_t index) const;
    Launch alone() const;
    void launch_on(size_t index, const Launch&) const;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> capture() const;

    int device_, sharers_, wanted_tasks_;
    Limits limits_;
    std::vector<Op> ops_;
    bool selects_ = false;
    int least_bucket_ = kLowBand;

    Batch batch_;
    Launch launch_{};
    bool running_ = false;
    Mirror step_, candidates_;
    // The caller's stream may be the default one, which cannot capture.
    Owned<cudaStream_t, cudaStreamDestroy> capturing_;
    Owned<cudaEvent_t, cudaEventDestroy> began_, ended_;
    std::map<Bucket, Owned<cudaGraphExec_t, cudaGraphExecDestroy>> graphs_;
};

}  // namespace treadle::gpu
