/* Stands in for libnvidia-ml.so.1 and libcuda.so.1, so that the real bindings can be tested.
 *
 * STANDIN_GPUS   GPUs joined by ';', each "name|bus|pci id|MiB|major|minor|SMs|lanes|rated MHz|
 *                max MHz|memory MHz|bus bits|link width|virtualization|MIG slices"
 * STANDIN_FAULT  "QUERY:crash", "QUERY:hang" or "QUERY:CODE" for an NVML error code
 * STANDIN_CUDA   the NVML indices that CUDA sees, as digits in CUDA's order
 * STANDIN_NOTES  a file of lines "WHAT GPU VALUE", read at every query, so that a node can change
 *                during a run; see ailing_gpu.c
 *
 * busy_gpu.c, included at the end, makes one of them run work.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <nvml.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct nvmlDevice_st {
    char name[96];
    unsigned bus, id, mib, major, minor, sms, lanes, rated, max, memory_clock, bits, width;
    unsigned virtualization, slices, is_slice;
};
static struct nvmlDevice_st gpus[16], slices[8];
static unsigned count;

static void load(void) {
    count = 0;
    for (char *row = strtok(strdup(getenv("STANDIN_GPUS")), ";"); row; row = strtok(NULL, ";")) {
        struct nvmlDevice_st *g = &gpus[count++];
        sscanf(row, "%95[^|]|%x|%x|%u|%u|%u|%u|%u|%u|%u|%u|%u|%u|%u|%u", g->name, &g->bus, &g->id,
               &g->mib, &g->major, &g->minor, &g->sms, &g->lanes, &g->rated, &g->max,
               &g->memory_clock, &g->bits, &g->width, &g->virtualization, &g->slices);
    }
}

static int fault(const char *query) {
    const char *setting = getenv("STANDIN_FAULT");
    size_t length = strlen(query);
    if (!setting || strncmp(setting, query, length) || setting[length] != ':') return 0;
    if (!strcmp(setting + length, ":crash")) raise(SIGSEGV);
    if (!strcmp(setting + length, ":hang")) sleep(600);
    return atoi(setting + length + 1);
}

static long noted(const char *what, nvmlDevice_t g) {
    FILE *file = getenv("STANDIN_NOTES") ? fopen(getenv("STANDIN_NOTES"), "r") : NULL;
    char word[32];
    long gpu, value, found = 0;
    while (file && fscanf(file, "%31s %ld %li", word, &gpu, &value) == 3)
        if (!strcmp(word, what) && gpu == g - gpus) found = value;
    if (file) fclose(file);
    return found;
}

#define FAULT(query) { int code = fault(query); if (code) return code; }
#define NUMBER(function, query, value) \
    nvmlReturn_t function(nvmlDevice_t g, unsigned *out) { \
        FAULT(query) *out = (value); return *out ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED; }

const char *nvmlErrorString(nvmlReturn_t code) { return "Unknown Error"; }
nvmlReturn_t nvmlInitWithFlags(unsigned flags) { FAULT("init") load(); return 0; }
nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return 0; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *out, unsigned n) { strcpy(out, "550.54.15"); return 0; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *out) { *out = 12040; return 0; }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *out) {
    if (index == 1) FAULT("second")
    *out = &gpus[index];
    return noted("lost", *out) ? NVML_ERROR_GPU_IS_LOST : 0;
}
nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t g, unsigned *out) { *out = g - gpus; return 0; }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t g, char *out, unsigned n) {
    FAULT("name")
    snprintf(out, n, "%s%s", g->name, g->is_slice ? " MIG 1g.10gb" : "");
    return 0;
}
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t g, char *out, unsigned n) {
    snprintf(out, n, "%s-%02x%02x0000-0000-0000-0000-000000000000", g->is_slice ? "MIG" : "GPU",
             g->bus, g->is_slice);
    return 0;
}
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t g, nvmlPciInfo_t *out) {
    sprintf(out->busId, "00000000:%02X:00.0", g->bus);
    out->pciDeviceId = g->id << 16 | 0x10de;
    return 0;
}
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t g, nvmlMemory_t *out) {
    FAULT("memory")
    out->total = (unsigned long long)g->mib << 20;
    return g->mib ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t g, int *major, int *minor) {
    *major = g->major, *minor = g->minor;
    return 0;
}
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t g, nvmlClockType_t type, unsigned *out) {
    *out = type == NVML_CLOCK_MEM ? g->memory_clock : g->max;
    return *out ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
NUMBER(nvmlDeviceGetNumGpuCores, "cores", g->slices ? 0 : g->sms * g->lanes)
NUMBER(nvmlDeviceGetMemoryBusWidth, "bits", g->bits)
NUMBER(nvmlDeviceGetEnforcedPowerLimit, "power", noted("limit_w", g) ? noted("limit_w", g) * 1000 : 700000)
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, "generation", noted("max_generation", g) ?: 5)
NUMBER(nvmlDeviceGetCurrPcieLinkGeneration, "link_generation", noted("generation", g) ?: noted("max_generation", g) ?: 5)
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, "width", noted("width", g) ?: g->width)
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "max_width", 16)
NUMBER(nvmlDeviceGetMaxMigDeviceCount, "max_slices", g->slices ? 7 : 0)
nvmlReturn_t nvmlDeviceGetEccMode(nvmlDevice_t g, nvmlEnableState_t *now, nvmlEnableState_t *next) {
    *now = *next = NVML_FEATURE_ENABLED;
    return 0;
}
nvmlReturn_t nvmlDeviceGetVirtualizationMode(nvmlDevice_t g, nvmlGpuVirtualizationMode_t *out) {
    *out = g->virtualization;
    return 0;
}
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t g, unsigned link, nvmlEnableState_t *out) {
    *out = link != 3 || (getenv("STANDIN_NOTES") && !noted("dead_link", g));
    return link < (noted("nvlinks", g) ?: g->major == 9 ? 18 : 0) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t g, unsigned *now, unsigned *next) {
    *now = *next = g->slices > 0;
    return 0;
}
nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t g, unsigned n, nvmlDevice_t *out) {
    if (n % 2 || n / 2 >= g->slices) return NVML_ERROR_NOT_FOUND; /* Indices have gaps. */
    slices[n] = *g, slices[n].is_slice = n + 1, slices[n].mib = 9728;
    *out = &slices[n];
    return 0;
}
nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t g, nvmlDeviceAttributes_t *out) {
    out->multiprocessorCount = 14;
    return g->is_slice ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

CUresult cuInit(unsigned flags) { FAULT("cuda") load(); return getenv("STANDIN_CUDA") ? 0 : 100; }
CUresult cuDeviceGetCount(int *out) { *out = strlen(getenv("STANDIN_CUDA")); return 0; }
CUresult cuDeviceGet(int *out, int ordinal) { *out = getenv("STANDIN_CUDA")[ordinal] - '0'; return 0; }
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *out, CUdevice device) { out->bytes[0] = gpus[device].bus; return 0; }
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    struct nvmlDevice_st *g = &gpus[device];
    switch (attribute) {
        case 13: *out = g->rated * 1000; return 0;
        case 16: *out = g->slices ? 14 : g->sms; return 0;
        case 18: *out = !g->mib; return 0;
        case 33: *out = g->bus; return 0;
        case 34: case 50: *out = 0; return 0;
        default: return 1;
    }
}

#include "busy_gpu.c"
#include "ailing_gpu.c"
