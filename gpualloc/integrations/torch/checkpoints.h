// The checkpoints of a private pool, through which graph trees tell the allocator what their replays have made live.
#pragma once

#include <unordered_set>
#include <vector>

#include "common.h"
#include "filters.h"

namespace gpualloc {

inline std::vector<Placement> live_blocks(DeviceIndex device, uint64_t space) {
    std::vector<Placement> blocks;
    ga_torch_list_live(device, space, &blocks, [](void* self, const Placement* block) {
        static_cast<std::vector<Placement>*>(self)->push_back(*block);
    });
    return blocks;
}

inline bool has_exactly(DeviceIndex device, PoolId id, const std::unordered_set<void*>& addresses) {
    auto blocks = live_blocks(device, space_of(id));
    for (const Placement& block : blocks) {
        if (addresses.count(block.address) == 0) return false;
    }
    return blocks.size() == addresses.size();
}

class Checkpoint : public caching::AllocatorState {
public:
    Checkpoint(DeviceIndex device, PoolId id) : space_(space_of(id)), blocks_(live_blocks(device, space_)) {
        TORCH_CHECK(ga_torch_count_holds(device, space_) > 0, "gpualloc cannot checkpoint the pool (", id.first, ", ",
                    id.second, "): it has been released");
    }

    caching::CheckpointDelta restore(DeviceIndex device, c10::DeleterFnPtr deleter) const {
        caching::CheckpointDelta delta;
        for (const Placement& block : live_blocks(device, space_)) delta.ptrs_freed.push_back(block.address);
        check(ga_torch_restore(device, space_, blocks_.data(), blocks_.size()));
        for (const Placement& block : blocks_) {
            delta.dataptrs_allocd.emplace_back(block.address, block.address, deleter, c10::Device(c10::kCUDA, device));
        }
        return delta;
    }

private:
    uint64_t space_;
    std::vector<Placement> blocks_;
};

}  // namespace gpualloc
