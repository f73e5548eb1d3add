/* The operations that are kernels of our own. Each function queues one and returns at once. */
#ifndef KERNELS_CUDA_LAUNCH_H
#define KERNELS_CUDA_LAUNCH_H

#include "kernels/kernels.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    RECASTS_AT_ONCE = 16,
    GRADIENTS_AT_ONCE = 4,
    SMALL_SHARED_PERCENT = 57, /* which Hopper rounds up to 132 KiB */
};

struct launch {
    cudaStream_t stream;
    int multiprocessors;
    bool early;            /* the GPU can start a kernel while the one before it drains */
    bool follows_begin;    /* that one is OP_BEGIN's */
    bool precedes_library; /* the next operation is cuBLASLt's */
    int shared_bytes;      /* for each block, beyond what its kernel declares */
    /* How much of a multiprocessor's own memory to make shared; the rest is its first cache. With
     * zero, the driver chooses. */
    int shared_percent;
    void *workspace;
    unsigned *arrivals; /* the stream's count of finished blocks; zero between kernels */
};

/* Whether the driver, the current GPU and the code that it runs all allow `early`. */
bool launch_can_be_early(void);
/* Whether the toolkit and the driver allow a `shared_percent`. */
bool launch_can_split_memory(void);

cudaError_t begin_launch(const struct begin_op *op, const struct launch *launch);
cudaError_t quantize_launch(const struct quantize_op *op, const struct launch *launch);
cudaError_t quantize_fine_launch(const struct quantize_op *op, const struct launch *launch);
/* Of up to RECASTS_AT_ONCE quantizes, each a QUANTIZE_UPDATE by tensor. */
cudaError_t recast_launch(const struct op *ops, size_t count, const struct launch *launch);
/* The second pass alone, after a first that left `bands` rows of partial sums. */
cudaError_t quantize_finish_launch(const struct quantize_op *op, int64_t bands,
                                   const struct launch *launch);
cudaError_t loss_launch(const struct loss_op *op, const struct launch *launch);
cudaError_t norm_launch(const struct norm_op *op, const struct launch *launch);
cudaError_t norm_grad_launch(const struct norm_op *op, const struct launch *launch);
cudaError_t standardize_launch(const struct standardize_op *op, const struct launch *launch);
cudaError_t compare_launch(const struct compare_op *op, const struct launch *launch);
/* The first decides if that takes no gradient. The second does what is left, if it follows that.
 * Whichever decides also does `sync`, which is NULL or one that they absorb. */
cudaError_t decide_ahead_launch(const struct update_op *op, const struct update_op *sync,
                                const struct launch *launch);
cudaError_t decide_launch(const struct update_op *op, const struct update_op *sync,
                          bool follows_ahead, const struct launch *launch);
bool decide_absorbs(const struct update_op *op, const struct update_op *sync);
cudaError_t vote_launch(const struct ballot_op *op, const struct launch *launch);
cudaError_t count_launch(const struct ballot_op *op, const struct launch *launch);
cudaError_t transpose_launch(const struct transpose_op *op, const struct launch *launch);
/* Adds one to a count in pinned host memory. */
cudaError_t tick_launch(uint32_t *count, cudaStream_t stream);
cudaError_t scale_sync_launch(const struct update_op *op, const struct launch *launch);
cudaError_t adam_launch(const struct update_op *op, const struct launch *launch);
cudaError_t push_launch(const struct bundle_op *op, const struct launch *launch);
cudaError_t fetch_launch(const struct bundle_op *op, const struct launch *launch);
cudaError_t coder_launch(const struct coder_op *op, const struct launch *launch);
/* The parts of OP_DECIDE and of OP_ADAM that are about `op->unit`. Each comes before the rest. */
cudaError_t unit_rows_project_launch(const struct update_op *op, const struct launch *launch);
cudaError_t unit_rows_adam_launch(const struct update_op *op, const struct launch *launch);

/* What a small product may read before the kernels ahead of it have ended. */
enum product_turn {
    PRODUCT_WAITS,
    PRODUCT_HAS_B,
    PRODUCT_HAS_BOTH, /* and it may write its result, which is f32 */
};

/* Readies the current GPU for them, and says if it can run them. The first calls the second. */
bool small_products_enable(void);
bool small_gradients_enable(void);
bool product_is_small(const struct matmul_op *op);
/* Whether SMALL_SHARED_PERCENT keeps none of its blocks waiting for room. */
bool small_product_fits_split(const struct matmul_op *op, int multiprocessors);
bool small_product_absorbs(const struct matmul_op *product, const struct quantize_op *next);
/* Of up to GRADIENTS_AT_ONCE whose results are f32, and which do not depend on each other. */
cudaError_t small_gradients_launch(const struct op *ops, size_t count, enum product_turn turn,
                                   const struct launch *launch);
/* Of one whose result is bf16. Also does the whole of `absorbed`, unless that is NULL. */
cudaError_t small_product_launch(const struct matmul_op *op, const struct quantize_op *absorbed,
                                 enum product_turn turn, const struct launch *launch);

size_t quantize_workspace_bytes(const struct quantize_op *op);
size_t quantize_fine_workspace_bytes(const struct quantize_op *op);
size_t loss_workspace_bytes(void);
size_t norm_grad_workspace_bytes(const struct norm_op *op);
size_t decide_workspace_bytes(void);
size_t vote_workspace_bytes(void);
size_t push_workspace_bytes(void);
size_t coder_workspace_bytes(const struct coder_op *op);

#ifdef __cplusplus
}
#endif

#endif
