// The graph captures that PyTorch has announced. Graphs that it gives one pool id share one graph space.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

struct CUstream_st;

namespace gpualloc {

class Captures {
public:
    using PoolId = std::pair<unsigned long long, unsigned long long>;
    using Filter = std::function<bool(CUstream_st*)>;  // whether a stream takes part in the capture

    void begin(int device, PoolId id, Filter filter) {
        std::lock_guard<std::mutex> guard(mutex_);
        captures_.push_back({device, space_of(id), std::move(filter)});
        any_ = true;
    }

    void end(int device, PoolId id) {
        std::lock_guard<std::mutex> guard(mutex_);
        for (auto capture = captures_.rbegin(); capture != captures_.rend(); ++capture) {
            if (capture->device == device && capture->space == space_of(id)) {
                captures_.erase(std::next(capture).base());
                break;
            }
        }
        any_ = !captures_.empty();
    }

    // 0 if the stream is in none of them.
    uint64_t space_for(int device, CUstream_st* stream) {
        if (!any_) return 0;
        std::lock_guard<std::mutex> guard(mutex_);
        for (auto capture = captures_.rbegin(); capture != captures_.rend(); ++capture) {
            if (capture->device == device && capture->filter(stream)) return capture->space;
        }
        return 0;
    }

    // One half of an id is a counter that starts at 1, and the other is 0. Both are 0 for ordinary memory.
    static uint64_t space_of(PoolId id) { return id.second ? 2 * id.second + 1 : 2 * id.first; }

    static PoolId pool_of(uint64_t space) { return space % 2 ? PoolId(0, space / 2) : PoolId(space / 2, 0); }

private:
    struct Capture {
        int device;
        uint64_t space;
        Filter filter;
    };

    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::vector<Capture> captures_;
};

}  // namespace gpualloc
