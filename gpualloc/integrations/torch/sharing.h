// Tensors that are sent to another process, and those that come from one.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "common.h"

namespace gpualloc::sharing {

inline std::atomic<bool> has_sent{false};

inline caching::ShareableHandle share(void* ptr) {
    char handle[MOST_HANDLE_BYTES];
    size_t length;
    ptrdiff_t offset;
    check(hooks->share(ptr, handle, &length, &offset));
    has_sent = true;
    return {offset, std::string(handle, length)};
}

// Empty if the handle is not gpualloc's.
inline std::shared_ptr<void> open(const std::string& handle, DeviceIndex device) {
    void *ptr, *mapping;
    check(hooks->open_shared(handle.data(), handle.size(), device, &ptr, &mapping));
    if (mapping == nullptr) return nullptr;
    return std::shared_ptr<void>(ptr, [mapping](void*) { hooks->close_shared(mapping); });
}

// PyTorch keeps a sent tensor's block until its receivers are done, and finds that out only when it is asked.
inline void collect_before(size_t nbytes) {
    if (C10_LIKELY(!has_sent) || nbytes < 1 << 20) return;
    static auto& callbacks = *[] {
        auto* made = new std::vector<std::unique_ptr<c10::FreeMemoryCallback>>;
        auto* registry = c10::FreeCudaMemoryCallbacksRegistry();
        for (const auto& name : registry->Keys()) made->push_back(registry->Create(name));
        return made;
    }();
    for (auto& callback : callbacks) callback->Execute();
}

}  // namespace gpualloc::sharing
