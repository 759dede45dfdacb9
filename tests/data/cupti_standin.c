/* Stands in for libcupti: it records what the GPU of busy_gpu.c runs, in the header's own structs.
 *
 * STANDIN_CUPTI  how it goes wrong: "refused", "silent", "crash", "slow_clock", or "stops" once
 *                it has passed a self-test
 */
#include <cupti_activity.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

typedef union {
    CUpti_Activity any;
    KERNEL_RECORD kernel;
    COPY_RECORD copy;
    FILL_RECORD fill;
} Record;

/* Real times count from 1970, and are too large for a double to hold their nanoseconds. */
static const uint64_t EPOCH = 1798884131285289459;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint8_t *buffer, enabled[CUPTI_ACTIVITY_KIND_COUNT];
static size_t size, used, flushes;

static int is(const char *how) { return getenv("STANDIN_CUPTI") && !strcmp(getenv("STANDIN_CUPTI"), how); }
static void hand_over(void) {
    if (buffer) complete(NULL, 0, buffer, size, used);
    buffer = NULL;
}

static void note(const char *name, double start_s, double seconds) {
    int to_host = !strcmp(name, "(to host)"), from_host = !strcmp(name, "(from host)");
    CUpti_ActivityKind kind = !strcmp(name, "(fill)") ? CUPTI_ACTIVITY_KIND_MEMSET
                            : name[0] == '(' ? CUPTI_ACTIVITY_KIND_MEMCPY : CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
    if (!enabled[kind] || is("silent") || (is("stops") && flushes)) return;
    if (buffer && used + sizeof(Record) > size) hand_over();
    if (!buffer) request(&buffer, &size, &used), used = 0;
    double ns = is("slow_clock") ? 5e8 : 1e9;
    uint64_t start = EPOCH + (uint64_t)(start_s * ns + 0.5), end = start + (uint64_t)(seconds * ns + 0.5);
    Record *record = memset(buffer + used, 0xff, sizeof(Record));
    record->any.kind = kind, used += sizeof(Record);
    if (kind == CUPTI_ACTIVITY_KIND_MEMSET) record->fill.start = start, record->fill.end = end;
    else if (kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        record->copy.start = start, record->copy.end = end;
        record->copy.copyKind = to_host ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                              : from_host ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    } else record->kernel.start = start, record->kernel.end = end, record->kernel.name = name;
}

CUptiResult cuptiGetResultString(CUptiResult code, const char **out) {
    *out = "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES";
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc lend, CUpti_BuffersCallbackCompleteFunc take) {
    if (is("crash")) raise(SIGSEGV);
    *(void **)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "standin_observer") = note;
    request = lend, complete = take;
    return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    enabled[kind] = !is("refused");
    return enabled[kind] ? CUPTI_SUCCESS : CUPTI_ERROR_INSUFFICIENT_PRIVILEGES;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled[kind] = 0; }
CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    if (flag != CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) return CUPTI_ERROR_INVALID_PARAMETER;
    hand_over(), flushes++;
    return CUPTI_SUCCESS;
}
/* CUPTI promises no order, so they come from the last to the first. */
CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t bytes, CUpti_Activity **record) {
    uint8_t *next = (*record ? (uint8_t *)*record : records + bytes) - sizeof(Record);
    if (next < records) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    *record = (CUpti_Activity *)next;
    return CUPTI_SUCCESS;
}
