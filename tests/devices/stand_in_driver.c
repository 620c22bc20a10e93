// Stands in for libcuda.so.1, to show what reaches the driver. It prints that, and does no work.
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

// What the interposer finds by name. A capture is refused on the legacy stream, and on one that has a capture already.
// Its mode says how it ends: well, broken, or not at all, as when the wrong thread tries.
enum { ENDS_WELL, ENDS_BROKEN, GOES_ON, STREAMS = 16 };
uint64_t context_id = 7;
static struct { int is_capturing, mode; } streams[STREAMS];

static int report(const char* call, int code) { printf("%s\n", call); fflush(stdout); return code; }
int cuDriverGetVersion(int* version) { return get_version(version); }
int cuStreamGetCtx(word stream, word* context) { return stream < STREAMS ? get_context(context) : 400; }
int cuCtxGetId(word context, uint64_t* id) { *id = context_id; return 0; }
int cuStreamIsCapturing(word stream, int* status) { *status = streams[stream].is_capturing; return 0; }
int cuStreamDestroy_v2(word stream) { return report("driver:destroy", stream > 2 && stream < STREAMS ? 0 : 400); }

int cuStreamBeginCapture_v2(word stream, int mode) {
    int code = stream >= STREAMS ? 400 : stream <= 1 ? 900 : streams[stream].is_capturing ? 401 : 0;
    if (code == 0) streams[stream].is_capturing = 1, streams[stream].mode = mode;
    return report("driver:begin", code);
}

int cuStreamEndCapture(word stream, word* graph) {
    int mode = streams[stream].mode;
    streams[stream].is_capturing = mode == GOES_ON;
    return report("driver:end", mode == ENDS_WELL ? 0 : mode == ENDS_BROKEN ? 901 : 908);
}

int cuStreamBeginCapture_v2_ptsz(word stream, int mode) { return cuStreamBeginCapture_v2(stream ? stream : 2, mode); }
int cuStreamEndCapture_ptsz(word stream, word* graph) { return cuStreamEndCapture(stream ? stream : 2, graph); }
int cuStreamBeginCaptureToGraph(word stream, word b, word c, word d, word e, word f) { return b + c + d + e + f; }

// Entry points that the interposer has never heard of.
int cuWorkOfTomorrow(void) { return 0; }
int cuCallBack(int (*function)(void)) { return function(); }
int cuWeigh(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m,
            word n, word o, word p, float half, double quarter) {
    word given[] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p}, total = 8 * half + 16 * quarter;
    for (int position = 0; position < 16; position++) total += (position + 1) * (given[position] >> 40);
    return total;
}

int cuGetProcAddress_v2(const char* name, void** entry, int version, uint64_t flags, int* status) {
    struct { const char* name; void* entry; } known[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuDriverGetVersion", get_version},
        {"cuDeviceGetCount", get_count}, {"cuDevicePrimaryCtxRetain", get_context}, {"cuCtxGetCurrent", get_context},
        {"cuCtxGetId", get_id}, {"cuStreamGetCtx", version < 12050 ? (void*)get_owner : (void*)get_primary},
        {"cuStreamIsCapturing", note}, {"cuStreamGetId", note}, {"cuStreamQuery", note}, {"cuStreamSynchronize", note},
        {"cuStreamWaitEvent", note}, {"cuEventRecord", note_2nd}, {"cuMemcpyAsync", note_4th},
        {"cuMemsetD8Async", note_4th}, {"cuStreamDestroy", cuStreamDestroy_v2}, {"cuMissing", NULL},
        {"cuStreamBeginCapture", flags == 2 ? cuStreamBeginCapture_v2_ptsz : cuStreamBeginCapture_v2},
    };
    static word others;
    *entry = strcmp(name, "cuAnother") == 0 ? (void*)++others : succeed;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (strcmp(name, known[i].name) == 0) *entry = known[i].entry;
    }
    return 0;
}
