/* A program's operations, and how they become launches: which share a kernel, and which run side by
 * side. */
#ifndef KERNELS_CUDA_OP_LIST_H
#define KERNELS_CUDA_OP_LIST_H

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/stream.h"

struct op_list {
    struct stream *stream;
    void *workspace, *side_workspace;
    struct op *ops;
    struct matmul *matmuls; /* one for each operation, and used by cuBLASLt's products */
    size_t count;
    bool in_line;      /* only small products were set aside, and they have been deferred instead */
    bool splits_alike; /* all its products are small, and fit in SMALL_SHARED_PERCENT */
    struct communicator *communicator; /* of its collectives, if it has any */
};

/* Copies `ops` into a zeroed list. Call op_list_fini whether or not it succeeds. */
bool op_list_init(struct op_list *list, struct stream *stream, const struct op *ops, size_t count,
                  void *workspace, fp8d_error *err);
void op_list_fini(struct op_list *list);

/* Queues them all, on a stream that may be capturing. */
bool op_list_launch(const struct op_list *list, fp8d_error *err);

#endif
