// Which private pool a request is for. PyTorch gives a filter for each capture, and for each thread that uses a pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "hooks.h"

struct CUstream_st;

namespace gpualloc {

using PoolId = std::pair<unsigned long long, unsigned long long>;

// One half of an id is a counter that starts at 1, and the other is 0. Both are 0 for ordinary memory.
inline uint64_t space_of(PoolId id) { return id.second ? 2 * id.second + 1 : 2 * id.first; }

inline PoolId pool_of(uint64_t space) { return space % 2 ? PoolId(0, space / 2) : PoolId(space / 2, 0); }

class Filters {
public:
    using Filter = std::function<bool(CUstream_st*)>;

    // A capture's filter comes before the capture, and so matches nothing yet. Any other matches the current stream.
    void add(int device, PoolId id, Filter matches, Stream current) {
        bool is_for_capture = !matches(static_cast<CUstream_st*>(current.handle));
        if (is_for_capture) ga_torch_note_capture(device, current, true);
        std::lock_guard<std::mutex> guard(mutex_);
        auto thread = std::this_thread::get_id();
        entries_.push_back({device, space_of(id), thread, std::move(matches), is_for_capture, current});
        any_ = true;
    }

    // This thread's newest for that pool, or else anyone's. False if there is none.
    bool remove(int device, PoolId id) {
        std::unique_lock<std::mutex> guard(mutex_);
        auto found = entries_.end();
        for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
            if (entry->device != device || entry->space != space_of(id)) continue;
            if (found == entries_.end() || entry->thread == std::this_thread::get_id()) found = entry;
        }
        if (found == entries_.end()) return false;
        Entry removed = std::move(*found);
        entries_.erase(found);
        any_ = !entries_.empty();
        guard.unlock();
        if (removed.is_for_capture) ga_torch_note_capture(device, removed.stream, false);
        return true;
    }

    bool any() const { return any_; }

    // That of the newest filter that matches, or 0.
    uint64_t space_for(int device, CUstream_st* stream) {
        if (!any_) return 0;
        std::lock_guard<std::mutex> guard(mutex_);
        for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
            if (entry->device == device && entry->matches(stream)) return entry->space;
        }
        return 0;
    }

private:
    struct Entry {
        int device;
        uint64_t space;
        std::thread::id thread;
        Filter matches;
        bool is_for_capture;
        Stream stream;
    };

    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::vector<Entry> entries_;
};

}  // namespace gpualloc
