// torch_memory_saver is preloaded in front of `cudaMalloc`, and can pause only what came through that. So whatever it
// may be meant to see is left to PyTorch's own allocator: its regions, and all private pools, which they draw on.
#pragma once

#include <dlfcn.h>

namespace gpualloc::memory_saver {

inline const auto ask = reinterpret_cast<bool (*)()>(dlsym(RTLD_DEFAULT, "tms_get_interesting_region"));

inline bool is_loaded() { return ask != nullptr; }

inline bool intercepts_this_thread() { return ask != nullptr && ask(); }

}  // namespace gpualloc::memory_saver
