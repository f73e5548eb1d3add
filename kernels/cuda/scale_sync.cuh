/* What OP_SCALE_SYNC does to slots, in its own kernel or at the end of OP_DECIDE's. */
#ifndef KERNELS_CUDA_SCALE_SYNC_CUH
#define KERNELS_CUDA_SCALE_SYNC_CUH

#include "kernels/cuda/grid.cuh"
#include "kernels/shared/census.h"

/* Half a warp takes a slot, which is a thread for each amax of the usual window. */
constexpr int SLOT_THREADS = WARP_THREADS / 2, BLOCK_SLOTS = BLOCK_THREADS / SLOT_THREADS;

/* The window shifts in place, by stretches from its oldest end. */
DEVICE void slot_roll(slot *slot)
{
    constexpr int AT_ONCE = 8, STRETCH = AT_ONCE * SLOT_THREADS;
    const unsigned lanes = 0xffffU << (threadIdx.x & SLOT_THREADS);
    const int lane = threadIdx.x % SLOT_THREADS, count = min(slot->count + 1, slot->history);
    const float newest = __uint_as_float(slot->pending);
    float largest = 0.0F;
#pragma unroll 1
    for (int first = (count - 1) / STRETCH * STRETCH + lane; first >= 0; first -= STRETCH) {
        float amaxes[AT_ONCE];
#pragma unroll
        for (int i = 0, age = first; i < AT_ONCE; i++, age += SLOT_THREADS)
            amaxes[i] = age == 0 ? newest : age < count ? slot->window[age - 1] : 0.0F;
        __syncwarp(lanes);
#pragma unroll
        for (int i = 0, age = first; i < AT_ONCE; i++, age += SLOT_THREADS) {
            largest = fmaxf(largest, amaxes[i]);
            if (age < count)
                slot->window[age] = amaxes[i];
        }
    }
    largest = __uint_as_float(__reduce_max_sync(lanes, __float_as_uint(largest)));
    if (lane == 0) {
        slot->count = count;
        slot->scale = slot_next_scale(slot, largest);
    }
}

/* All threads of a block, for the BLOCK_SLOTS slots from `first` on, as far as there are any. */
DEVICE void slots_sync(const update_op &op, int64_t first)
{
    if (first >= op.slot_count || op.tally->fault.kind != FAULT_NONE)
        return;
    if (threadIdx.x < BLOCK_SLOTS && first + threadIdx.x < op.slot_count)
        census_file(&op, first + threadIdx.x);
    __syncthreads();
    const int64_t mine = first + threadIdx.x / SLOT_THREADS;
    if (mine < op.slot_count && slot_rolls(&op.slots[mine]))
        slot_roll(&op.slots[mine]);
}

#endif
