/* Stands between the process and the driver, to see captures begin and end, and streams being destroyed.
 *
 * It has the driver's SONAME and is loaded first, so whoever asks for libcuda.so.1 later gets it. What it does not
 * define is found in its one dependency, the real driver, and cuGetProcAddress hands out its versions of what it does.
 * Every other call goes straight to the driver, at no cost.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { SUCCESS = 0, NOT_SUPPORTED = 801, LEGACY_STREAM = 1, PER_THREAD_STREAM = 2 };

/* All of these take up to six integers or pointers, which are passed alike, so one signature forwards them all. */
typedef uintptr_t word;
typedef int (*entry)(word, word, word, word, word, word);

/* The name, what is done around it, and what stream 0 means there. */
#define WITH_PER_THREAD_FORM(X, name, wrapper) X(name, wrapper, LEGACY_STREAM) X(name##_ptsz, wrapper, PER_THREAD_STREAM)
#define INTERPOSED(X)                                                   \
    WITH_PER_THREAD_FORM(X, cuStreamBeginCapture, begin_capture)        \
    WITH_PER_THREAD_FORM(X, cuStreamBeginCapture_v2, begin_capture)     \
    WITH_PER_THREAD_FORM(X, cuStreamBeginCaptureToGraph, begin_capture) \
    WITH_PER_THREAD_FORM(X, cuStreamBeginRecaptureToGraph, begin_capture) \
    WITH_PER_THREAD_FORM(X, cuStreamBeginCaptureToCig, begin_capture)   \
    WITH_PER_THREAD_FORM(X, cuStreamEndCapture, end_capture)            \
    WITH_PER_THREAD_FORM(X, cuStreamEndCaptureToCig, end_capture)       \
    X(cuStreamDestroy, destroy_stream, 0)                               \
    X(cuStreamDestroy_v2, destroy_stream, 0)                            \
    X(cuGetProcAddress, look_up, 0)                                     \
    X(cuGetProcAddress_v2, look_up, 0)

static struct { /* the driver's own; NULL for one that it lacks */
#define FIELD(name, ...) entry name;
    INTERPOSED(FIELD)
    int (*cuStreamGetCtx)(word stream, void** context);
    int (*cuStreamGetCtx_v2)(word stream, void** primary, void** green);
    int (*cuCtxGetId)(void* context, uint64_t* id);
    int (*cuStreamIsCapturing)(word stream, int* status);
} real;

static struct { /* of devices/watch.pxd */
    void (*capture_begins)(uint64_t context_id, word stream, int stream_lasts);
    void (*capture_ended)(uint64_t context_id, word stream);
    void (*stream_ends)(uint64_t context_id, word stream);
} hooks;

EXPORTED void gpualloc_set_hooks(void* capture_begins, void* capture_ended, void* stream_ends) {
    hooks.capture_begins = capture_begins;
    hooks.capture_ended = capture_ended;
    __atomic_store_n(&hooks.stream_ends, stream_ends, __ATOMIC_RELEASE);
}

/* Finds the id of the stream's context, or for a green context that of its primary one. 0 if there is nobody to tell,
 * or the driver does not know the stream. */
static int is_reported(word stream, uint64_t* context_id) {
    void *context = NULL, *green = NULL;
    if (!__atomic_load_n(&hooks.stream_ends, __ATOMIC_ACQUIRE) || !real.cuStreamGetCtx || !real.cuCtxGetId) return 0;
    int code = real.cuStreamGetCtx_v2 ? real.cuStreamGetCtx_v2(stream, &context, &green)
                                      : real.cuStreamGetCtx(stream, &context);
    return code == SUCCESS && real.cuCtxGetId(context, context_id) == SUCCESS;
}

static int call(entry function, const word* given) {
    return function(given[0], given[1], given[2], given[3], given[4], given[5]);
}

static int begin_capture(entry function, const word* given, word stream) {
    uint64_t context_id;
    if (!is_reported(stream, &context_id)) return call(function, given);
    hooks.capture_begins(context_id, stream, 0);
    int code = call(function, given);
    if (code != SUCCESS) hooks.capture_ended(context_id, stream);
    return code;
}

/* A capture that has been broken ends with an error, but one that the wrong thread tries to end goes on. */
static int end_capture(entry function, const word* given, word stream) {
    uint64_t context_id;
    int code = call(function, given), is_capturing = 0;
    if (code != SUCCESS && real.cuStreamIsCapturing) real.cuStreamIsCapturing(stream, &is_capturing);
    if (!is_capturing && is_reported(stream, &context_id)) hooks.capture_ended(context_id, stream);
    return code;
}

static int destroy_stream(entry function, const word* given, word stream) {
    uint64_t context_id;
    if (stream <= PER_THREAD_STREAM || !is_reported(stream, &context_id)) return call(function, given);
    hooks.stream_ends(context_id, stream);
    hooks.capture_ended(context_id, stream); /* one that began there is lost with it, so a fence can do no harm */
    return call(function, given);
}

static int look_up(entry function, const word* given, word unused);

#define DEFINE(name, wrapper, default_stream)                                                       \
    EXPORTED int name(word a, word b, word c, word d, word e, word f) {                             \
        word given[] = {a, b, c, d, e, f};                                                          \
        return real.name ? wrapper(real.name, given, a ? a : default_stream) : NOT_SUPPORTED;       \
    }
INTERPOSED(DEFINE)

static int look_up(entry function, const word* given, word unused) {
    entry* found = (entry*)given[1];
    int code = call(function, given);
    if (code != SUCCESS || *found == NULL) return code;
#define REPLACE(name, ...) if (*found == real.name) *found = name;
    INTERPOSED(REPLACE)
    return code;
}

static __attribute__((constructor)) void find_driver(void) {
#define FIND(name, ...) real.name = dlsym(RTLD_NEXT, #name);
    INTERPOSED(FIND)
    FIND(cuStreamGetCtx) FIND(cuStreamGetCtx_v2) FIND(cuCtxGetId) FIND(cuStreamIsCapturing)
}
