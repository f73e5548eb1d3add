#include "kernels/cuda/device.h"

#include "common/sizes.h"
#include "kernels/cuda/communicator.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/nccl.h"
#include "kernels/cuda/program.h"
#include "kernels/cuda/stream.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    FIRST_FP8_CAPABILITY = 89,
    BLOCK_BYTES =
        2 << 20, /* the driver packs smaller allocations together into blocks this large */
};

static_assert(sizeof(cudaIpcMemHandle_t) == SHARE_HANDLE_BYTES, "a handle is CUDA's own");
static_assert(sizeof(cudaUUID_t) == DEVICE_UUID_BYTES, "so is a device's UUID");

/* An error that has ruined the context comes back from every later call; any other is gone once
 * it has been read. Asking is surer than keeping a list of each kind. */
static bool device_fail(struct device *device, bool out_of_memory, const char *action,
                        const char *reason, fp8d_error *err)
{
    cudaGetLastError();
    cudaError_t probe = device->service ? cudaStreamQuery(device->service) : cudaSuccess;
    if (probe != cudaSuccess && probe != cudaErrorNotReady) {
        device->backend.broken = true;
        return fail(err, FP8D_SERVER_FAULT, "cannot %s: the GPU has failed: %s", action,
                    cudaGetErrorString(probe));
    }
    return fail(err, out_of_memory ? FP8D_OUT_OF_MEMORY : FP8D_SERVER_FAULT, "cannot %s: %s",
                action, reason);
}

bool device_check(struct device *device, cudaError_t status, const char *action, fp8d_error *err)
{
    return status == cudaSuccess || device_fail(device, status == cudaErrorMemoryAllocation, action,
                                                cudaGetErrorString(status), err);
}

bool device_check_blas(struct device *device, cublasStatus_t status, const char *action,
                       fp8d_error *err)
{
    return status == CUBLAS_STATUS_SUCCESS ||
           device_fail(device, status == CUBLAS_STATUS_ALLOC_FAILED, action,
                       cublasLtGetStatusString(status), err);
}

bool device_select(struct device *device, fp8d_error *err)
{
    return device_check(device, cudaSetDevice(device->index), "select the GPU", err);
}

/* The service stream is ordered with no other, so the host waits for what it was given. */
static bool service_finish(struct device *device, cudaError_t queued, const char *action,
                           fp8d_error *err)
{
    return device_check(device, queued, action, err) &&
           device_check(device, cudaStreamSynchronize(device->service), action, err);
}

struct deferred {
    void *memory;
    bool on_host;
    struct deferred *next;
};

static void free_now(struct device *device, void *memory, bool on_host)
{
    fp8d_error ignored;
    if (on_host) {
        device->backend.unpin(&device->backend, memory);
        free(memory);
    } else if (memory && device_select(device, &ignored)) {
        device_check(device, cudaFree(memory), "free GPU memory", &ignored);
    }
}

void device_free_deferred(struct device *device, bool anyway)
{
    while (device->deferred && (anyway || !communicators_are_busy(device))) {
        struct deferred *first = device->deferred;
        device->deferred = first->next;
        free_now(device, first->memory, first->on_host);
        free(first);
    }
}

static void free_or_defer(struct device *device, void *memory, bool on_host)
{
    struct deferred *deferred =
        memory && communicators_are_busy(device) ? malloc(sizeof *deferred) : NULL;
    if (!deferred) {
        free_now(device, memory, on_host);
        return;
    }
    *deferred = (struct deferred){memory, on_host, device->deferred};
    device->deferred = deferred;
}

void device_release_pinned(struct backend *backend, void *memory)
{
    free_or_defer(device_of(backend), memory, true);
}

static void memory_free(struct backend *backend, void *memory)
{
    free_or_defer(device_of(backend), memory, false);
}

static void *memory_alloc(struct backend *backend, size_t size_bytes, fp8d_error *err)
{
    struct device *device = device_of(backend);
    void *memory = NULL;
    if (!device_select(device, err))
        return NULL;

    cudaError_t status = cudaMalloc(&memory, size_bytes ? size_bytes : 1);
    if (status == cudaErrorMemoryAllocation && device->deferred) {
        cudaGetLastError();
        device_free_deferred(device, true);
        status = cudaMalloc(&memory, size_bytes ? size_bytes : 1);
    }
    if (!device_check(device, status, "allocate GPU memory", err)) {
        size_t free_bytes, total_bytes;
        if (cudaMemGetInfo(&free_bytes, &total_bytes) == cudaSuccess &&
            (status == cudaErrorMemoryAllocation || size_bytes > free_bytes))
            error_set(err, FP8D_OUT_OF_MEMORY, "%s of GPU memory are needed, and %s are free",
                      size_spell(size_bytes).text, size_spell(free_bytes).text);
        return NULL;
    }
    status = cudaMemsetAsync(memory, 0, size_bytes, device->service);
    if (!service_finish(device, status, "zero GPU memory", err)) {
        memory_free(backend, memory);
        return NULL;
    }
    return memory;
}

/* A handle opens every block that its allocation touches. So this one takes whole blocks, and all
 * of them are zeroed. A size too large to round up is too large to allocate. */
static void *memory_share(struct backend *backend, size_t size_bytes,
                          uint8_t handle[SHARE_HANDLE_BYTES], fp8d_error *err)
{
    size_t last_byte = (size_bytes ? size_bytes - 1 : 0) | (BLOCK_BYTES - 1);
    void *memory = memory_alloc(backend, last_byte < SIZE_MAX ? last_byte + 1 : size_bytes, err);
    cudaIpcMemHandle_t exported = {0};
    if (!memory || !device_check(device_of(backend), cudaIpcGetMemHandle(&exported, memory),
                                 "share GPU memory", err)) {
        memory_free(backend, memory);
        return NULL;
    }
    memcpy(handle, &exported, sizeof exported);
    return memory;
}

/* These two run on any thread, and so leave it to the next other call to find the GPU broken. */
static bool memory_pin(struct backend *backend, void *memory, size_t size_bytes, fp8d_error *err)
{
    cudaError_t status = cudaSetDevice(device_of(backend)->index);
    if (status == cudaSuccess)
        status = cudaHostRegister(memory, size_bytes, cudaHostRegisterDefault);
    if (status == cudaSuccess)
        return true;
    cudaGetLastError();
    return fail(err, status == cudaErrorMemoryAllocation ? FP8D_OUT_OF_MEMORY : FP8D_SERVER_FAULT,
                "cannot pin %s of host memory: %s", size_spell(size_bytes).text,
                cudaGetErrorString(status));
}

static void memory_unpin(struct backend *backend, void *memory)
{
    /* Inside the driver, it would hold up every other thread too. */
    while (memory && cuda_collectives.is_stalled(backend))
        usleep(1000);
    if (memory && (cudaSetDevice(device_of(backend)->index) != cudaSuccess ||
                   cudaHostUnregister(memory) != cudaSuccess))
        cudaGetLastError();
}

static void device_destroy(struct backend *backend)
{
    struct device *device = device_of(backend);
    if (!device)
        return;
    communicators_await_end();
    memory_free(backend, device->betas);
    if (device->blas)
        cublasLtDestroy(device->blas);
    if (device->service)
        cudaStreamDestroy(device->service);
    free(device);
}

/* Says in plain words why this machine cannot run the back end, if it cannot. */
static bool device_find(int index, struct cudaDeviceProp *properties, fp8d_error *err)
{
    int driver = 0, count = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return fail(err, FP8D_SERVER_FAULT, "no NVIDIA driver is installed");

    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return fail(err, FP8D_SERVER_FAULT,
                    "the NVIDIA driver supports CUDA %d.%d, and this build needs CUDA %d",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorNoDevice)
        return fail(err, FP8D_SERVER_FAULT, "the NVIDIA driver finds no GPU");
    if (status == cudaSuccess && (index < 0 || index >= count))
        return fail(err, FP8D_BAD_REQUEST,
                    "there is no GPU %d: the driver finds %d, counted from 0", index, count);
    if (status == cudaSuccess)
        status = cudaGetDeviceProperties(properties, index);
    if (status != cudaSuccess)
        return fail(err, FP8D_SERVER_FAULT, "cannot start CUDA: %s", cudaGetErrorString(status));

    if (properties->major * 10 + properties->minor < FIRST_FP8_CAPABILITY)
        return fail(err, FP8D_SERVER_FAULT,
                    "GPU %d, %s, has no fp8: its compute capability is %d.%d, and fp8 needs 8.9",
                    index, properties->name, properties->major, properties->minor);
    return true;
}

static bool device_start(struct device *device, fp8d_error *err)
{
    if (!device_select(device, err) ||
        !device_check(device, cudaStreamCreateWithFlags(&device->service, cudaStreamNonBlocking),
                      "create a stream", err) ||
        !device_check_blas(device, cublasLtCreate(&device->blas), "start cuBLASLt", err))
        return false;

    device->launches_early = launch_can_be_early();
    device->splits_memory = launch_can_split_memory();
    device->has_small_products = small_products_enable();
    const struct betas betas = {.zero = 0.0F, .one = 1.0F};
    device->betas = memory_alloc(&device->backend, sizeof betas, err);
    return device->betas && service_finish(device,
                                           cudaMemcpyAsync(device->betas, &betas, sizeof betas,
                                                           cudaMemcpyHostToDevice, device->service),
                                           "copy to the GPU", err);
}

struct backend *fp8d_cuda_open(const struct backend_options *options, fp8d_error *err)
{
    if (options->for_groups)
        nccl_set_environment();
    struct cudaDeviceProp properties;
    if (!device_find(options->device, &properties, err))
        return NULL;
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        error_set(err, FP8D_OUT_OF_MEMORY, "no host memory for the CUDA back end");
        return NULL;
    }

    device->index = options->device;
    device->multiprocessors = properties.multiProcessorCount;
    device->max_pitch_bytes = properties.memPitch;
    device->no_graphs = options->no_graphs;
    device->backend = (struct backend){
        .name = "cuda",
        .has_fine_scales = matmul_has_fine_scales(&properties),
        .collectives = &cuda_collectives,
        .destroy = device_destroy,
        .alloc = memory_alloc,
        .free = memory_free,
        .share = memory_share,
        .pin = memory_pin,
        .unpin = memory_unpin,
        .stream_create = stream_create,
        .stream_destroy = stream_destroy,
        .upload = stream_upload,
        .download = stream_download,
        .fill = stream_fill,
        .stream_finish = stream_finish,
        .event_create = event_create,
        .event_destroy = event_destroy,
        .event_record = event_record,
        .event_await = event_await,
        .event_poll = event_poll,
        .workspace_bytes = program_workspace_bytes,
        .program_create = program_create,
        .program_destroy = program_destroy,
        .program_run = program_run,
    };
    snprintf(device->backend.device, sizeof device->backend.device, "%.127s", properties.name);
    memcpy(device->backend.device_uuid, &properties.uuid, DEVICE_UUID_BYTES);

    if (!device_start(device, err)) {
        device_destroy(&device->backend);
        return NULL;
    }
    return &device->backend;
}
