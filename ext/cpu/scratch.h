#pragma once

#include <cstddef>
#include <memory>

namespace treadle {

// Memory on cache lines, which loses its content when it grows.
class Scratch {
public:
    template <class T>
    T* reserve(size_t count) {
        const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
        if (lines > size_) lines_.reset(), size_ = 0, lines_.reset(new Line[lines]), size_ = lines;
        return reinterpret_cast<T*>(lines_.get());
    }

private:
    struct alignas(64) Line {
        char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
    size_t size_ = 0;
};

}  // namespace treadle
