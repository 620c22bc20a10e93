// Keeps the pool's memory from being registered with NCCL, which would go on using pages that have since been moved.
#pragma once

#include <atomic>
#include <cstdlib>
#include <cstring>

namespace gpualloc {

// _environment.py removes these variables, but a script may set one later. PyTorch then registers each SEGMENT_ALLOC
// that a tracker sees, of which ours make none, and every segment of a snapshot. It remembers the variable, as here.
inline bool nccl_registers_snapshots() {
    static std::atomic<bool> was_set{false};
    for (auto* name : {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
        const char* value = std::getenv(name);
        if (value && std::strspn(value, "1tTyY") > 0) was_set = true;
    }
    return was_set;
}

}  // namespace gpualloc
