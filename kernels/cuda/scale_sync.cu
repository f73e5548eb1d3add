/* OP_SCALE_SYNC: one launch. */
#include "kernels/cuda/scale_sync.cuh"

static __global__ void __launch_bounds__(BLOCK_THREADS)
    scale_sync_kernel(const __grid_constant__ update_op op)
{
    grid_admit_next(); /* Adam, to prefetch */
    grid_await_turn();
    slots_sync(op, int64_t(blockIdx.x) * BLOCK_SLOTS);
}

/* MAX_BLOCKS times as many slots would not fit in any GPU's memory. */
cudaError_t scale_sync_launch(const update_op *op, const launch *launch)
{
    if (op->slot_count == 0)
        return cudaSuccess;
    return grid_launch(launch, divide_up(op->slot_count, BLOCK_SLOTS), MAX_BLOCKS,
                       scale_sync_kernel, *op);
}
