/* OP_ADAM: one launch, with a block for each tile of each parameter. */
#include "kernels/cuda/census.cuh"
#include "kernels/cuda/run.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/shared/optimizer.h"

constexpr int RESIDENT_BLOCKS = 2;           /* on each multiprocessor */
constexpr int RUNS_ACROSS = TILE_COLS / RUN; /* a patch is one run wide */
constexpr int ROWS_AT_ONCE = BLOCK_THREADS / RUNS_ACROSS * PATCH_ROWS;
constexpr int FLAT_STRIDE = BLOCK_THREADS * RUN;
constexpr int STRETCH = PATCH_ROWS * FLAT_STRIDE; /* the elements that a block loads at once */

/* What a block needs of its row of the table. A copy, because the compiler has to assume that any
 * store may change the table itself. */
struct tensors {
    float *value, *gradient, *mean, *variance, *max_variance;
    adam_factors factors;
};

/* Updates the runs at `first`, `first + stride` and so on, and gives their new values. All loads
 * are under way before the first is needed. A state that is a little too large for the second cache
 * would miss it every time; this way half of it stays there from step to step. */
template <bool AMSGRAD, int COUNT, int WIDTH>
DEVICE void runs_update(run<WIDTH> *value, const tensors &t, int64_t first, int64_t stride)
{
    run<WIDTH> gradient[COUNT], mean[COUNT], variance[COUNT], max_variance[COUNT];
#pragma unroll
    for (int r = 0; r < COUNT; r++) {
        value[r] = run_load<WIDTH>(t.value + first + r * stride);
        gradient[r] = run_load_passing<WIDTH>(t.gradient + first + r * stride);
        mean[r] = run_load<WIDTH>(t.mean + first + r * stride);
        variance[r] = run_load_passing<WIDTH>(t.variance + first + r * stride);
        if constexpr (AMSGRAD)
            max_variance[r] = run_load<WIDTH>(t.max_variance + first + r * stride);
    }
#pragma unroll
    for (int r = 0; r < COUNT; r++) {
#pragma unroll
        for (int c = 0; c < WIDTH; c++)
            adam_update(&t.factors, gradient[r].at[c], &value[r].at[c], &mean[r].at[c],
                        &variance[r].at[c], AMSGRAD ? &max_variance[r].at[c] : nullptr);
        run_store(t.value + first + r * stride, value[r]);
        run_store(t.mean + first + r * stride, mean[r]);
        run_store_passing(t.variance + first + r * stride, variance[r]);
        if constexpr (AMSGRAD)
            run_store(t.max_variance + first + r * stride, max_variance[r]);
    }
}

/* With amsgrad's fifth tensor, a thread has the registers for half as many runs at a time. */
template <bool AMSGRAD>
DEVICE void patch_update(run<RUN> (&value)[PATCH_ROWS], const tensors &t, int64_t first,
                         int64_t stride)
{
    constexpr int AT_ONCE = AMSGRAD ? PATCH_ROWS / 2 : PATCH_ROWS;
#pragma unroll
    for (int r = 0; r < PATCH_ROWS; r += AT_ONCE)
        runs_update<AMSGRAD, AT_ONCE>(&value[r], t, first + r * stride, stride);
}

/* A tile of a matrix with an e4m3 copy: this is also the first pass of its quantize. */
template <bool AMSGRAD>
DEVICE void matrix_tile_update(const parameter *parameter, const tensors &t, int64_t tile,
                               staged_tile *staged)
{
    const float scale = slot_prediction(parameter->slot);
    const counting counting = {parameter->slot, true, census_is_due(parameter->slot)};
    const int64_t rows = parameter->rows, cols = parameter->cols;
    const tile_target target = {
        parameter->plain, parameter->transposed, rows, cols, tile_origin(tile, cols), staged};
    const unsigned col = threadIdx.x % RUNS_ACROSS * RUN;
    float amax = 0.0F;

#pragma unroll 1
    for (unsigned row = threadIdx.x / RUNS_ACROSS * PATCH_ROWS; row < TILE_ROWS;
         row += ROWS_AT_ONCE) {
        position at = {target.origin.row + row, target.origin.col + col};
        if (at.row >= rows || at.col >= cols)
            break;
        run<RUN> value[PATCH_ROWS];
        patch_update<AMSGRAD>(value, t, at.row * cols + at.col, cols);
        packet<1> packed[PATCH_ROWS];
#pragma unroll
        for (int r = 0; r < PATCH_ROWS; r++) {
            packed[r] = pack_fp8<FP8D_E4M3>(value[r].at, scale);
#pragma unroll
            for (int c = 0; c < RUN; c++)
                amax = amax_include(amax, value[r].at[c]);
        }
        if (scale != 0.0F)
            patch_write(target, row, col, packed);
        damage_count(counting, FP8D_E4M3, scale, amax, [&](auto visit) {
#pragma unroll
            for (int i = 0; i < PATCH_ROWS * RUN; i++)
                visit(value[i / RUN].at[i % RUN]);
        });
    }
    __shared__ block_amax largest;
    largest.add(amax);
    __syncthreads();
    if (scale != 0.0F)
        tile_write_staged(target);
    largest.publish(&parameter->cast->amax);
}

/* A tile of any other parameter: consecutive elements, as many as are left. They go by stretches,
 * then by runs, and the last three at most go singly. */
template <bool AMSGRAD>
DEVICE void flat_tile_update(const parameter *parameter, const tensors &t, int64_t tile)
{
    const int64_t end = least()((tile + 1) * TILE_ELEMENTS, parameter->count);
    __nv_bfloat16 *copy =
        parameter->dtype == FP8D_BF16 ? static_cast<__nv_bfloat16 *>(parameter->plain) : nullptr;

    int64_t start = tile * TILE_ELEMENTS;
#pragma unroll 1
    for (; start + STRETCH <= end; start += STRETCH) {
        int64_t first = start + threadIdx.x * RUN;
        run<RUN> value[PATCH_ROWS];
        patch_update<AMSGRAD>(value, t, first, FLAT_STRIDE);
#pragma unroll
        for (int r = 0; r < PATCH_ROWS; r++) {
            if (copy)
                packet_store(copy + first + r * FLAT_STRIDE, pack_bf16(value[r].at));
        }
    }
#pragma unroll 1
    for (int64_t first = start + threadIdx.x * RUN; first + RUN <= end; first += FLAT_STRIDE) {
        run<RUN> value;
        runs_update<AMSGRAD, 1>(&value, t, first, 0);
        if (copy)
            packet_store(copy + first, pack_bf16(value.at));
    }
    const int64_t single = end / RUN * RUN + threadIdx.x;
    if (single < end) {
        run<1> value;
        runs_update<AMSGRAD, 1>(&value, t, single, 0);
        if (copy)
            copy[single] = __float2bfloat16_rn(value.at[0]);
    }
}

template <bool AMSGRAD>
DEVICE void tile_update(const parameter *parameter, const tensors &t, int64_t tile,
                        staged_tile *staged)
{
    if (parameter->dtype == FP8D_E4M3)
        matrix_tile_update<AMSGRAD>(parameter, t, tile - parameter->first_tile, staged);
    else
        flat_tile_update<AMSGRAD>(parameter, t, tile - parameter->first_tile);
}

/* Reads a field of the table past the first cache, which must keep nothing from before the turn. */
template <typename Field> DEVICE Field field_peek(const Field &field)
{
    return *static_cast<const volatile Field *>(&field);
}

/* Has the second cache fetch the first stretch of a flat tile, so that memory is not idle while
 * OP_DECIDE works. This may come before the kernel's turn: no kernel writes the fields that it
 * reads, and that cache is never stale. One thread. */
DEVICE void tile_prefetch(const parameter &p, int64_t tile)
{
    const int64_t first = (tile - field_peek(p.first_tile)) * TILE_ELEMENTS;
    const int64_t count = least()(field_peek(p.count) - first, int64_t(STRETCH)) / RUN * RUN;
    const float *const sources[] = {field_peek(p.value), field_peek(p.gradient), field_peek(p.mean),
                                    field_peek(p.variance)};
    if (field_peek(p.dtype) == FP8D_E4M3 || count <= 0)
        return;
#pragma unroll
    for (const float *source : sources)
        cache_prefetch(source + first, unsigned(count * sizeof(float)));
}

/* The first `early_blocks` are those that find room on the GPU before their turn. */
static __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    adam_kernel(const __grid_constant__ update_op op, unsigned early_blocks)
{
    __shared__ staged_tile staged;
    const parameter *parameter = &op.parameters[field_peek(op.tile_parameters[blockIdx.x])];
    if (blockIdx.x < early_blocks && threadIdx.x == 0)
        tile_prefetch(*parameter, blockIdx.x);
    grid_await_turn();
    grid_admit_next();

    const tensors t = {parameter->value,    parameter->gradient,     parameter->mean,
                       parameter->variance, parameter->max_variance, parameter->factors};
    if (!parameter->updating || parameter_has_unit_rows(&op, parameter - op.parameters))
        return;
    if (t.max_variance)
        tile_update<true>(parameter, t, blockIdx.x, &staged);
    else
        tile_update<false>(parameter, t, blockIdx.x, &staged);
}

cudaError_t adam_launch(const update_op *op, const launch *launch)
{
    if (op->tile_count == 0)
        return cudaSuccess;
    if (op->tile_count > MAX_BLOCKS) /* far beyond any GPU's memory */
        return cudaErrorInvalidValue;
    unsigned early_blocks = launch->early ? launch->multiprocessors * RESIDENT_BLOCKS : 0;
    return grid_launch(launch, op->tile_count, MAX_BLOCKS, adam_kernel, *op, early_blocks);
}
