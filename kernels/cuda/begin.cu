/* OP_BEGIN: one block. */
#include "kernels/cuda/grid.cuh"
#include "kernels/shared/rows.h"
#include "kernels/shared/scaling.h"

static __global__ void __launch_bounds__(BLOCK_THREADS)
    begin_kernel(const __grid_constant__ begin_op op)
{
    grid_await_turn();
    grid_admit_next();
    const int64_t live_rows = op.live_rows ? *op.live_rows : 0;
    for (int64_t i = threadIdx.x; i < op.cast_count; i += BLOCK_THREADS)
        op.casts[i].amax = 0;
    for (int64_t i = threadIdx.x; op.first && i < op.slot_count; i += BLOCK_THREADS)
        slot_clear_step(&op.slots[i]);

    /* The first fault is the least: its kind is in the low byte, below its row. */
    int64_t counted = live_rows, first_fault = INT64_MAX;
    double weight = double(live_rows);
    if (op.labels || op.given_weights || op.row_weights) {
        counted = 0;
        weight = 0.0;
#pragma unroll 4
        for (int64_t row = threadIdx.x; row < live_rows; row += BLOCK_THREADS) {
            row_verdict verdict = row_judge(&op, row);
            counted += verdict.weight > 0.0F;
            weight += verdict.weight;
            if (verdict.fault != FAULT_NONE)
                first_fault = least()(first_fault, row << 8 | verdict.fault);
            if (op.row_weights)
                op.row_weights[row] = verdict.weight;
        }
        counted = block_reduce(counted, plus());
        weight = block_reduce(weight, plus());
        if (__syncthreads_or(first_fault != INT64_MAX))
            first_fault = block_reduce(first_fault, least());
    }
    if (threadIdx.x == 0)
        begin_settle(&op, counted, weight,
                     {first_fault == INT64_MAX ? FAULT_NONE : fault_kind(first_fault & 0xff),
                      uint32_t(first_fault >> 8)});
}

cudaError_t begin_launch(const begin_op *op, const launch *launch)
{
    return grid_launch(launch, 1, 1, begin_kernel, *op);
}

/* It is the code's architecture that counts: a newer GPU may be running code for an older one,
 * in which grid_await_turn() is empty. Graphs can hold early launches from CUDA 12.3 on. */
bool launch_can_be_early(void)
{
    int driver = 0;
    cudaFuncAttributes code;
    return CUDART_VERSION >= 12030 && cudaDriverGetVersion(&driver) == cudaSuccess &&
           driver >= 12030 && cudaFuncGetAttributes(&code, begin_kernel) == cudaSuccess &&
           code.ptxVersion >= 90;
}

bool launch_can_split_memory(void)
{
    int driver = 0;
    return CUDART_VERSION >= 12050 && cudaDriverGetVersion(&driver) == cudaSuccess &&
           driver >= 12050;
}
