/* An fp8 OP_MATMUL so small that its time is all waiting. Unlike cuBLASLt's kernel it starts before
 * its turn and fetches the weights then, and it makes the first pass of the quantize that follows
 * it while it has the result in registers. A block computes one piece, and each thread then
 * finishes one run of a row. */
#include "kernels/cuda/census.cuh"
#include "kernels/cuda/pieces.cuh"
#include "kernels/cuda/variant.cuh"

#include <algorithm>

constexpr int RESIDENT_BLOCKS = 4;
constexpr int RUNS_ACROSS = PIECE_COLS / PATCH_COLS;
static_assert(PIECE_ROWS * RUNS_ACROSS == BLOCK_THREADS, "one run for each thread");

/* Beyond this, cuBLASLt's larger pieces save more of the cache's bandwidth than this saves time. */
constexpr int64_t MOST_MULTIPLICATIONS = int64_t(1) << 29;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
static __device__ bool is_compiled = true;
#else
static __device__ bool is_compiled = false;
#endif

/* What takes the slices' place once they have been multiplied. */
struct ending {
    float sums[WARPGROUPS][PIECE_ROWS][PIECE_COLS + 4];              /* padded, to miss no bank */
    alignas(16) uint8_t staged[PATCH_COLS][RUNS_ACROSS][PIECE_ROWS]; /* transposed */
    alignas(16) float columns[BLOCK_WARPS][PIECE_COLS];
    block_amax largest;
};

/* Gives this thread's run of the product, unscaled. The warpgroups take turns along the sum. */
DEVICE void run_multiply(float (&values)[PATCH_COLS], slice<1> *slices, const piece_work &work)
{
    const int group = operands_await();
    piece_sums sums = {};
#pragma unroll 1
    for (int i = group; i * SLICE_DEPTH < work.inner; i += WARPGROUPS)
        slice_multiply(sums, slices[i].b[0], slices[i].a[0], work.a_is_e5m2);
    __syncthreads();

    ending *shared = reinterpret_cast<ending *>(slices);
#pragma unroll
    for (int i = 0; i < 16; i++)
        shared->sums[group][sum_row(i)][sum_col(i)] = sums[i];
    __syncthreads();
    const int row = threadIdx.x / RUNS_ACROSS, col = threadIdx.x % RUNS_ACROSS * PATCH_COLS;
#pragma unroll
    for (int c = 0; c < PATCH_COLS; c++)
        values[c] = shared->sums[0][row][col + c] + shared->sums[1][row][col + c];
}

/* ---- The cast ---- */

/* What a thread fetches for it while it waits for the operands. */
struct cast_inputs {
    packet<PATCH_COLS / 2> other;
    int64_t live_rows;
    float scale;
    counting counts;
};

template <typename Visit> DEVICE void run_each(Visit visit)
{
#pragma unroll
    for (int c = 0; c < PATCH_COLS; c++)
        visit(c);
}

DEVICE void run_apply(float (&values)[PATCH_COLS], const quantize_op &op, const cast_inputs &inputs)
{
    if (op.function == POINTWISE_ACTIVATE)
        with_activation(op.activation, [&](activation f) {
            run_each([&](int c) { values[c] = activation_value(f, values[c]); });
        });
    else if (op.function == POINTWISE_ACTIVATE_GRAD)
        with_activation(op.activation, [&](activation f) {
            run_each([&](int c) {
                values[c] *= activation_slope(f, bf16_of_pair(inputs.other.words[c / 2], c % 2));
            });
        });
}

/* A warp has four rows of each column. */
DEVICE void columns_sum_warp(ending *shared, float (&values)[PATCH_COLS])
{
    run_each([&](int c) { values[c] += __shfl_xor_sync(WHOLE_WARP, values[c], RUNS_ACROSS); });
    run_each([&](int c) { values[c] += __shfl_xor_sync(WHOLE_WARP, values[c], 2 * RUNS_ACROSS); });
    float *sums = shared->columns[threadIdx.x / WARP_THREADS];
    if (threadIdx.x % WARP_THREADS < RUNS_ACROSS)
        run_each([&](int c) { sums[threadIdx.x % RUNS_ACROSS * PATCH_COLS + c] = values[c]; });
}

/* Past a barrier. Different warps write the amax, the columns' sums and the transposed copy. */
DEVICE void piece_publish(const ending *shared, const quantize_op &op, bool casts, float *partials)
{
    const int rows = int(op.rows), cols = int(op.cols);
    const int within = threadIdx.x % PIECE_COLS, col = blockIdx.x * PIECE_COLS + within;
    const int quarter = threadIdx.x / PIECE_COLS, first_row = quarter % 2 * PAD_MULTIPLE;
    const int row = blockIdx.y * PIECE_ROWS + first_row;
    shared->largest.publish(&op.cast->amax);
    if (quarter == 1 && op.column_sums && col < cols) {
        float sum = 0.0F;
#pragma unroll
        for (int warp = 0; warp < BLOCK_WARPS; warp++)
            sum += shared->columns[warp][within];
        partials[blockIdx.y * cols + col] = sum;
    }
    if (quarter >= 2 && casts && op.transposed && col < cols && row < rows)
        packet_store(static_cast<uint8_t *>(op.transposed) + col * rows + row,
                     reinterpret_cast<const packet<4> &>(
                         shared->staged[within % PATCH_COLS][within / PATCH_COLS][first_row]));
}

/* `stored` is the product as it is in memory, where a second pass would read it. */
DEVICE void run_cast(ending *shared, const packet<PATCH_COLS / 2> &stored, const quantize_op &op,
                     const cast_inputs &inputs, int row, int col, float *partials)
{
    const int live = row < inputs.live_rows ? int(op.live_cols) - col : 0;
    float values[PATCH_COLS], amax = 0.0F;
    run_each([&](int c) { values[c] = bf16_of_pair(stored.words[c / 2], c % 2); });
    run_apply(values, op, inputs);
    run_each([&](int c) { values[c] = c < live ? values[c] : 0.0F; });
    run_each([&](int c) { amax = amax_include(amax, values[c]); });
    damage_count(inputs.counts, op.dtype, inputs.scale, amax,
                 [&](auto visit) { run_each([&](int c) { visit(values[c]); }); });
    shared->largest.add(amax);

    const bool casts = inputs.scale != 0.0F;
    const packet<PATCH_COLS / 4> packed = op.dtype == FP8D_E4M3
                                              ? pack_fp8<FP8D_E4M3>(values, inputs.scale)
                                              : pack_fp8<FP8D_E5M2>(values, inputs.scale);
    if (casts && op.plain && row < int(op.rows) && col < int(op.cols))
        packet_store(static_cast<uint8_t *>(op.plain) + row * int(op.cols) + col, packed);
    run_each([&](int c) {
        shared->staged[c][threadIdx.x % RUNS_ACROSS][threadIdx.x / RUNS_ACROSS] =
            uint8_t(packed.words[c / 4] >> c % 4 * 8);
    });
    if (op.column_sums)
        columns_sum_warp(shared, values);
    __syncthreads();
    piece_publish(shared, op, casts, partials);
}

/* ---- The kernel ---- */

DEVICE packet<PATCH_COLS / 2> run_fetch_if(bool exists, const uint16_t *first)
{
    const uint4 run = exists ? *reinterpret_cast<const uint4 *>(first) : uint4();
    return {{run.x, run.y, run.z, run.w}};
}

template <bool CASTS>
static __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)
    product_kernel(const __grid_constant__ piece_work work, product_turn turn,
                   const __grid_constant__ quantize_op cast, float *partials)
{
    extern __shared__ slice<1> slices[];
    operands_copy_start(slices, work, turn, blockIdx.y * PIECE_ROWS, blockIdx.x * PIECE_COLS);

    const int row = blockIdx.y * PIECE_ROWS + threadIdx.x / RUNS_ACROSS;
    const int col = blockIdx.x * PIECE_COLS + threadIdx.x % RUNS_ACROSS * PATCH_COLS;
    const bool inside = row < work.rows && col < work.cols;
    const float a_inverse = __ldcg(work.a_inverse), b_inverse = __ldcg(work.b_inverse);
    const packet<PATCH_COLS / 2> bias = run_fetch_if(inside && work.bias, work.bias + col);
    cast_inputs inputs = {};
    if constexpr (CASTS) {
        inputs.other =
            run_fetch_if(inside && cast.function == POINTWISE_ACTIVATE_GRAD,
                         static_cast<const uint16_t *>(cast.other.data) + row * work.cols + col);
        inputs.live_rows = *cast.live_rows;
        inputs.scale = slot_prediction(cast.slot);
        inputs.counts = {cast.slot, true, census_is_due(cast.slot)};
    }

    float values[PATCH_COLS];
    run_multiply(values, slices, work);
    run_each([&](int c) {
        values[c] = values[c] * (a_inverse * b_inverse) + bf16_of_pair(bias.words[c / 2], c % 2);
    });
    const packet<PATCH_COLS / 2> stored = pack_bf16(values);
    if (inside)
        packet_store(static_cast<uint16_t *>(work.out) + row * work.cols + col, stored);
    if constexpr (CASTS)
        run_cast(reinterpret_cast<ending *>(slices), stored, cast, inputs, row, col, partials);
}

bool small_products_enable(void)
{
    bool compiled = false;
    return cudaMemcpyFromSymbol(&compiled, is_compiled, sizeof compiled) == cudaSuccess &&
           compiled && kernel_make_room(product_kernel<true>, MOST_SLICES * sizeof(slice<1>)) &&
           kernel_make_room(product_kernel<false>, MOST_SLICES * sizeof(slice<1>)) &&
           small_gradients_enable();
}

/* With a short sum, writing the result takes longer than anything that this kernel saves. */
bool product_is_small(const matmul_op *op)
{
    const int64_t depth = divide_up(op->inner, 2 * SLICE_DEPTH) * 2 * SLICE_DEPTH;
    return op->a.dtype != FP8D_BF16 && op->a.granularity == GRANULARITY_TENSOR &&
           op->inner <= MOST_SLICES * SLICE_DEPTH &&
           op->rows <=
               MOST_MULTIPLICATIONS / depth / (divide_up(op->cols, PIECE_COLS) * PIECE_COLS);
}

static int shared_bytes_of(const matmul_op &op)
{
    return int(std::max(divide_up(op.inner, SLICE_DEPTH) * sizeof(slice<1>), sizeof(ending)));
}

bool small_product_fits_split(const matmul_op *op, int multiprocessors)
{
    constexpr int64_t SPLIT_BYTES = 132 << 10, RESERVED_BYTES = 1 << 10; /* for each block */
    const int64_t blocks = divide_up(op->cols, PIECE_COLS) * divide_up(op->rows, PIECE_ROWS);
    const int64_t resident = std::min<int64_t>(divide_up(blocks, multiprocessors), RESIDENT_BLOCKS);
    return resident * (shared_bytes_of(*op) + RESERVED_BYTES) <= SPLIT_BYTES;
}

bool small_product_absorbs(const matmul_op *product, const quantize_op *op)
{
    auto is_like_product = [&](const source &source) {
        return source_is_bare(source) && !source.factor && source.stride == product->cols;
    };
    auto is_operand = [&](const void *data) {
        return data == product->a.data || data == product->b.data;
    };
    const bool function_fits =
        op->function == POINTWISE_COPY || op->function == POINTWISE_ACTIVATE ||
        (op->function == POINTWISE_ACTIVATE_GRAD && is_like_product(op->other) &&
         op->other.data != product->epilogue.out);
    return function_fits && casts_for_step(*op) && !has_options(*op) &&
           op->granularity == GRANULARITY_TENSOR && product->epilogue.dtype == FP8D_BF16 &&
           op->source.data == product->epilogue.out && is_like_product(op->source) &&
           op->rows == product->rows && op->cols == product->cols && !is_operand(op->plain) &&
           !is_operand(op->transposed);
}

cudaError_t small_product_launch(const matmul_op *op, const quantize_op *absorbed,
                                 product_turn turn, const launch *launch)
{
    const dim3 blocks(unsigned(divide_up(op->cols, PIECE_COLS)),
                      unsigned(divide_up(op->rows, PIECE_ROWS)));
    struct launch roomy = *launch;
    roomy.shared_bytes = shared_bytes_of(*op);
    cudaError_t status = grid_launch_shaped(
        &roomy, blocks, absorbed ? product_kernel<true> : product_kernel<false>, work_of(*op), turn,
        absorbed ? *absorbed : quantize_op(), static_cast<float *>(launch->workspace));
    return status == cudaSuccess && absorbed ? quantize_finish_launch(absorbed, blocks.y, launch)
                                             : status;
}
