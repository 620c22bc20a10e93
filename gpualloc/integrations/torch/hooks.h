// What _hooks.pyx offers to its two callers: allocator.cpp, and plain.h where that cannot be compiled.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpualloc {

enum Outcome { DONE, OUT_OF_MEMORY, FAILED };  // after the last two, Hooks::message says why

enum SizeClass { ANY_SIZE, SMALL, LARGE, SIZE_CLASSES };  // in the order of PyTorch's StatType

struct Tally {
    int64_t current, peak, allocated, freed;
};

struct Usage {  // of one device
    Tally blocks[SIZE_CLASSES], bytes[SIZE_CLASSES];  // PyTorch's own
    int64_t retries, failures;
    int64_t reserved, peak_reserved;  // the pool's, less what other libraries have live
    int64_t growths, shrinkages, grown_bytes, shrunk_bytes;  // of the pool; moving pages counts as one of each
};

struct Stream {
    void* handle;
    bool immortal;  // one of PyTorch's own, which it never destroys
};

// Each may be called from any thread, with or without the GIL.
struct Hooks {
    // These take the GIL only on a device's first use, and to deal with a failure.
    Outcome (*allocate)(size_t nbytes, int device, Stream stream, uint64_t space, void** ptr);
    size_t (*free)(void* ptr, int* device);  // the block's size; 0 if it is not ours
    Outcome (*record_stream)(void* ptr, Stream stream);
    Outcome (*usage)(int device, Usage* usage);

    Outcome (*reset_totals)(int device);
    Outcome (*reset_peaks)(int device);
    Outcome (*trim)();
    Outcome (*largest_allocatable)(int device, size_t* nbytes);
    Outcome (*get_fraction)(int device, double* fraction);
    Outcome (*set_fraction)(int device, double fraction);
    Outcome (*grant_peer)(int device, int peer);
    Outcome (*set_caching)(bool is_on);

    const char* (*message)();  // of this thread's latest failure
};

}  // namespace gpualloc
