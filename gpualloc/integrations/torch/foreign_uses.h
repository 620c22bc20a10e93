// A pool orders reuse only among its own GPU's streams. So a block that was recorded on another GPU's goes back to its
// pool only once that stream has passed the free. As on PyTorch's allocator, the free does not wait for that.
#pragma once

#include <c10/core/Event.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "common.h"

namespace gpualloc {

class ForeignUses {
public:
    void add(void* ptr, CUDAStream stream) {
        std::lock_guard<std::mutex> guard(mutex_);
        uses_[ptr].insert(stream);
        any_ = true;
    }

    // False if there is no such use, and the caller is to free the block itself.
    bool put_off(void* ptr, c10::DeleterFnPtr free) {
        if (C10_LIKELY(!any_)) return false;
        std::unique_lock<std::mutex> guard(mutex_);
        auto use = uses_.extract(ptr);
        if (!use) return false;
        waiting_.push_back({ptr, free, std::move(use.mapped()), {}});
        guard.unlock();
        collect();
        return true;
    }

    // Frees the blocks whose streams are done. It leaves them during a capture, which its events could break.
    void collect(bool waits = false) {
        if (C10_LIKELY(!any_) || filters.any()) return;
        std::list<Waiting> blocks;
        std::unique_lock<std::mutex> guard(mutex_);
        blocks.swap(waiting_);
        guard.unlock();
        blocks.remove_if([&](Waiting& block) { return block.try_to_free(waits); });
        guard.lock();
        waiting_.splice(waiting_.begin(), blocks);
        any_ = !uses_.empty() || !waiting_.empty();
    }

private:
    struct Waiting {
        void* ptr;
        c10::DeleterFnPtr free;
        std::unordered_set<CUDAStream> streams;  // those that have no event yet
        std::vector<c10::Event> events;

        bool try_to_free(bool waits) {
            try {
                c10::cuda::CUDAStreamCaptureModeGuard beside_other_libraries(cudaStreamCaptureModeRelaxed);
                for (CUDAStream stream : streams) events.emplace_back(c10::kCUDA).record(stream);
                streams.clear();
                for (const c10::Event& event : events) {
                    if (waits) event.synchronize();
                    if (!event.query()) return false;
                }
            } catch (const c10::Error&) {  // at exit, or in a forked child; a destructor cannot raise
            }
            free(ptr);
            return true;
        }
    };

    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::unordered_map<void*, std::unordered_set<CUDAStream>> uses_;
    std::list<Waiting> waiting_;
};

inline ForeignUses& foreign_uses = *new ForeignUses;  // never destroyed: tensors outlive static destructors

}  // namespace gpualloc
