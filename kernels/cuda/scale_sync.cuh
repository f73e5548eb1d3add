/* What OP_SCALE_SYNC does to slots, in its own kernel or at the end of OP_DECIDE's. */
#ifndef KERNELS_CUDA_SCALE_SYNC_CUH
#define KERNELS_CUDA_SCALE_SYNC_CUH

#include "kernels/cuda/grid.cuh"
#include "kernels/shared/census.h"

/* One warp. The window shifts in place, by stretches from its oldest end. */
DEVICE void slot_roll(slot *slot)
{
    constexpr int AT_ONCE = 8, STRETCH = AT_ONCE * WARP_THREADS;
    const int lane = threadIdx.x % WARP_THREADS, count = min(slot->count + 1, slot->history);
    const float newest = __uint_as_float(slot->pending);
    float largest = 0.0F;
#pragma unroll 1
    for (int first = (count - 1) / STRETCH * STRETCH + lane; first >= 0; first -= STRETCH) {
        float amaxes[AT_ONCE];
#pragma unroll
        for (int i = 0, age = first; i < AT_ONCE; i++, age += WARP_THREADS)
            amaxes[i] = age == 0 ? newest : age < count ? slot->window[age - 1] : 0.0F;
        __syncwarp();
#pragma unroll
        for (int i = 0, age = first; i < AT_ONCE; i++, age += WARP_THREADS) {
            largest = fmaxf(largest, amaxes[i]);
            if (age < count)
                slot->window[age] = amaxes[i];
        }
    }
    largest = warp_reduce(largest, greatest());
    if (lane == 0) {
        slot->count = count;
        slot->scale = slot_next_scale(slot, largest);
    }
}

/* All threads of a block, for up to as many slots. */
DEVICE void slots_sync(const update_op &op, int64_t first, int64_t end)
{
    if (first >= end || op.tally->fault.kind != FAULT_NONE)
        return;
    if (first + threadIdx.x < end)
        census_file(&op, first + threadIdx.x);
    __syncthreads();
    for (int64_t i = first + threadIdx.x / WARP_THREADS; i < end; i += BLOCK_WARPS) {
        if (slot_rolls(&op.slots[i]))
            slot_roll(&op.slots[i]);
    }
}

#endif
