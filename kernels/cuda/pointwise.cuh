/* All of a quantize but its casts: the function, the addend, the bf16 copy, and the sums.
 *
 * For each tile of the first pass, all threads call patch_compute() and patch_record(), meet at a
 * barrier, call tile_sums_publish(), and meet again. All threads of a later kernel call
 * pointwise_finish(). Other passes call only patch_compute(). */
#ifndef KERNELS_CUDA_POINTWISE_CUH
#define KERNELS_CUDA_POINTWISE_CUH

#include "kernels/cuda/columns.cuh"
#include "kernels/cuda/functions.cuh"

/* In shared memory. */
struct tile_sums {
    patch_sums columns;
    float penalties[BLOCK_WARPS];
};

/* `partials` holds the columns' partial sums, and then a penalty for each tile. */
static inline size_t pointwise_workspace_bytes(const quantize_op &op)
{
    return size_t(column_partial_count(op.rows, op.cols) + tile_count(op.rows, op.cols)) *
           sizeof(float);
}

template <typename Variant> DEVICE bool variant_has_penalty(const quantize_op &op)
{
    return Variant::OPTIONS && Variant::function(op) == POINTWISE_ACTIVATE &&
           quantize_has_penalty(&op);
}

/* To an optional [op.rows, op.cols] matrix. */
DEVICE void patch_write_bf16(void *matrix, const patch_values &values, const quantize_op &op,
                             const patch &patch)
{
    if (!matrix || patch.at.row >= op.rows || patch.at.col >= op.cols)
        return;
    uint16_t *first = static_cast<uint16_t *>(matrix) + patch.at.row * op.cols + patch.at.col;
#pragma unroll
    for (int r = 0; r < PATCH_ROWS; r++)
        packet_store(first + r * op.cols, pack_bf16(values[r]));
}

DEVICE void penalty_sum_patch(tile_sums *shared, const patch_values &values,
                              const per_row<float> &weights)
{
    float sum = warp_reduce(patch_weighted_sum(values, weights), plus());
    if (threadIdx.x % WARP_THREADS == 0)
        shared->penalties[threadIdx.x / WARP_THREADS] = sum;
}

/* Gives the values to cast, with zeros in all padding. */
template <typename Variant>
DEVICE void patch_compute(patch_values &values, const quantize_op &op, const patch &patch,
                          bool first_pass, tile_sums *shared)
{
    const float *row_weights = Variant::OPTIONS ? op.row_weights : nullptr;
    const per_row<float> weights = row_entries(row_weights, patch, 1.0F);
    const bool adds = Variant::ADDS && op.addend.data;
    patch_bits addend_bits = {};
    if (adds && Variant::EARLY_ADDEND)
        patch_fetch<Variant::BARE>(addend_bits, op.addend, patch);

    patch_apply<Variant>(values, op, patch, weights);
    if (first_pass && variant_has_penalty<Variant>(op)) {
        patch_zero_padding(values, patch);
        penalty_sum_patch(shared, values, weights);
    }
    if (adds) {
        patch_values addend;
        if (!Variant::EARLY_ADDEND)
            patch_fetch<Variant::BARE>(addend_bits, op.addend, patch);
        patch_decode<Variant::BARE>(addend, addend_bits, op.addend);
        patch_each([&](int r, int c) { values[r][c] += addend[r][c]; });
    }
    patch_zero_padding(values, patch);
    if (row_weights)
        patch_zero_weightless(values, weights);
}

/* Writes `wide`, and starts the columns' sums. It takes the fewest registers after the casts. */
template <typename Variant>
DEVICE void patch_record(const patch_values &values, const quantize_op &op, const patch &patch,
                         tile_sums *shared)
{
    if (Variant::OPTIONS)
        patch_write_bf16(op.wide, values, op, patch);
    if (op.column_sums)
        columns_sum_patch(&shared->columns, values, patch);
}

/* For a tile that starts inside the matrix. */
template <typename Variant>
DEVICE void tile_sums_publish(float *partials, const tile_sums *shared, const quantize_op &op,
                              position origin)
{
    if (op.column_sums)
        columns_sum_tile(partials, &shared->columns, op.cols, origin);
    if (variant_has_penalty<Variant>(op) && threadIdx.x == BLOCK_THREADS - 1) {
        float sum = 0.0F;
#pragma unroll
        for (int warp = 0; warp < BLOCK_WARPS; warp++)
            sum += shared->penalties[warp];
        int64_t tile = tile_count(origin.row, op.cols) + origin.col / TILE_COLS;
        partials[column_partial_count(op.rows, op.cols) + tile] = sum;
    }
}

/* One block. */
DEVICE void penalty_sum_all(const float *partials, const quantize_op &op)
{
    const float *penalties = partials + column_partial_count(op.rows, op.cols);
    const int64_t tiles = tile_count(op.rows, op.cols);
    double sum = 0.0;
#pragma unroll 16
    for (int64_t tile = threadIdx.x; tile < tiles; tile += BLOCK_THREADS)
        sum += penalties[tile];
    sum = block_reduce(sum, plus());
    if (threadIdx.x == 0)
        op.tally->loss_sum += op.l1 * sum;
}

template <typename Variant>
DEVICE void pointwise_finish(const float *partials, int64_t bands, tile_sums *shared,
                             const quantize_op &op, unsigned spared = 0)
{
    if (op.column_sums)
        columns_sum_all(partials, &shared->columns,
                        {op.column_sums, bands, op.cols, batch_rows_of(op.tally), op.accumulate},
                        spared);
    if (variant_has_penalty<Variant>(op) && blockIdx.x == 0)
        penalty_sum_all(partials, op);
}

#endif
