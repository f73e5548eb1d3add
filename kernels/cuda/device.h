/* The CUDA back end's own state, and its errors. */
#ifndef KERNELS_CUDA_DEVICE_H
#define KERNELS_CUDA_DEVICE_H

#include "kernels/kernels.h"

#include <cublasLt.h>
#include <cuda_runtime_api.h>

/* cuBLASLt takes alpha and beta from the same side, so an alpha in device memory needs these. */
struct betas {
    alignas(16) float zero;
    alignas(16) float one;
};

struct device {
    struct backend backend; /* first, so that a pointer to either is a pointer to both */
    int index;
    int multiprocessors;
    size_t max_pitch_bytes; /* of a two-dimensional copy */
    bool no_graphs;
    bool has_small_products;
    bool launches_early, splits_memory; /* see struct launch */
    cudaStream_t service;               /* idle between calls: it holds no model's work */
    cublasLtHandle_t blas;
    struct betas *betas; /* device memory */
    struct communicator *communicators;
    struct deferred *deferred; /* memory that is yet to be freed */
};

static inline struct device *device_of(struct backend *backend)
{
    return (struct device *)backend;
}

/* Passes a success. Otherwise says "cannot <action>: <why>", leaves no error behind in the CUDA
 * runtime, and marks the back end broken if the error is one that lasts. */
bool device_check(struct device *device, cudaError_t status, const char *action, fp8d_error *err);
bool device_check_blas(struct device *device, cublasStatus_t status, const char *action,
                       fp8d_error *err);

/* CUDA keeps a current device for each thread, and any thread may be the caller. */
bool device_select(struct device *device, fp8d_error *err);

/* Freeing and unpinning wait for all kernels, also for one that waits for a rank which has gone. So
 * memory that is given back while a communicator is busy is freed by this: once none is, or
 * `anyway`. */
void device_free_deferred(struct device *device, bool anyway);
void device_release_pinned(struct backend *backend, void *memory);

/* The module's one export. NULL, and why, if there is no driver, no such GPU, or no fp8 on it. */
__attribute__((visibility("default"))) struct backend *
fp8d_cuda_open(const struct backend_options *options, fp8d_error *err);

#endif
