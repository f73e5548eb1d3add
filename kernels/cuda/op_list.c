#include "kernels/cuda/op_list.h"

#include "kernels/cuda/communicator.h"
#include "kernels/cuda/launch.h"

#include <stdlib.h>
#include <string.h>

static bool is_small_product(const struct op_list *list, const struct op *op)
{
    return list->stream->device->has_small_products && op->kind == OP_MATMUL &&
           product_is_small(&op->matmul);
}

static bool is_on_branch(const struct op_list *list, const struct op *op)
{
    return op->aside && !list->in_line;
}

/* Products that have no other kernel between them do better with all the shared memory. */
static bool can_split_alike(const struct op_list *list)
{
    const struct device *device = list->stream->device;
    size_t products = 0, fitting = 0;
    for (const struct op *op = list->ops; op < list->ops + list->count; op++) {
        products += op->kind == OP_MATMUL;
        fitting += is_small_product(list, op) &&
                   (op->aside || small_product_fits_split(&op->matmul, device->multiprocessors));
    }
    return device->splits_memory && products > 0 && products < list->count && fitting == products;
}

static bool op_prepare(struct op_list *list, const struct op *op, fp8d_error *err)
{
    if (op->kind == OP_COLLECTIVE)
        list->communicator = op->collective.communicator;
    if (is_on_branch(list, op) && !stream_open_side(list->stream, err))
        return false;
    return op->kind != OP_MATMUL || is_small_product(list, op) ||
           matmul_init(&list->matmuls[op - list->ops], list->stream->device, &op->matmul,
                       matmul_workspace_bytes(op->aside), err);
}

bool op_list_init(struct op_list *list, struct stream *stream, const struct op *ops, size_t count,
                  void *workspace, fp8d_error *err)
{
    list->ops = calloc(count + 1, sizeof *list->ops);
    list->matmuls = calloc(count + 1, sizeof *list->matmuls);
    if (!list->ops || !list->matmuls)
        return fail(err, FP8D_OUT_OF_MEMORY, "no host memory for %zu operations", count);
    list->stream = stream;
    list->count = count;
    list->side_workspace = workspace;
    list->workspace =
        (char *)workspace + branch_workspace_bytes(&stream->device->backend, ops, count, true);

    list->in_line = true;
    for (size_t i = 0; i < count; i++)
        list->in_line &= !ops[i].aside || (is_small_product(list, &ops[i]) &&
                                           ops[i].matmul.epilogue.dtype == FP8D_F32);
    if (list->in_line)
        ops_defer_asides(list->ops, ops, count);
    else
        memcpy(list->ops, ops, count * sizeof *ops);
    list->splits_alike = can_split_alike(list);
    for (size_t i = 0; i < count; i++)
        if (!op_prepare(list, &list->ops[i], err))
            return false;
    return true;
}

void op_list_fini(struct op_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        matmul_fini(&list->matmuls[i]);
    free(list->matmuls);
    free(list->ops);
}

/* ---- One operation ---- */

/* On the same stream, or on the branch. */
static bool precedes_library(const struct op_list *list, const struct op *op)
{
    for (const struct op *next = op + 1; next < list->ops + list->count; next++) {
        if (next->kind == OP_MATMUL && !is_small_product(list, next))
            return true;
        if (!is_on_branch(list, next))
            break;
    }
    return false;
}

/* A multiprocessor has to fall idle to divide its memory anew, which undoes an early launch. So the
 * kernels of a small step divide it alike, with room for one product's operands. The weights'
 * gradients need more, and Adam needs the cache for the many loads that it has under way. */
static int shared_percent_of(const struct op_list *list, const struct op *op)
{
    if (!list->splits_alike)
        return 0;
    return op->aside ? 100 : op->kind == OP_ADAM ? 14 : SMALL_SHARED_PERCENT;
}

static struct launch launch_of(const struct op_list *list, const struct op *op)
{
    const struct stream *stream = list->stream;
    /* Only a kernel can be followed early, and NCCL's work may end in something else. */
    const bool follows_collective = op > list->ops && op[-1].kind == OP_COLLECTIVE;
    return (struct launch){
        .stream = is_on_branch(list, op) ? stream->side : stream->handle,
        .multiprocessors = stream->device->multiprocessors,
        .early = stream->device->launches_early && !follows_collective && !is_on_branch(list, op),
        .follows_begin = op > list->ops && op[-1].kind == OP_BEGIN,
        .precedes_library = precedes_library(list, op),
        .shared_percent = shared_percent_of(list, op),
        .workspace = op->aside ? list->side_workspace : list->workspace,
        .arrivals = stream->arrivals,
    };
}

/* While it is `forked`, products that were set aside may be running. */
static bool op_launch(const struct op_list *list, const struct op *op, bool forked, fp8d_error *err)
{
    struct device *device = list->stream->device;
    const struct launch launch = launch_of(list, op);
    switch (op->kind) {
    case OP_BEGIN:
        return device_check(device, begin_launch(&op->begin, &launch), "begin a batch", err);
    case OP_QUANTIZE:
        if (op->quantize.granularity != GRANULARITY_TENSOR)
            return device_check(device, quantize_fine_launch(&op->quantize, &launch), "quantize",
                                err);
        return device_check(device, quantize_launch(&op->quantize, &launch), "quantize", err);
    case OP_MATMUL:
        return matmul_launch(&list->matmuls[op - list->ops], &op->matmul, device, launch.stream,
                             launch.workspace, err);
    case OP_LOSS:
        return device_check(device, loss_launch(&op->loss, &launch), "compute a loss", err);
    case OP_NORM:
        return device_check(device, norm_launch(&op->norm, &launch), "measure rows", err);
    case OP_NORM_GRAD:
        return device_check(device, norm_grad_launch(&op->norm, &launch), "sum a norm's gradient",
                            err);
    case OP_COMPARE:
        return device_check(device, compare_launch(&op->compare, &launch), "compare matrices", err);
    case OP_STANDARDIZE:
        return device_check(device, standardize_launch(&op->standardize, &launch), "standardise",
                            err);
    case OP_DECIDE: /* see decide_queue() */
        break;
    case OP_VOTE:
        return (!forked || stream_cross(list->stream, false, err)) &&
               device_check(device, vote_launch(&op->ballot, &launch), "fill a ballot", err);
    case OP_COUNT:
        return device_check(device, count_launch(&op->ballot, &launch), "decide a step", err);
    case OP_COLLECTIVE:
        return communicator_queue(op, 1, launch.stream, err);
    case OP_TRANSPOSE:
        return device_check(device, transpose_launch(&op->transpose, &launch), "transpose", err);
    case OP_SCALE_SYNC:
        return device_check(device, scale_sync_launch(&op->update, &launch), "sync scales", err);
    case OP_ADAM:
        return device_check(device, unit_rows_adam_launch(&op->update, &launch), "run Adam", err) &&
               device_check(device, adam_launch(&op->update, &launch), "run Adam", err);
    case OP_PUSH:
        return device_check(device, push_launch(&op->bundle, &launch), "add gradients", err);
    case OP_FETCH:
        return device_check(device, fetch_launch(&op->bundle, &launch), "fetch parameters", err);
    case OP_CODER:
        return device_check(device, coder_launch(&op->coder, &launch), "run a sparse coder", err);
    }
    return fail(err, FP8D_SERVER_FAULT, "there is no operation of kind %d", (int)op->kind);
}

/* ---- Several at once. Each of these queues some from `op` on, and sets `count` ---- */

/* How many in a row are alike, up to `most`. */
static size_t run_length(const struct op_list *list, const struct op *op,
                         bool (*is_alike)(const struct op *op), size_t most)
{
    size_t count = 0;
    while (count < most && op + count < list->ops + list->count && is_alike(op + count))
        count++;
    return count;
}

static bool is_recast(const struct op *op)
{
    return op->kind == OP_QUANTIZE && op->quantize.purpose == QUANTIZE_UPDATE &&
           op->quantize.granularity == GRANULARITY_TENSOR;
}

static bool recasts_queue(const struct op_list *list, const struct op *op, size_t *count,
                          fp8d_error *err)
{
    const struct launch launch = launch_of(list, op);
    *count = run_length(list, op, is_recast, RECASTS_AT_ONCE);
    return device_check(list->stream->device, recast_launch(op, *count, &launch), "cast weights",
                        err);
}

static bool is_gather(const struct op *op)
{
    return op->kind == OP_COLLECTIVE && op->collective.kind == COLLECTIVE_GATHER && !op->aside;
}

static bool gathers_queue(const struct op_list *list, const struct op *op, size_t *count,
                          fp8d_error *err)
{
    *count = run_length(list, op, is_gather, COLLECTIVES_AT_ONCE);
    return communicator_queue(op, *count, list->stream->handle, err);
}

/* A quantize lets the next kernel start once all that came before itself has ended. */
static enum product_turn turn_of(const struct op_list *list, const struct op *op)
{
    if (op->aside || op == list->ops || op[-1].kind != OP_QUANTIZE)
        return PRODUCT_WAITS;
    const struct quantize_op *before = &op[-1].quantize;
    const void *b = op->matmul.b.data;
    return before->purpose == QUANTIZE_STEP && before->granularity == GRANULARITY_TENSOR &&
                   before->plain != b && before->transposed != b
               ? PRODUCT_HAS_B
               : PRODUCT_WAITS;
}

/* With the quantize that follows it, if it can. */
static bool small_product_queue(const struct op_list *list, const struct op *op, size_t *count,
                                fp8d_error *err)
{
    const struct op *next = op + 1;
    const bool absorbs = !op->aside && next < list->ops + list->count &&
                         next->kind == OP_QUANTIZE &&
                         small_product_absorbs(&op->matmul, &next->quantize);
    *count = 1 + absorbs;
    struct launch launch = launch_of(list, op);
    launch.precedes_library = precedes_library(list, op + absorbs);
    const enum product_turn turn = turn_of(list, op);
    const cudaError_t status =
        op->matmul.epilogue.dtype == FP8D_F32
            ? small_gradients_launch(op, 1, turn, &launch)
            : small_product_launch(&op->matmul, absorbs ? &next->quantize : NULL, turn, &launch);
    return device_check(list->stream->device, status, "multiply small matrices", err);
}

/* The scales' sync that follows a verdict, if it can share its launch. */
static const struct update_op *sync_within(const struct op_list *list, const struct op *decide)
{
    const struct op *next = decide + 1;
    return next < list->ops + list->count && next->kind == OP_SCALE_SYNC &&
                   decide_absorbs(&decide->update, &next->update)
               ? &next->update
               : NULL;
}

static bool decide_ahead(const struct op_list *list, const struct op *op, fp8d_error *err)
{
    const struct launch launch = launch_of(list, op);
    return device_check(list->stream->device,
                        decide_ahead_launch(&op->update, sync_within(list, op), &launch),
                        "decide a step", err);
}

/* Whether it is a verdict that is tried beside the deferred products before it. */
static bool goes_ahead_in_line(const struct op_list *list, const struct op *op)
{
    return list->in_line && op > list->ops && op < list->ops + list->count && op[-1].aside &&
           op->kind == OP_DECIDE && op->update.unit.rows == 0;
}

static bool decide_queue(const struct op_list *list, const struct op *op, bool forked,
                         size_t *count, fp8d_error *err)
{
    struct device *device = list->stream->device;
    const struct launch launch = launch_of(list, op);
    const struct update_op *sync = sync_within(list, op);
    const bool follows_ahead = forked || goes_ahead_in_line(list, op);
    *count = sync ? 2 : 1;
    return (!forked || (decide_ahead(list, op, err) && stream_cross(list->stream, false, err))) &&
           device_check(device, unit_rows_project_launch(&op->update, &launch),
                        "project a gradient", err) &&
           device_check(device, decide_launch(&op->update, sync, follows_ahead, &launch),
                        "decide a step", err);
}

static bool is_aside(const struct op *op)
{
    return op->aside;
}

/* Only the first kernel waits for its turn, so the rest run beside it. In an ordinary step that is
 * the verdict, whose second launch finds nothing to do. A branch of the graph would cost some
 * microseconds more. */
static bool deferred_queue(const struct op_list *list, const struct op *op, size_t *count,
                           fp8d_error *err)
{
    *count = run_length(list, op, is_aside, SIZE_MAX);
    const struct op *next = op + *count;
    const bool decides = goes_ahead_in_line(list, next);
    const struct launch launch = launch_of(list, op);
    bool ok = !decides || decide_ahead(list, next, err);
    for (const struct op *each = op; ok && each < next; each += GRADIENTS_AT_ONCE) {
        const size_t together = run_length(list, each, is_aside, GRADIENTS_AT_ONCE);
        const enum product_turn turn = each == op && !decides ? PRODUCT_WAITS : PRODUCT_HAS_BOTH;
        ok = device_check(list->stream->device,
                          small_gradients_launch(each, together, turn, &launch),
                          "multiply small matrices", err);
    }
    return ok;
}

bool op_list_launch(const struct op_list *list, fp8d_error *err)
{
    struct stream *stream = list->stream;
    bool ok = true, forked = false;
    size_t count = 0;
    for (const struct op *op = list->ops; ok && op < list->ops + list->count; op += count) {
        const bool branches = is_on_branch(list, op);
        count = 1;
        if (branches && !stream_cross(stream, true, err))
            ok = false;
        else if (is_recast(op))
            ok = recasts_queue(list, op, &count, err);
        else if (is_gather(op))
            ok = gathers_queue(list, op, &count, err);
        else if (op->kind == OP_DECIDE)
            ok = decide_queue(list, op, forked, &count, err);
        else if (op->aside && !branches)
            ok = deferred_queue(list, op, &count, err);
        else if (is_small_product(list, op))
            ok = small_product_queue(list, op, &count, err);
        else
            ok = op_launch(list, op, forked, err);
        forked = branches || (forked && (!ok || !op_joins(op)));
    }
    /* Also after a failure, since a capture cannot end while it is forked. */
    fp8d_error later;
    return (!forked || stream_cross(stream, false, ok ? err : &later)) && ok &&
           (!list->communicator ||
            device_check(stream->device,
                         communicator_queue_ending(list->communicator, stream->handle),
                         "end a group's work", err));
}
