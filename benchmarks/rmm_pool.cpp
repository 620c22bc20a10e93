// RMM's pool over cudaMalloc, starting empty, behind the signatures of gpualloc's C API.
#include <gpualloc.h>

#include <rmm/error.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

namespace {
rmm::mr::pool_memory_resource* current = nullptr;

rmm::mr::pool_memory_resource& pool() {
    if (current == nullptr) current = new rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource{}, 0);
    return *current;
}
}  // namespace

extern "C" int rmm_pool_allocate(void*, size_t nbytes, cudaStream_t stream, ga_block* out) {
    try {
        void* ptr = pool().allocate(cuda::stream_ref{stream}, nbytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
        *out = {ptr, nbytes, reinterpret_cast<uintptr_t>(stream)};
        return cudaSuccess;
    } catch (const std::exception&) {
        return cudaErrorMemoryAllocation;
    }
}

extern "C" int rmm_pool_free(void*, ga_block* block) {
    cuda::stream_ref stream{reinterpret_cast<cudaStream_t>(block->token)};
    pool().deallocate(stream, block->ptr, block->nbytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
    block->ptr = nullptr;
    return cudaSuccess;
}

extern "C" size_t rmm_pool_size() { return pool().pool_size(); }

extern "C" void rmm_pool_reset() {
    delete current;
    current = nullptr;
}
