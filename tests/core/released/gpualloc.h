/* gpualloc's C interface. Compile with -I$(python -c "import gpualloc; print(gpualloc.get_include())").
 *
 *     const ga_api* ga = ga_import();            // with the GIL
 *     ga_pool* pool = ga->pool_handle(object);   // with the GIL; keep `object` alive while `pool` is in use
 *     ga_block block;
 *     if (ga->pool_allocate(pool, nbytes, stream, &block) == GA_OK) ga->pool_free(pool, &block);
 */
#ifndef GPUALLOC_H
#define GPUALLOC_H

#include <Python.h>
#include <stddef.h>
#include <stdint.h>

#define GA_API_VERSION 1
#define GA_API_CAPSULE "gpualloc._core._C_API"

typedef struct ga_pool ga_pool;
typedef struct ga_stack ga_stack;

typedef struct ga_block {
    void* ptr;
    size_t nbytes;
    uint64_t token; /* the pool's own */
} ga_block;

enum {
    GA_OK = 0,
    GA_OUT_OF_MEMORY = 1,
    GA_INVALID_ARGUMENT = 2, /* a block that is not live in this pool, or a stream that is not attached */
    GA_INVALID_STREAM = 3,
    GA_DRIVER_ERROR = 4,
    GA_CONTEXT_LOST = 5,
    GA_FORKED = 6,
    GA_OUT_OF_HOST_MEMORY = 7,
    GA_CORRUPTED = 8 /* debug mode found an overrun or a write after free */
};

/* Later versions only append to this table. */
typedef struct ga_api {
    uint32_t version;

    /* With or without the GIL. Each returns a status. Freeing zeroes the block; freeing a zeroed block does nothing. */
    int (*pool_allocate)(ga_pool*, size_t nbytes, void* stream, ga_block* out);
    int (*pool_free)(ga_pool*, ga_block*);
    int (*pool_record_stream)(ga_pool*, ga_block*, void* stream);
    int (*pool_attach_stream)(ga_pool*, void* stream);
    int (*pool_detach_stream)(ga_pool*, void* stream);
    int (*stack_allocate)(ga_stack*, size_t nbytes, void* stream, ga_block* out);
    int (*stack_free)(ga_stack*, ga_block*);

    /* With the GIL. Each returns -1 or NULL with a Python exception set. */
    int (*check)(int status);
    int (*pool_reclaim)(PyObject* pool, size_t nbytes); /* 1 if the allocation is worth trying again */
    ga_pool* (*pool_handle)(PyObject* pool);
    ga_stack* (*stack_handle)(PyObject* stack);
} ga_api;

static inline const ga_api* ga_import(void) {
    const ga_api* api = (const ga_api*)PyCapsule_Import(GA_API_CAPSULE, 0);
    if (api != NULL && api->version < GA_API_VERSION) {
        PyErr_Format(PyExc_ImportError, "this extension needs version %d of gpualloc's C API, but found %u",
                     GA_API_VERSION, (unsigned)api->version);
        return NULL;
    }
    return api;
}

#endif
