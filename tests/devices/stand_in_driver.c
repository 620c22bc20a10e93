// Stands in for libcuda.so.1, to show which streams reach the driver. It prints them, and does no work.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define CONTEXT 0x10000
typedef uintptr_t word;

static int succeed(void) { return 0; }
static int get_version(int* version) { *version = 13000; return 0; }
static int get_count(int* count) { *count = 1; return 0; }
static int get_context(word* context) { *context = CONTEXT; return 0; }
static int get_id(word handle, uint64_t* id) { *id = 7; return 0; }
static int note(word stream) { printf("%lu\n", stream); return fflush(stdout); }
static int note_2nd(word a, word stream) { return note(stream); }
static int note_4th(word a, word b, word c, word stream) { return note(stream); }

// Streams are even numbers of the primary context, and odd ones of a green context; 7 is of another GPU.
static int get_owner(word stream, word* context) { *context = CONTEXT + stream % 2; return 0; }
static int get_primary(word stream, word* context, word* green) { *context = CONTEXT + (stream == 7); return 0; }

int cuGetProcAddress_v2(const char* name, void** entry, int version, uint64_t flags, int* status) {
    struct { const char* name; void* entry; } known[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuDriverGetVersion", get_version},
        {"cuDeviceGetCount", get_count}, {"cuDevicePrimaryCtxRetain", get_context}, {"cuCtxGetCurrent", get_context},
        {"cuCtxGetId", get_id}, {"cuStreamGetCtx", version < 12050 ? (void*)get_owner : (void*)get_primary},
        {"cuStreamIsCapturing", note}, {"cuStreamGetId", note}, {"cuStreamQuery", note}, {"cuStreamSynchronize", note},
        {"cuStreamWaitEvent", note}, {"cuEventRecord", note_2nd}, {"cuMemcpyAsync", note_4th},
        {"cuMemsetD8Async", note_4th},
    };
    *entry = succeed;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (strcmp(name, known[i].name) == 0) *entry = known[i].entry;
    }
    return 0;
}
