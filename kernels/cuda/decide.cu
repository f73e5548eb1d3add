/* OP_DECIDE. Each block scans its share of the gradients that need it, and the last to finish gives
 * the verdict; if none needs it, the first block does so at once. Then a thread readies each
 * parameter: in that same block if it has enough of them, and otherwise in a second launch. If the
 * slots are few, that block does the OP_SCALE_SYNC that follows too.
 *
 * While products that were set aside still run, one block can go ahead and do all of that for an
 * ordinary step. */
#include "kernels/cuda/scale_sync.cuh"
#include "kernels/shared/optimizer.h"

constexpr int64_t NO_ROW = INT64_MAX;

struct finding {
    double square_sum;
    int64_t first_bad; /* the row of the table with the first unusable gradient, or NO_ROW */
};

DEVICE finding finding_of_block(finding mine)
{
    return {block_reduce(mine.square_sum, plus()), block_reduce(mine.first_bad, least())};
}

/* The layout is of no account here, so a tile is a plain run, and a matrix's last may be empty.
 * Squares are taken in double: a usable gradient's may be beyond fp32 at either end. */
DEVICE void tile_scan(finding *mine, const update_op &op, int64_t row, int64_t tile)
{
    constexpr int LOADS = TILE_ELEMENTS / BLOCK_THREADS / 4;
    const parameter *parameter = &op.parameters[row];
    const int64_t start = (tile - parameter->first_tile) * TILE_ELEMENTS;
    const int64_t count = parameter->count - start;
    const float *gradient = parameter->gradient + start;
    float amax = 0.0F;
    auto include = [&](float value) {
        amax = amax_include(amax, value);
        mine->square_sum += double(value) * value;
    };

    if (count >= TILE_ELEMENTS) {
        float4 runs[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            runs[i] = reinterpret_cast<const float4 *>(gradient)[i * BLOCK_THREADS + threadIdx.x];
#pragma unroll
        for (const float4 &run : runs) {
            include(run.x);
            include(run.y);
            include(run.z);
            include(run.w);
        }
    } else {
#pragma unroll 8
        for (int64_t i = threadIdx.x; i < count; i += BLOCK_THREADS)
            include(gradient[i]);
    }
    if (!gradient_is_usable(__float_as_uint(amax), gradient_divisor(&op)))
        mine->first_bad = least()(mine->first_bad, row);
}

/* Most often few tiles need a scan. Each thread looks one of the block's tiles up in the table, so
 * that passing over the rest takes the time of one look. */
DEVICE finding gradients_scan(const update_op &op)
{
    __shared__ int64_t rows[BLOCK_THREADS];
    const int64_t stride = gridDim.x;
    finding mine = {0.0, NO_ROW};
    for (int64_t first = blockIdx.x; first < op.tile_count; first += stride * BLOCK_THREADS) {
        int64_t tile = first + threadIdx.x * stride;
        int64_t row = tile < op.tile_count ? op.tile_parameters[tile] : NO_ROW;
        bool needed = row != NO_ROW && gradient_needs_scan(&op, row);
        rows[threadIdx.x] = needed ? row : NO_ROW;
        int remaining = __syncthreads_count(needed);
        for (int i = 0; remaining > 0; i++) {
            if (rows[i] != NO_ROW) {
                tile_scan(&mine, op, rows[i], first + i * stride);
                remaining--;
            }
        }
        __syncthreads();
    }
    return mine;
}

/* The first of this thread's parameters that is not finite. It asks for several rows' casts before
 * it looks at any, since each would otherwise cost a whole trip to memory. */
DEVICE int64_t first_bad_value(const update_op &op)
{
    constexpr int AT_ONCE = 4;
    for (int64_t first = threadIdx.x; first < op.parameter_count;
         first += AT_ONCE * BLOCK_THREADS) {
        const cast *casts[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            int64_t row = first + i * BLOCK_THREADS;
            casts[i] = row < op.parameter_count ? op.parameters[row].cast : nullptr;
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            if (!cast_is_finite(casts[i]))
                return first + i * BLOCK_THREADS;
        }
    }
    return NO_ROW;
}

static __host__ __device__ __forceinline__ bool one_block_readies_all(const update_op &op)
{
    return op.parameter_count <= BLOCK_THREADS;
}

DEVICE void step_settle(const update_op &op, const finding *findings, unsigned finding_count)
{
    finding mine = {0.0, first_bad_value(op)};
    for (unsigned i = threadIdx.x; i < finding_count; i += BLOCK_THREADS)
        mine = {mine.square_sum + findings[i].square_sum,
                least()(mine.first_bad, findings[i].first_bad)};
    bool plain = finding_count == 0 && !__syncthreads_or(mine.first_bad != NO_ROW);
    finding all = plain ? mine : finding_of_block(mine);

    if (threadIdx.x == 0) {
        fault found = {FAULT_NONE, 0};
        if (all.first_bad != NO_ROW) {
            bool finite = cast_is_finite(op.parameters[all.first_bad].cast);
            found = {finite ? FAULT_GRADIENT : FAULT_VALUE, uint32_t(all.first_bad)};
        }
        step_decide(&op, found, all.square_sum);
    }
    __syncthreads();
    if (one_block_readies_all(op) && threadIdx.x < op.parameter_count)
        parameter_decide(&op, threadIdx.x);
}

/* All threads call it, and get the answer. */
DEVICE bool any_gradient_needs_scan(const update_op &op)
{
    /* Threads may see a late verdict differently, and must meet at the same barriers. */
    if (!__syncthreads_and(step_needs_scan(&op)))
        return false;
    for (int64_t first = 0; first < op.parameter_count; first += BLOCK_THREADS) {
        int64_t row = first + threadIdx.x;
        if (__syncthreads_or(row < op.parameter_count && gradient_needs_scan(&op, row)))
            return true;
    }
    return false;
}

/* Settles an ordinary step: one that happens, needs no scan, and has a thread for each parameter.
 * The arithmetic in double takes microseconds, so each thread rehearses it on a copy of the tally
 * before the kernel's turn. The casts that may still be running can only add a fault. */
static __global__ void __launch_bounds__(BLOCK_THREADS)
    decide_ahead_kernel(const __grid_constant__ update_op op,
                        const __grid_constant__ update_op sync, bool *decided)
{
    tally foreseen = {};
    foreseen.weight = __ldcg(&op.tally->weight);
    int64_t steps = __ldcg(op.step);
    update_op rehearsal = op;
    rehearsal.tally = &foreseen;
    rehearsal.step = &steps;
    step_decide(&rehearsal, {FAULT_NONE, 0}, 0.0);
    bool ordinary = foreseen.fault.kind == FAULT_NONE && op.hyperparameters->clip_norm == 0;

    parameter *mine = threadIdx.x < op.parameter_count ? &op.parameters[threadIdx.x] : nullptr;
    const bool updating = mine && op.has_gradient[threadIdx.x];
    const int64_t t = updating ? mine->step + 1 : 1;
    const adam_factors factors =
        factors_of_step(&rehearsal, &op.hyperparameters[updating ? mine->group : 0], t);
    ordinary &= !mine || cast_is_finite(mine->cast);

    grid_await_turn();
    grid_admit_next();
    ordinary &= op.tally->fault.kind == FAULT_NONE && op.tally->weight == foreseen.weight &&
                !(updating && gradient_needs_scan(&op, threadIdx.x));
    ordinary = __syncthreads_and(ordinary) && one_block_readies_all(op);
    if (threadIdx.x == BLOCK_THREADS - 1)
        *decided = ordinary;
    if (!ordinary)
        return;
    if (threadIdx.x == BLOCK_THREADS - 1) {
        op.tally->gradient_norm = foreseen.gradient_norm;
        op.tally->lr = foreseen.lr;
        op.tally->step = *op.step = steps;
    }
    if (mine)
        mine->updating = updating;
    if (updating)
        parameter_ready(mine, t, factors);
    __syncthreads();
    slots_sync(sync, 0);
}

/* Without a scan, a late block may see the tally after the verdict. That can only add a fault, so
 * the block still finds that there is no scan. */
static __global__ void __launch_bounds__(BLOCK_THREADS, 4)
    decide_kernel(const __grid_constant__ update_op op, const __grid_constant__ update_op sync,
                  finding *findings, unsigned *arrivals, const bool *decided)
{
    grid_await_turn();
    grid_admit_next();
    if (decided && *decided)
        return;
    const bool scans = any_gradient_needs_scan(op);
    if (scans) {
        finding block = finding_of_block(gradients_scan(op));
        if (threadIdx.x == 0)
            findings[blockIdx.x] = block;
    }
    if (scans ? grid_finishes_here(arrivals, gridDim.x) : blockIdx.x == 0) {
        step_settle(op, findings, scans ? gridDim.x : 0);
        __syncthreads();
        slots_sync(sync, 0);
    }
}

/* It admits the next kernel before its own turn, so that Adam can prefetch beside the verdict. */
static __global__ void __launch_bounds__(BLOCK_THREADS)
    ready_kernel(const __grid_constant__ update_op op)
{
    grid_admit_next();
    grid_await_turn();
    if (grid_thread() < op.parameter_count)
        parameter_decide(&op, grid_thread());
}

struct decide_workspace {
    finding findings[MAX_SUMMING_BLOCKS];
    bool decided;
};

bool decide_absorbs(const update_op *op, const update_op *sync)
{
    return one_block_readies_all(*op) && sync->slot_count <= BLOCK_SLOTS;
}

cudaError_t decide_ahead_launch(const update_op *op, const update_op *sync, const launch *launch)
{
    return grid_launch(launch, 1, 1, decide_ahead_kernel, *op, sync ? *sync : update_op(),
                       &static_cast<decide_workspace *>(launch->workspace)->decided);
}

cudaError_t decide_launch(const update_op *op, const update_op *sync, bool follows_ahead,
                          const launch *launch)
{
    decide_workspace *workspace = static_cast<decide_workspace *>(launch->workspace);
    const bool *decided = follows_ahead ? &workspace->decided : nullptr;
    cudaError_t status =
        grid_launch(launch, op->tile_count, MAX_SUMMING_BLOCKS, decide_kernel, *op,
                    sync ? *sync : update_op(), workspace->findings, launch->arrivals, decided);
    if (status != cudaSuccess || one_block_readies_all(*op))
        return status;
    return grid_launch(launch, divide_up(op->parameter_count, BLOCK_THREADS), MAX_BLOCKS,
                       ready_kernel, *op);
}

size_t decide_workspace_bytes(void)
{
    return sizeof(decide_workspace);
}
