// The MemPools whose segments matter to their users: those with an allocator of their own, and those with `no_split`.
// NCCL registers each segment and vLLM unmaps them, both by address and size. So these pools are left to the allocator
// that gpualloc replaced, which makes exactly the segments that they were written for. See memory_saver.h too.
#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "common.h"
#include "filters.h"
#include "history.h"

namespace gpualloc {

// No lock is held while it calls that allocator, since a pool's own may take the GIL.
class NativePools {
public:
    explicit NativePools(caching::CUDAAllocator* replaced) : native_(replaced) {}

    caching::CUDAAllocator* replaced() {
        std::call_once(starting_, [this] {
            native_->init(c10::cuda::device_count());
            native_->attachAllocatorTraceTracker(count_segments);
            native_->attachAllocatorTraceTracker(history::tell_trackers);  // NCCL's registers the later segments
        });
        return native_;
    }

    // NULL until there has been such a pool.
    caching::CUDAAllocator* in_use() const { return is_started_ ? native_ : nullptr; }

    // NULL unless this is one.
    caching::CUDAAllocator* owner_of(DeviceIndex device, PoolId id) {
        if (!is_started_) return nullptr;
        std::lock_guard<std::mutex> guard(mutex_);
        return lends_.count({device, id}) ? native_ : nullptr;
    }

    template <class... OwnAllocator>
    void create(DeviceIndex device, PoolId id, OwnAllocator... allocator) {
        replaced()->createOrIncrefPool(device, id, allocator...);
        enrol(device, id);
    }

    // As for a graph, whose pool that allocator makes by itself.
    void begin(DeviceIndex device, PoolId id, Filters::Filter filter) {
        replaced()->beginAllocateToPool(device, id, std::move(filter));
        enrol(device, id);
    }

    // Moves one of gpualloc's pools here. It is still empty, and held only by its MemPool.
    caching::CUDAAllocator* take_over(DeviceIndex device, PoolId id) {
        if (!owner_of(device, id)) {
            create(device, id);
            set_lending(device, id, latest_lender == id);
            ga_torch_release_space(device, space_of(id));
        }
        return native_;
    }

    static inline thread_local PoolId latest_lender;

    void release(DeviceIndex device, PoolId id) {
        bool is_last = native_->getPoolUseCount(device, id) == 1;
        native_->releasePool(device, id);
        std::lock_guard<std::mutex> guard(mutex_);
        if (is_last) lends_.erase({device, id});
    }

    void set_lending(DeviceIndex device, PoolId id, bool lends) {
        std::lock_guard<std::mutex> guard(mutex_);
        lends_[{device, id}] = lends;
    }

    // On the current device, and from the pool whose filter matches.
    void* allocate(size_t nbytes, DeviceIndex device, cudaStream_t stream) {
        auto attempt = [&] {
            pass_on_fraction(device);
            return adopt(native_->raw_alloc_with_stream(nbytes, stream));
        };
        replaced();
        is_started_ = true;
        try {
            return attempt();
        } catch (const c10::OutOfMemoryError&) {
            check(ga_torch_make_room(device, nbytes, stream));
            return attempt();
        }
    }

    // For a block that the other allocator has handed out, and that is to come back through `free`.
    void* adopt(void* ptr) {
        std::lock_guard<std::mutex> guard(mutex_);
        if (ptr) is_recorded_[ptr] = false;
        return ptr;
    }

    caching::CheckpointDelta restore(DeviceIndex device, std::shared_ptr<caching::AllocatorState> state,
                                     c10::DeleterFnPtr deleter) {
        auto delta = replaced()->setCheckpointPoolState(device, std::move(state));
        std::unique_lock<std::mutex> guard(mutex_);
        for (void* ptr : delta.ptrs_freed) is_recorded_.erase(ptr);
        guard.unlock();
        for (c10::DataPtr& data : delta.dataptrs_allocd) {
            void* ptr = adopt(data.release_context());
            data = {ptr, ptr, deleter, data.device()};
        }
        return delta;
    }

    // For an ordinary request that has failed: a free block of a pool with `use_on_oom`, or NULL.
    void* borrow(size_t nbytes, DeviceIndex device, cudaStream_t stream) {
        if (!is_started_) return nullptr;
        for (const auto& segment : native_->snapshot().segments) {
            PoolId id = segment.owner_private_pool_id;
            bool suits = segment.device == device && segment.stream == stream && segment.is_large == (nbytes > 1 << 20);
            auto fits = [&](const auto& block) { return !block.active && block.size >= nbytes; };
            if (suits && lends(device, id) && std::any_of(segment.blocks.begin(), segment.blocks.end(), fits)) {
                Routing routing(native_, device, id);
                return allocate(nbytes, device, stream);
            }
        }
        return nullptr;
    }

    bool spans(void* address) {
        if (!is_started_) return false;
        auto segments = native_->snapshot().segments;
        return std::any_of(segments.begin(), segments.end(), [&](const auto& segment) {
            return reinterpret_cast<size_t>(address) - segment.address < segment.total_size;
        });
    }

    bool has(void* ptr) {
        std::lock_guard<std::mutex> guard(mutex_);
        return is_recorded_.count(ptr) != 0;
    }

    // This and `free` give false for a block that is not one of these pools'.
    bool record(const c10::DataPtr& data, CUDAStream stream) {
        if (!is_started_) return false;
        std::unique_lock<std::mutex> guard(mutex_);
        auto found = is_recorded_.find(data.get());
        if (found == is_recorded_.end()) return false;
        found->second = true;
        guard.unlock();
        c10::DataPtr as_native(data.get(), nullptr, native_->raw_deleter(), data.device());  // no context: no free
        native_->recordStream(as_native, stream);
        return true;
    }

    // Freeing a recorded block records events, which would break a capture that the other allocator does not know of.
    bool free(void* ptr, bool may_be_capturing) {
        if (!is_started_) return false;
        std::unique_lock<std::mutex> guard(mutex_);
        auto block = is_recorded_.extract(ptr);
        if (!block) return false;
        if (block.mapped() && may_be_capturing) {
            put_off_.push_back(ptr);
            return true;
        }
        guard.unlock();
        native_->raw_delete(ptr);
        return true;
    }

    void free_those_put_off() {
        std::unique_lock<std::mutex> guard(mutex_);
        auto blocks = std::exchange(put_off_, {});
        guard.unlock();
        for (void* ptr : blocks) native_->raw_delete(ptr);
    }

    // A peak becomes the sum of two, which may have come at different times.
    void add_statistics(DeviceIndex device, caching::DeviceStats& total) {
        if (!is_started_) return;
        using Stats = caching::DeviceStats;
        Stats own = native_->getDeviceStats(device);
        for (auto field : {&Stats::allocation, &Stats::segment, &Stats::active, &Stats::allocated_bytes,
                           &Stats::reserved_bytes, &Stats::active_bytes, &Stats::requested_bytes}) {
            for (int size = 0; size < SIZE_CLASSES; ++size) {
                auto &sum = (total.*field)[size], &part = (own.*field)[size];
                sum.current += part.current;
                sum.peak += part.peak;
                sum.allocated += part.allocated;
                sum.freed += part.freed;
            }
        }
    }

private:
    static void count_segments(const caching::TraceEntry& entry) {
        using Entry = caching::TraceEntry;
        auto size = static_cast<int64_t>(entry.size_);
        if (entry.action_ == Entry::SEGMENT_ALLOC || entry.action_ == Entry::SEGMENT_MAP) {
            ga_torch_count_outside(entry.device_, size);
        } else if (entry.action_ == Entry::SEGMENT_FREE || entry.action_ == Entry::SEGMENT_UNMAP) {
            ga_torch_count_outside(entry.device_, -size);
        }
    }

    // It may reserve what gpualloc's tensors leave of the memory fraction.
    void pass_on_fraction(DeviceIndex device) {
        double fraction;
        check(ga_torch_fraction_outside(device, &fraction));
        if (fractions_[device].exchange(fraction) != fraction) native_->setMemoryFraction(fraction, device);
    }

    void enrol(DeviceIndex device, PoolId id) {
        is_started_ = true;
        std::lock_guard<std::mutex> guard(mutex_);
        lends_.emplace(std::pair(device, id), false);
    }

    struct Routing {  // sends this thread's requests to a pool
        caching::CUDAAllocator* native;
        DeviceIndex device;
        PoolId id;

        Routing(caching::CUDAAllocator* native, DeviceIndex device, PoolId id)
            : native(native), device(device), id(id) {
            auto thread = std::this_thread::get_id();
            native->beginAllocateToPool(device, id, [=](cudaStream_t) { return std::this_thread::get_id() == thread; });
        }

        ~Routing() {
            native->endAllocateToPool(device, id);
            native->releasePool(device, id);
        }
    };

    bool lends(DeviceIndex device, PoolId id) {
        std::lock_guard<std::mutex> guard(mutex_);
        auto found = lends_.find({device, id});
        return found != lends_.end() && found->second;
    }

    caching::CUDAAllocator* native_;
    std::once_flag starting_;
    std::atomic<bool> is_started_{false};
    std::atomic<double> fractions_[128] = {};  // by device, as last passed on
    std::mutex mutex_;
    std::map<std::pair<DeviceIndex, PoolId>, bool> lends_;  // has every pool
    std::unordered_map<void*, bool> is_recorded_;  // has every live block
    std::vector<void*> put_off_;
};

}  // namespace gpualloc
