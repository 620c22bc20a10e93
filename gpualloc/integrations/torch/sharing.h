// Tensors that are sent to another process, and those that come from one.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "common.h"

namespace gpualloc::sharing {

inline std::atomic<bool> has_sent{false};

inline caching::ShareableHandle share(void* ptr) {
    char handle[MOST_HANDLE_BYTES];
    size_t length;
    ptrdiff_t offset;
    check(ga_torch_share(ptr, handle, &length, &offset));
    has_sent = true;
    return {offset, std::string(handle, length)};
}

// Empty if the handle is not gpualloc's.
inline std::shared_ptr<void> open(const std::string& handle, DeviceIndex device) {
    void *ptr, *mapping;
    check(ga_torch_open_shared(handle.data(), handle.size(), device, &ptr, &mapping));
    if (mapping == nullptr) return nullptr;
    return std::shared_ptr<void>(ptr, [mapping](void*) { ga_torch_close_shared(mapping); });
}

// PyTorch keeps a sent tensor's block until its receivers are done, and looks when another such tensor dies or when it
// is asked. Asking can race with a send on another thread, so it is left until memory runs out.
inline void collect() {
    auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
    if (has_sent) for (const auto& name : registry->Keys()) registry->Create(name)->Execute();
}

}  // namespace gpualloc::sharing
