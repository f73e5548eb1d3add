/* A column is summed in three stages: within a patch, over a tile's patches through shared memory,
 * and over the tiles through `partials`, which has a row for each row of tiles. A barrier lies
 * between the first two, and the last is in a later kernel. */
#ifndef KERNELS_CUDA_COLUMNS_CUH
#define KERNELS_CUDA_COLUMNS_CUH

#include "kernels/cuda/source.cuh"

struct alignas(16) patch_sums {
    float sums[PATCHES_DOWN][TILE_COLS];
};

static __host__ __device__ __forceinline__ int64_t band_count(int64_t rows)
{
    return divide_up(rows, TILE_ROWS);
}

static __host__ __device__ __forceinline__ int64_t column_partial_count(int64_t rows, int64_t cols)
{
    return band_count(rows) * cols;
}

DEVICE void columns_sum_patch(patch_sums *shared, const patch_values &values, const patch &patch)
{
#pragma unroll
    for (int c = 0; c < PATCH_COLS; c++)
        shared->sums[patch.row / PATCH_ROWS][patch.col + c] =
            (values[0][c] + values[1][c]) + (values[2][c] + values[3][c]);
}

DEVICE void columns_sum_tile(float *partials, const patch_sums *shared, int64_t cols,
                             position origin)
{
    int64_t col = origin.col + threadIdx.x;
    if (threadIdx.x >= TILE_COLS || col >= cols)
        return;
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < PATCHES_DOWN; i++)
        sum += shared->sums[i][threadIdx.x];
    partials[origin.row / TILE_ROWS * cols + col] = sum;
}

/* Where a matrix's column sums go, times `weight`. */
struct column_target {
    float *sums;
    int64_t bands, cols; /* of the partial sums */
    float weight;
    bool accumulate;
};

/* A block takes a warp's width of columns, and its warps share out the rows. The first `spared`
 * blocks are the last to be given any. */
DEVICE void columns_sum_all(const float *partials, patch_sums *shared, const column_target &target,
                            unsigned spared = 0)
{
    const unsigned warp = threadIdx.x / WARP_THREADS, lane = threadIdx.x % WARP_THREADS;
    const int64_t cols = target.cols;
    const unsigned first = blockIdx.x - spared + (blockIdx.x < spared ? gridDim.x : 0);
    for (int64_t group = first; group * WARP_THREADS < cols; group += gridDim.x) {
        int64_t col = group * WARP_THREADS + lane;
        float sum = 0.0F;
#pragma unroll 4
        for (int64_t row = warp; row < (col < cols ? target.bands : 0); row += BLOCK_WARPS)
            sum += partials[row * cols + col];
        shared->sums[warp][lane] = sum;
        __syncthreads();
        if (warp == 0 && col < cols) {
            for (int i = 1; i < BLOCK_WARPS; i++)
                sum += shared->sums[i][lane];
            target.sums[col] = (target.accumulate ? target.sums[col] : 0.0F) + target.weight * sum;
        }
        __syncthreads();
    }
}

#endif
