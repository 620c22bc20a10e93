// Tells `explain` and `sleep` where PyTorch keeps cuBLAS's workspaces: up to 32 MiB for each thread and stream, with no
// tensor. PyTorch's own header for them needs the whole CUDA toolkit, so their layout is repeated here, and read only in
// the releases that are known to have it.
#pragma once

#include <dlfcn.h>

#include <map>
#include <shared_mutex>

#include "common.h"

namespace gpualloc {

struct Workspaces {
    using Workspace = std::conditional_t<GPUALLOC_TORCH_SINCE(13), std::pair<c10::DataPtr, size_t>, c10::DataPtr>;
    std::map<std::tuple<void*, void*>, Workspace> by_handle_and_stream;
    std::shared_mutex mutex;
};

inline void* address_of(const c10::DataPtr& workspace) { return workspace.get(); }
inline void* address_of(const std::pair<c10::DataPtr, size_t>& workspace) { return workspace.first.get(); }

}  // namespace gpualloc

// Returns how many there are, and writes as many as there is room for.
extern "C" __attribute__((visibility("default"))) size_t gpualloc_workspaces(void** addresses, size_t room) {
    size_t count = 0;
    for (auto* name : {"_ZN2at4cuda33cublas_handle_stream_to_workspaceEv",
                       "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv"}) {
        auto find = reinterpret_cast<gpualloc::Workspaces& (*)()>(dlsym(RTLD_DEFAULT, name));
        if (find == nullptr || !GPUALLOC_TORCH_SINCE(8) || GPUALLOC_TORCH_SINCE(17)) continue;
#if GPUALLOC_TORCH_SINCE(10)  // before that, there is only the map
        std::shared_lock guard(find().mutex, std::try_to_lock);  // its holder may be a parked thread
        if (!guard) continue;
#endif
        for (auto& [key, workspace] : find().by_handle_and_stream) {
            if (count < room) addresses[count] = gpualloc::address_of(workspace);
            ++count;
        }
    }
    return count;
}
