/* A GPU that finishes later. Work only moves the end of a timeline; waiting sleeps until then.
 *
 * STANDIN_STATE      a file through which processes share the GPU's memory and load
 * STANDIN_REASONS    NVML's reasons for a low clock
 * STANDIN_TENANT     the id of another process on the GPU
 * STANDIN_PID_SHIFT  added to the ids that NVML gives, as when it is asked from a container
 * STANDIN_EXCLUSIVE  set: one process at a time
 * STANDIN_NO_GRAPHS  set: every capture fails
 * STANDIN_NO_JIT     set: the driver cannot compile PTX
 * STANDIN_IPC        how CUDA IPC goes wrong: "no_handle", "refused", "crash" or "zeros"
 *
 * Its figures were measured on H100s. A kernel brings its own; see recorded_kernels.py.
 */
#include <fcntl.h>
#include <math.h>
#include <stddef.h>
#include <sys/mman.h>
#include <time.h>

enum { SLOTS = 64, PAGE = 4096 };
typedef void (*Work)(void);
/* Its time after the cache was read, and the factors for other states of the cache and the power. */
typedef struct { const char *name; double seconds, dirty, warm, capped; int aside, persists; } Kernel;
typedef struct { Kernel kernels[256]; int launches; Work work; } Graph;
/* The page before an allocation. `opened_by` has the process in each slot that holds it open. */
typedef struct { size_t bytes; int owner, file, opened_by[SLOTS]; } Allocation;
typedef struct {
    double busy_until, duty, watts, joules;
    struct { int pid; size_t bytes; } slots[SLOTS];
} Shared;

static const double EVENT_S = 3.3e-6, COPY_S = 1.5e-6, BYTES_PER_S = 3.04e12, TENANTS_TURN_S = 2.4e-3;
static const double PERSISTING = 0.81, NVML_TICK_S = 0.1;
/* It draws 511 W at half duty and its full clock, and 687 W at the cap. */
static const double IDLE_W = 70, FULL_CLOCK_W = 2 * (511 - 70), CAPPED_W = 687 - 70;
static const double CAPPED_DUTY = CAPPED_W / FULL_CLOCK_W, DUTY_MEMORY_S = 0.05;

static int own_slot, persisting;
static enum { WARM, CLEAN, DIRTY } cache;
static double timeline, side_timeline;
void (*standin_observer)(const char *name, double start_s, double seconds);
static Graph *capturing;
static Work pending;

static int setting(const char *name) { return getenv(name) ? strtol(getenv(name), NULL, 0) : 0; }
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
static Shared *shared(void) {
    static Shared *mapped;
    if (!mapped) {
        int file = open(getenv("STANDIN_STATE"), O_RDWR | O_CREAT, 0600);
        ftruncate(file, sizeof(Shared));
        mapped = mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    }
    return mapped;
}
static int lives(int slot) { return shared()->slots[slot].pid && !kill(shared()->slots[slot].pid, 0); }
static size_t used(void) {
    size_t bytes = 0;
    for (int slot = 0; slot < SLOTS; slot++) bytes += lives(slot) ? shared()->slots[slot].bytes : 0;
    return bytes;
}
static int is_capped(void) { return shared()->duty > CAPPED_DUTY; }
static double start_on(double *stream) {
    Shared *gpu = shared();
    double start = *stream > now() ? *stream : now() + (setting("STANDIN_TENANT") ? TENANTS_TURN_S : 0);
    if (start > gpu->busy_until) gpu->duty *= exp((gpu->busy_until - start) / DUTY_MEMORY_S), gpu->busy_until = start;
    return start;
}
static void run_from(double start, const char *name, double seconds, double *stream) {
    Shared *gpu = shared();
    *stream = start + seconds, gpu->busy_until = fmax(gpu->busy_until, *stream);
    gpu->watts = is_capped() ? CAPPED_W : FULL_CLOCK_W, gpu->joules += gpu->watts * seconds;
    gpu->duty = 1 - (1 - gpu->duty) * exp(-seconds / DUTY_MEMORY_S);
    if (standin_observer) standin_observer(name, start, seconds);
}
static void run(const char *name, double seconds, double *stream) { run_from(start_on(stream), name, seconds, stream); }

/* Its answer is computed when it is fetched. */
void standin_launch(Kernel *kernel, Work work) {
    if (capturing) {
        capturing->kernels[capturing->launches++] = *kernel, capturing->work = work;
        return;
    }
    double *stream = kernel->aside ? &side_timeline : &timeline, start = start_on(stream);
    double factor = cache == DIRTY ? kernel->dirty : cache == WARM ? kernel->warm : persisting ? PERSISTING : 1;
    run_from(start, kernel->name, kernel->seconds * factor * (is_capped() ? kernel->capped : 1), stream);
    cache = WARM, persisting |= kernel->persists, pending = work;
}

static void compute_pending(void) {
    if (pending && now() >= timeline) pending(), pending = NULL;
}
static int ipc_is(const char *how) { return getenv("STANDIN_IPC") && !strcmp(getenv("STANDIN_IPC"), how); }
static Allocation *allocation_of(CUdeviceptr memory) { return (Allocation *)(memory - PAGE); }
static Allocation *mapped(int file, size_t bytes) {
    return mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

CUresult cuGetErrorString(CUresult code, const char **out) {
    *out = code == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
         : code == CUDA_ERROR_DEVICE_UNAVAILABLE ? "device is busy"
         : code == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ? "no capture"
         : code == CUDA_ERROR_JIT_COMPILER_NOT_FOUND ? "PTX JIT compiler library not found" : "operation not supported";
    return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) {
    for (int slot = 0; slot < SLOTS; slot++)
        if (lives(slot) && getenv("STANDIN_EXCLUSIVE")) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    for (;; own_slot++) {
        int holder = shared()->slots[own_slot].pid;
        if (!lives(own_slot) && __sync_bool_compare_and_swap(&shared()->slots[own_slot].pid, holder, getpid())) break;
    }
    shared()->slots[own_slot].bytes = 0;
    return 0;
}
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuCtxSynchronize(void) {
    for (double end = fmax(timeline, side_timeline); now() < end;) if (end - now() > 3e-4) usleep(100);
    return 0;
}
CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = (size_t)gpus[0].mib << 20, *free = *total - used();
    return 0;
}
CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t bytes) {
    if (used() + bytes > (size_t)gpus[0].mib << 20) return CUDA_ERROR_OUT_OF_MEMORY;
    int file = memfd_create("gpu", 0);
    ftruncate(file, PAGE + bytes);
    Allocation *block = mapped(file, bytes);
    *block = (Allocation){bytes, getpid(), file};
    shared()->slots[own_slot].bytes += bytes;
    *out = (CUdeviceptr)block + PAGE;
    return 0;
}
/* CUDA leaves it undefined what happens if memory is freed while another process has it open. */
CUresult cuMemFree_v2(CUdeviceptr memory) {
    Allocation *block = allocation_of(memory);
    for (int slot = 0; slot < SLOTS; slot++)
        if (block->opened_by[slot] && !kill(block->opened_by[slot], 0)) abort();
    shared()->slots[own_slot].bytes -= block->bytes;
    close(block->file);
    munmap(block, PAGE + block->bytes);
    return 0;
}
CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr memory) {
    if (ipc_is("no_handle")) return CUDA_ERROR_NOT_SUPPORTED;
    memset(out, 0, sizeof *out);
    memcpy(out, allocation_of(memory), offsetof(Allocation, opened_by));
    return 0;
}
CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *out, CUipcMemHandle handle, unsigned flags) {
    Allocation named;
    char path[64];
    memcpy(&named, &handle, offsetof(Allocation, opened_by));
    if (ipc_is("crash")) raise(SIGSEGV);
    if (ipc_is("refused") || named.owner == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", named.owner, named.file);
    int file = ipc_is("zeros") ? memfd_create("other", 0) : open(path, O_RDWR);
    if (file < 0) return CUDA_ERROR_INVALID_HANDLE;
    ftruncate(file, PAGE + named.bytes);
    Allocation *block = mapped(file, named.bytes);
    close(file);
    block->bytes = named.bytes, block->opened_by[own_slot] = getpid();
    *out = (CUdeviceptr)block + PAGE;
    return 0;
}
CUresult cuIpcCloseMemHandle(CUdeviceptr memory) {
    Allocation *block = allocation_of(memory);
    block->opened_by[own_slot] = 0;
    munmap(block, PAGE + block->bytes);
    return 0;
}
CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes) {
    memcpy((void *)to, from, bytes);
    run("(from host)", COPY_S, &timeline);
    return 0;
}
CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    compute_pending();
    memcpy(to, (void *)from, bytes);
    run("(to host)", COPY_S, &timeline);
    return 0;
}
CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    compute_pending();
    memcpy((void *)to, (void *)from, bytes);
    run("(copy)", COPY_S, &timeline);
    return 0;
}
/* Zeros are written only to empty the cache, and then only the time matters. */
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t words, CUstream stream) {
    for (size_t word = 0; value && word < words; word++) ((unsigned *)to)[word] = value;
    run("(fill)", 4 * words / BYTES_PER_S, &timeline), cache = DIRTY;
    return 0;
}
CUresult cuModuleLoadData(CUmodule *out, const void *ptx) {
    *out = (CUmodule)strdup(ptx);
    return getenv("STANDIN_NO_JIT") ? CUDA_ERROR_JIT_COMPILER_NOT_FOUND : 0;
}
CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
    *out = (CUfunction)strdup(name);
    return strstr((char *)module, name) ? 0 : CUDA_ERROR_NOT_FOUND;
}
/* Each thread reads 16 bytes of the buffer that is its one argument. */
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
    size_t bytes = 16ul * blocks * grid_y * grid_z * threads * block_y * block_z;
    if (bytes > allocation_of(*(CUdeviceptr *)arguments[0])->bytes) return CUDA_ERROR_ILLEGAL_ADDRESS;
    run((char *)function, COPY_S + bytes / BYTES_PER_S, &timeline);
    if (blocks > 1) cache = CLEAN;
    return 0;
}
CUresult cuCtxResetPersistingL2Cache(void) {
    persisting = 0;
    return gpus[0].major < 8 ? CUDA_ERROR_NOT_SUPPORTED : 0;
}
CUresult cuStreamCreate(CUstream *out, unsigned flags) { *out = (CUstream)&timeline; return 0; }
CUresult cuEventCreate(CUevent *out, unsigned flags) { *out = calloc(1, sizeof(double)); return 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    *(double *)event = fmax(timeline, now());
    timeline = *(double *)event + EVENT_S;
    return 0;
}
/* Drivers keep the first version of this call and of cuDeviceGetUuid, which the header renames. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *out, CUevent start, CUevent end) {
    *out = (*(double *)end - *(double *)start) * 1e3;
    return now() < *(double *)end ? CUDA_ERROR_NOT_READY : 0;
}
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    capturing = calloc(1, sizeof(Graph));
    return 0;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *out) {
    *out = (CUgraph)capturing, capturing = NULL;
    return getenv("STANDIN_NO_GRAPHS") ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : 0;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph graph, unsigned long long flags) {
    *out = (CUgraphExec)graph;
    return 0;
}
CUresult cuGraphDestroy(CUgraph graph) { return 0; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { free(graph); return 0; }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    Graph *graph = (Graph *)executable;
    for (int launch = 0; launch < graph->launches; launch++) standin_launch(graph->kernels + launch, graph->work);
    return 0;
}

static int busy(void) { return now() < shared()->busy_until + 0.01; }
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *out) {
    FAULT("monitor")
    unsigned bus = 0;
    sscanf(uuid, "GPU-%2x", &bus);
    for (*out = gpus + count - 1; *out > gpus && (*out)->bus != bus;) --*out;
    return noted("lost", *out) ? NVML_ERROR_GPU_IS_LOST : 0;
}
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t g, nvmlComputeMode_t *out) {
    *out = getenv("STANDIN_EXCLUSIVE") ? NVML_COMPUTEMODE_EXCLUSIVE_PROCESS : NVML_COMPUTEMODE_DEFAULT;
    return 0;
}
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t g, nvmlClockType_t type, unsigned *out) {
    *out = type == NVML_CLOCK_MEM ? g->memory_clock : noted("clock_mhz", g) ? noted("clock_mhz", g) : now() > shared()->busy_until + 1 ? 345 : is_capped() ? 1545 : 1980;
    return 0;
}
NUMBER(nvmlDeviceGetPowerUsage, "draw", noted("power_w", g) * 1000 ?: busy() ? 600000 : 70000)
nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t g, unsigned long long *out) {
    static double tick_s, joules;
    if (now() >= tick_s + NVML_TICK_S) {
        tick_s = floor(now() / NVML_TICK_S) * NVML_TICK_S;
        joules = IDLE_W * tick_s + shared()->joules - shared()->watts * fmax(shared()->busy_until - tick_s, 0);
    }
    *out = 1000 * joules;
    return 0;
}
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t g, nvmlTemperatureSensors_t sensor, unsigned *out) { *out = noted("temperature_c", g) ?: 61; return 0; }
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t g, nvmlUtilization_t *out) { out->gpu = busy() * 100; return 0; }
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t g, unsigned long long *out) {
    *out = setting("STANDIN_REASONS") | noted("reasons", g);
    return 0;
}
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t g, unsigned *count, nvmlProcessInfo_t *out) {
    unsigned found = 0, room = *count;
    for (int slot = 0; slot <= SLOTS; slot++) {
        int pid = slot == SLOTS ? setting("STANDIN_TENANT") | noted("tenant", g) : lives(slot) ? shared()->slots[slot].pid : 0;
        if (pid && found++ < room) out[found - 1].pid = pid + setting("STANDIN_PID_SHIFT");
    }
    if (noted("tenant", g) && found++ < room) out[found - 1].pid = noted("tenant", g) + 1;
    *count = found;
    return found > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}
