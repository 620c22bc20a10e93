// A pool orders reuse only among its own GPU's streams, so a free waits on the host for any other GPU's.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "common.h"

namespace gpualloc {

class ForeignUses {
public:
    void add(void* ptr, CUDAStream stream) {
        std::lock_guard<std::mutex> guard(mutex_);
        uses_[ptr].insert(stream);
        any_ = true;
    }

    void await(void* ptr) {
        if (!any_) return;
        std::unique_lock<std::mutex> guard(mutex_);
        auto use = uses_.extract(ptr);
        any_ = !uses_.empty();
        guard.unlock();
        try {
            if (use) for (CUDAStream stream : use.mapped()) stream.synchronize();
        } catch (const c10::Error&) {  // at exit, or in a forked child; a destructor cannot raise
        }
    }

private:
    std::atomic<bool> any_{false};
    std::mutex mutex_;
    std::unordered_map<void*, std::unordered_set<CUDAStream>> uses_;
};

inline ForeignUses& foreign_uses = *new ForeignUses;  // never destroyed: tensors outlive static destructors

}  // namespace gpualloc
