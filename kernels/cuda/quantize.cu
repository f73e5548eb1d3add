/* OP_QUANTIZE. Both passes are one kernel. The first has a block for each tile. The second has no
 * more than the GPU holds at once, because most often it finds nothing to cast. */
#include "kernels/cuda/census.cuh"
#include "kernels/cuda/pointwise.cuh"

static __host__ __device__ __forceinline__ bool has_second_pass(const quantize_op &op)
{
    return op.purpose != QUANTIZE_AGAIN || op.column_sums;
}

/* What one launch does. */
struct pass {
    bool first;
    /* Each starts where the work before it ended, with what is still in the cache. */
    bool backwards;
    bool beside_begin; /* it needs nothing of the OP_BEGIN before it until it has an amax */
    /* A small product can fetch its weights meanwhile. cuBLASLt is not let in, since it makes no
     * promise to wait for its turn before it reads the scale that a second pass writes. */
    bool admits_at_once;
    /* Each block has the second cache fetch its share of a later band of rows, as one run. */
    int64_t rows_ahead;
    unsigned share_bytes; /* zero: it does not */
    float *partials;
    int64_t bands;   /* of those, for a second pass to add up */
    unsigned spared; /* its first blocks, which only cast, if there is room for others to add */
};

DEVICE void band_prefetch(const source &source, const pass &pass, position origin,
                          int64_t live_rows)
{
    const int64_t row = origin.row + pass.rows_ahead;
    const uint16_t *band = static_cast<const uint16_t *>(source.data) + row * source.stride;
    if (row >= 0 && row + TILE_ROWS <= live_rows)
        cache_prefetch(reinterpret_cast<const char *>(band) +
                           origin.col / TILE_COLS * pass.share_bytes,
                       pass.share_bytes);
}

/* A lone warp takes some 25 ns over a branch, and a small tensor's cast has dozens. This tells the
 * compiler what the choice of the variant has settled. */
template <typename Variant> DEVICE quantize_op op_as_known(quantize_op op)
{
    if constexpr (Variant::STEP) {
        op.purpose = QUANTIZE_STEP;
        op.dtype = op.dtype == FP8D_E4M3 ? FP8D_E4M3 : FP8D_E5M2;
        __builtin_assume(op.slot != nullptr);
        __builtin_assume(op.tally != nullptr);
        __builtin_assume(op.live_rows != nullptr);
    }
    return op;
}

/* Does all that is left of a second pass if it need not cast, and returns whether it must. */
template <typename Variant>
DEVICE bool second_pass_begin(const quantize_op &op, const pass &pass, tile_sums *shared)
{
    const bool again = quantize_casts_again(&op);
    /* The last block is the least likely to have columns to sum as well. Two of its warps work side
     * by side. */
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == BLOCK_THREADS - 1)
        quantize_settle(&op);
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == BLOCK_THREADS - 1 - WARP_THREADS)
        census_add(&op);
    pointwise_finish<Variant>(pass.partials, pass.bands, shared, op, pass.spared);
    return again && (op.plain || op.transposed);
}

DEVICE counting counting_of(const quantize_op &op, bool first_pass)
{
    if (!census_is_taken(&op))
        return {};
    return {op.slot, first_pass,
            first_pass ? census_is_due(op.slot) : census_is_due_again(op.slot, op.cast->amax)};
}

template <typename Variant>
static __global__ void __launch_bounds__(BLOCK_THREADS, Variant::RESIDENT_BLOCKS)
    quantize_kernel(const __grid_constant__ quantize_op given, const __grid_constant__ pass pass)
{
    __shared__ staged_tile staged;
    __shared__ tile_sums sums;
    __shared__ block_amax largest;
    const quantize_op op = op_as_known<Variant>(given);
    const bool first_pass = pass.first;
    if (pass.admits_at_once)
        grid_admit_next();
    if (!pass.beside_begin)
        grid_await_turn();
    if (first_pass && has_second_pass(op))
        grid_admit_next();
    if (!first_pass && !second_pass_begin<Variant>(op, pass, &sums))
        return;

    const int64_t live_rows = op.live_rows ? *op.live_rows : op.rows;
    const float scale = first_pass ? quantize_first_scale(&op) : quantize_fitted_scale(&op);
    const counting counting = counting_of(op, first_pass);
    const unsigned tiles = unsigned(tile_count(op.rows, op.cols));
    for (unsigned i = blockIdx.x; i < tiles; i += gridDim.x) {
        position origin = tile_origin(pass.backwards ? tiles - 1 - i : i, op.cols);
        if (Variant::PREFETCHES && pass.share_bytes && threadIdx.x == 0)
            band_prefetch(op.source, pass, origin, live_rows);
        tile_target target = {op.plain, op.transposed, op.rows, op.cols, origin, &staged};
        patch patch = patch_of_thread(origin, live_rows, op.live_cols);
        patch_values values;
        patch_compute<Variant>(values, op, patch, first_pass, &sums);

        float amax = 0.0F;
        patch_each([&](int r, int c) { amax = amax_include(amax, values[r][c]); });
        damage_count(counting, op.dtype, scale, amax,
                     [&](auto visit) { patch_each([&](int r, int c) { visit(values[r][c]); }); });
        if (op.dtype == FP8D_BF16)
            patch_write_bf16(op.plain, values, op, patch);
        else if (scale != 0.0F && op.dtype == FP8D_E4M3)
            patch_write_fp8<FP8D_E4M3>(values, scale, target, patch);
        else if (scale != 0.0F)
            patch_write_fp8<FP8D_E5M2>(values, scale, target, patch);
        if (first_pass) {
            largest.add(amax);
            patch_record<Variant>(values, op, patch, &sums);
        }

        __syncthreads();
        if (scale != 0.0F)
            tile_write_staged(target);
        if (first_pass) {
            if (pass.beside_begin)
                grid_await_turn();
            if (op.purpose != QUANTIZE_AGAIN)
                largest.publish(&op.cast->amax);
            tile_sums_publish<Variant>(pass.partials, &sums, op, origin);
            return;
        }
        __syncthreads();
    }
}

/* These two follow a kernel of our own, which goes backwards itself. */
static bool starts_forwards(const quantize_op &op)
{
    return op.function == POINTWISE_MSE_GRAD || op.function == POINTWISE_NORMALIZE_GRAD;
}

template <typename Variant> static pass first_pass_of(const quantize_op &op, const launch *launch)
{
    pass first = {};
    first.first = true;
    first.partials = static_cast<float *>(launch->workspace);
    first.backwards = !starts_forwards(op);
    first.beside_begin = Variant::STEP && op.function == POINTWISE_COPY && launch->follows_begin;
    if (Variant::PREFETCHES && op.source.stride == op.cols) {
        const int64_t across = divide_up(op.cols, TILE_COLS);
        first.rows_ahead = -divide_up(2 * launch->multiprocessors, across) * TILE_ROWS;
        first.share_bytes = unsigned(TILE_ROWS * op.cols / across / 8 * 8 * sizeof(uint16_t));
    }
    return first;
}

template <typename Variant>
static cudaError_t second_pass_launch(Variant, const quantize_op *op, int64_t bands,
                                      const launch *launch)
{
    pass second = {};
    second.backwards = starts_forwards(*op);
    second.partials = static_cast<float *>(launch->workspace);
    second.bands = bands;
    second.admits_at_once = !launch->precedes_library;
    const bool seldom = op->seldom_twice || op->dtype == FP8D_BF16;
    const int64_t tiles = tile_count(op->rows, op->cols);
    const int64_t adders = op->column_sums ? divide_up(op->cols, WARP_THREADS) : 0;
    second.spared = tiles + adders < launch->multiprocessors ? unsigned(tiles) : 0;
    return grid_launch(launch, tiles + (second.spared ? adders : 0) + 1,
                       launch->multiprocessors * (seldom ? 1 : Variant::RESIDENT_BLOCKS),
                       quantize_kernel<Variant>, *op, second);
}

cudaError_t quantize_finish_launch(const quantize_op *op, int64_t bands, const launch *launch)
{
    return lean_variant_launch(
        *op, [&](auto chosen) { return second_pass_launch(chosen, op, bands, launch); });
}

/* MAX_BLOCKS tiles would not fit in any GPU's memory. */
cudaError_t quantize_launch(const quantize_op *op, const launch *launch)
{
    cudaError_t status = lean_variant_launch(*op, [&](auto chosen) {
        using Variant = decltype(chosen);
        return grid_launch(launch, tile_count(op->rows, op->cols), MAX_BLOCKS,
                           quantize_kernel<Variant>, *op, first_pass_of<Variant>(*op, launch));
    });
    if (status != cudaSuccess || !has_second_pass(*op))
        return status;
    return quantize_finish_launch(op, band_count(op->rows), launch);
}

size_t quantize_workspace_bytes(const quantize_op *op)
{
    return pointwise_workspace_bytes(*op);
}
