/* How a quantize chooses its scale, and how OP_SCALE_SYNC predicts the next. */
#include "tests/kernels/cases.h"
#include "tests/kernels/optimizer.h"

enum {
    ROWS = 144,
    COLS = 80,
};

/* Makes `amax` the largest magnitude, in the last element. */
static void fill(struct rig *rig, struct quantize_op *op, float amax)
{
    float *values = (float *)op->source.data;
    int64_t count = op->rows * op->cols;
    for (int64_t i = 0; i < count; i++)
        values[i] = (isfinite(amax) ? amax : 1) * rig_random(rig);
    values[count - 1] = -amax;
    op->cast->amax = 0;
}

static struct quantize_op step_make(struct rig *rig, int64_t rows, struct slot slot)
{
    struct source source = source_random(rig, FP8D_F32, 0, rows, COLS, COLS, 0);
    struct quantize_op op = quantize_make(rig, source, rows, COLS, slot.dtype);
    op.purpose = QUANTIZE_STEP;
    op.slot = rig_copy(rig, &slot, sizeof slot);
    return op;
}

struct choice {
    enum quantize_purpose purpose;
    enum scale_mode mode;
    fp8d_dtype dtype;
    float predicted, amax;
    bool refits;
};

static const struct choice choices[] = {
    {QUANTIZE_STEP, SCALE_DYNAMIC, FP8D_E4M3, 100, 3, true},
    {QUANTIZE_STEP, SCALE_DYNAMIC, FP8D_E5M2, 100, 3, true},
    {QUANTIZE_STEP, SCALE_DELAYED, FP8D_E4M3, 100, 1e3F, false},
    {QUANTIZE_STEP, SCALE_DELAYED, FP8D_E5M2, 100, 1e-6F, false},
    /* An empty window. */
    {QUANTIZE_STEP, SCALE_DELAYED, FP8D_E4M3, 0, 1e-4F, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E5M2, 0, 1e-4F, true},
    /* Both sides of both guards, in both formats. */
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 224, false},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 224.001F, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 7, false},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 6.999F, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E5M2, 2, 28672, false},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E5M2, 2, 28673, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E5M2, 2, 28, false},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E5M2, 2, 27.999F, true},
    /* Extremes. */
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 0, true},
    {QUANTIZE_STEP, SCALE_DYNAMIC, FP8D_E5M2, 0, 0, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 1e-37F, true},
    {QUANTIZE_STEP, SCALE_DYNAMIC, FP8D_E5M2, 0, 1e-37F, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, 1e-9F, true},
    {QUANTIZE_STEP, SCALE_GUARDED, FP8D_E4M3, 2, FLT_MAX, true},
    /* Loading has no guard, and no regard for the mode. */
    {QUANTIZE_LOAD, SCALE_GUARDED, FP8D_E4M3, 2, 1e3F, false},
    {QUANTIZE_LOAD, SCALE_DYNAMIC, FP8D_E4M3, 2, 1, false},
    {QUANTIZE_LOAD, SCALE_DELAYED, FP8D_E4M3, 0, 1, true},
    /* A static scale holds for every purpose, and is the only one that holds for reading. */
    {QUANTIZE_STEP, SCALE_STATIC, FP8D_E4M3, 3, 1e3F, false},
    {QUANTIZE_STEP, SCALE_STATIC, FP8D_E5M2, 3, 1e-6F, false},
    {QUANTIZE_LOAD, SCALE_STATIC, FP8D_E4M3, 3, 1e3F, false},
    {QUANTIZE_READ, SCALE_STATIC, FP8D_E4M3, 3, 1e3F, false},
    {QUANTIZE_READ, SCALE_DELAYED, FP8D_E4M3, 3, 100, true},
    {QUANTIZE_READ, SCALE_GUARDED, FP8D_E4M3, 3, 100, true},
};

static void the_scale_follows_the_mode_and_the_purpose(struct rig *rig)
{
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        const struct choice *c = &choices[i];
        rig_clear(rig);
        expect_context(rig, "choice %zu (amax %g, predicted scale %g)", i, c->amax, c->predicted);
        struct slot slot = {.mode = c->mode, .dtype = c->dtype, .scale = c->predicted};
        struct quantize_op op = step_make(rig, ROWS, slot);
        op.purpose = c->purpose;
        op.tally->batch_rows = 5;
        fill(rig, &op, c->amax);
        quantize_and_expect(rig, &op);

        float scale = c->refits ? reference_fit(c->dtype, c->amax) : c->predicted;
        expect_exact(rig, op.cast->scale, scale);
        expect_equal(rig, op.cast->recast, c->refits);
        expect_fault(rig, op.tally, FAULT_NONE, 0);
        if (c->purpose == QUANTIZE_STEP) {
            slot.seen = 1;
            slot.pending = float_to_bits(c->amax);
            slot.reach = (float)reference_round(c->dtype, INFINITY) * (1 / scale);
        }
        expect_slot(rig, &op, &slot);
    }
}

static struct op sync_make(struct rig *rig, struct tally *tally, struct slot *slots, int64_t count)
{
    struct update_op op = {.tally = tally, .slots = slots, .slot_count = count};
    op.hyperparameters = rig_zeroed(rig, sizeof *op.hyperparameters);
    op.step = rig_count(rig, 0);
    return (struct op){OP_SCALE_SYNC, .update = op};
}

/* Loads a program that begins a step, quantizes, and rolls the window. */
static void step_load(struct rig *rig, const struct quantize_op *op)
{
    struct begin_op begin = {.first = true,
                             .tally = op->tally,
                             .live_rows = rig_count(rig, op->rows),
                             .casts = op->cast,
                             .cast_count = 1,
                             .slots = op->slot,
                             .slot_count = 1};
    struct op ops[] = {{OP_BEGIN, .begin = begin},
                       {OP_QUANTIZE, .quantize = *op},
                       sync_make(rig, op->tally, op->slot, 1)};
    rig_load(rig, ops, COUNT_OF(ops));
}

static void a_spike_stays_in_the_window(struct rig *rig)
{
    static const float amaxes[] = {2, 100, 1, 1};
    static const float used[] = {224, 224, 4.48F, 4.48F}, next[] = {224, 4.48F, 4.48F, 4.48F};
    struct quantize_op op =
        step_make(rig, 16, (struct slot){.mode = SCALE_DELAYED, .dtype = FP8D_E4M3, .history = 16});
    step_load(rig, &op);
    for (int step = 0; step < 4; step++) {
        expect_context(rig, "step %d", step);
        fill(rig, &op, amaxes[step]);
        rig_replay(rig);
        expect_quantized(rig, &op);
        expect_exact(rig, op.cast->scale, used[step]);
        expect_exact(rig, op.slot->scale, next[step]);
        expect_equal(rig, op.slot->count, step + 1);
        for (int age = 0; age <= step; age++)
            expect_near_at(rig, "window", age, op.slot->window[age], amaxes[step - age], 0);
    }
}

static void micro_batches_merge_their_amaxes_by_maximum(struct rig *rig)
{
    static const float amaxes[] = {3, 112, 1};
    struct quantize_op op =
        step_make(rig, 16, (struct slot){.mode = SCALE_DYNAMIC, .dtype = FP8D_E4M3, .history = 16});
    for (size_t i = 0; i < COUNT_OF(amaxes); i++) {
        fill(rig, &op, amaxes[i]);
        quantize_and_expect(rig, &op);
        expect_exact(rig, op.cast->scale, 448 / amaxes[i]);
    }
    expect_exact(rig, op.slot->reach, 112);
    rig_run(rig, sync_make(rig, op.tally, op.slot, 1));
    expect_equal(rig, op.slot->count, 1);
    expect_exact(rig, op.slot->window[0], 112);
}

static void infinity_and_nan_never_enter_a_window(struct rig *rig)
{
    for (int variant = 0; variant < 16; variant++) {
        rig_clear(rig);
        expect_context(rig, "variant %d", variant);
        bool empty = variant >= 8;
        struct slot slot = {
            .mode = variant / 2 % 4, .dtype = FP8D_E5M2, .history = 4, .count = !empty};
        slot.scale = slot.window[0] = empty ? 0 : 8;
        struct quantize_op op = step_make(rig, 16, slot);
        step_load(rig, &op);
        fill(rig, &op, variant % 2 ? NAN : INFINITY);
        rig_replay(rig);
        expect_quantized(rig, &op);
        expect_fault(rig, op.tally, op.fault.kind, op.fault.index);
        expect_equal(rig, op.slot->count, slot.count);
        expect_exact(rig, op.slot->scale, slot.scale);
        expect_untouched(rig, op.slot->window, sizeof slot.window);
    }
}

/* The oldest entry is the largest and the one before it the next, so each end of the roll shows. */
static void slot_fill(struct rig *rig, struct slot *slot, int index)
{
    static const int32_t shapes[][2] = {{1, 0},    {1, 1},      {16, 0},      {16, 15},    {16, 16},
                                        {300, 33}, {1024, 512}, {1024, 1023}, {1024, 1024}};
    *slot = (struct slot){.mode = index / 9 % 4,
                          .dtype = index % 2 ? FP8D_E5M2 : FP8D_E4M3,
                          .margin = index / 36,
                          .most_recent = index % 7 < 2,
                          .history = shapes[index % 9][0],
                          .count = shapes[index % 9][1],
                          .scale = 7,
                          .seen = 1};
    slot->pending = float_to_bits(index % 5 ? fabsf(rig_random(rig)) : 50);
    for (int age = 0; age < WINDOW_CAPACITY; age++)
        slot->window[age] =
            age < slot->count - 2 ? fabsf(rig_random(rig)) : (float)(5 + age - slot->count);
}

static void expect_rolled(struct rig *rig, const struct slot *slot)
{
    const struct slot *old = rig_before(rig, slot);
    int count = old->count < old->history ? old->count + 1 : old->count;
    expect_equal(rig, slot->count, count);
    double newest = float_from_bits(old->pending), largest = 0;
    for (int age = 0; age < count; age++) {
        double want = age == 0 ? newest : old->window[age - 1];
        expect_near_at(rig, "window", age, slot->window[age], want, 0);
        largest = fmax(largest, want);
    }
    double amax = old->mode == SCALE_DYNAMIC
                      ? newest
                      : (old->most_recent ? newest : largest) * pow(2, old->margin);
    expect_exact(rig, slot->scale,
                 old->mode == SCALE_STATIC ? old->scale : reference_fit(old->dtype, amax));
}

static void windows_of_every_length_roll_together(struct rig *rig)
{
    enum {
        SLOTS = 108
    };
    struct slot *slots = rig_zeroed(rig, (SLOTS + 2) * sizeof *slots);
    for (int i = 0; i < SLOTS + 2; i++)
        slot_fill(rig, &slots[i], i);
    slots[SLOTS].seen = 0;
    slots[SLOTS + 1].pending = float_to_bits(INFINITY);
    struct tally *tally = rig_zeroed(rig, sizeof *tally);
    tally->rows = 1;
    tally->weight = (double)tally->rows;
    rig_run(rig, sync_make(rig, tally, slots, SLOTS + 2));
    expect_untouched(rig, &slots[SLOTS], 2 * sizeof *slots);
    for (int i = 0; i < SLOTS; i++) {
        expect_context(rig, "slot %d, history %d", i, slots[i].history);
        expect_rolled(rig, &slots[i]);
    }

    expect_context(rig, "a skipped step");
    tally->fault.kind = FAULT_LOSS;
    for (int i = 0; i < SLOTS; i++)
        slot_fill(rig, &slots[i], i);
    rig_replay(rig);
    expect_untouched(rig, slots, SLOTS * sizeof *slots);
}

/* Loads a verdict and a sync, behind a product that is set aside unless `dtype` is none. */
static struct optimizer verdict_load(struct rig *rig, fp8d_dtype dtype, int slot_count)
{
    enum {
        SIDE = 16
    };
    struct optimizer optimizer =
        optimizer_load(rig, &(struct tensor_shape){FP8D_BF16, SIDE, SIDE, false}, 1);
    struct update_op *op = &optimizer.op;
    optimizer.options->proof = PROOF_REACH;
    op->parameters->factor_slots[0] = rig_zeroed(rig, sizeof(struct slot));
    op->slots = rig_zeroed(rig, slot_count * (int64_t)sizeof *op->slots);
    op->slot_count = slot_count;
    op->ring_steps = 4;
    op->ring = rig_zeroed(rig, op->ring_steps * slot_count * (int64_t)sizeof *op->ring);
    const struct operand zeros = {.data = rig_zeroed(rig, sizeof(uint16_t) * SIDE * SIDE),
                                  .dtype = dtype,
                                  .inverse = dtype == FP8D_E4M3 ? rig_float(rig, 1) : NULL};
    const struct op ops[] = {
        {OP_MATMUL, .aside = true,
         .matmul = {SIDE, SIDE, SIDE, zeros, zeros,
                    .epilogue = {.dtype = FP8D_F32, .out = op->parameters->gradient}}},
        {OP_DECIDE, .update = *op},
        {OP_SCALE_SYNC, .update = *op},
    };
    const size_t first = dtype == FP8D_NO_DTYPE;
    rig_load(rig, ops + first, COUNT_OF(ops) - first);
    return optimizer;
}

/* A GPU has three kernels that may roll them: by what comes before, by their number, and by whether
 * the verdict needs the gradients. */
static void windows_roll_once_however_the_step_is_decided(struct rig *rig)
{
    static const fp8d_dtype products[] = {FP8D_NO_DTYPE, FP8D_E4M3, FP8D_BF16};
    for (int trial = 0; trial < 6; trial++) {
        const struct optimizer optimizer = verdict_load(rig, products[trial / 2], 16 + trial % 2);
        const struct update_op *op = &optimizer.op;
        for (int step = 0; step < 3; step++) {
            const bool clips = step == 1, skips = step == 2;
            expect_context(rig, "trial %d, step %d", trial, step);
            optimizer.hyperparameters->clip_norm = clips;
            op->tally->fault.kind = skips ? FAULT_LOSS : FAULT_NONE;
            for (int i = 0; i < op->slot_count; i++)
                slot_fill(rig, &op->slots[i], i);
            rig_replay(rig);
            expect_equal(rig, *op->step, step + !skips);
            for (int i = 0; i < op->slot_count; i++) {
                const struct slot *slot = &op->slots[i], *old = rig_before(rig, slot);
                const struct census *filed = &op->ring[(step + 1) * op->slot_count + i];
                expect_equal(rig, filed->amax, skips ? 0 : old->pending);
                expect_exact(rig, filed->scale, skips ? 0 : old->scale);
                if (skips)
                    expect_untouched(rig, slot, sizeof *slot);
                else
                    expect_rolled(rig, slot);
            }
        }
    }
}

static void predictions_stay_finite_and_positive(struct rig *rig)
{
    static const float amaxes[] = {0, 1e-37F, FLT_MAX};
    for (size_t i = 0; i < COUNT_OF(amaxes); i++) {
        expect_context(rig, "amax %g", amaxes[i]);
        struct slot slot = {.mode = SCALE_GUARDED, .dtype = FP8D_E4M3, .margin = 1, .history = 16};
        struct quantize_op op = step_make(rig, 16, slot);
        step_load(rig, &op);
        fill(rig, &op, amaxes[i]);
        rig_replay(rig);
        expect_exact(rig, op.slot->window[0], amaxes[i]);
        expect_exact(rig, op.slot->scale, reference_fit(FP8D_E4M3, amaxes[i]));
    }
}

/* The scale does not suit the tensor, so a cast that chose its own would differ. */
static void a_cast_again_keeps_the_scale_and_changes_no_record(struct rig *rig)
{
    struct slot slot = {.mode = SCALE_DELAYED, .dtype = FP8D_E4M3, .history = 1, .scale = 300};
    struct quantize_op op = step_make(rig, ROWS, slot);
    fill(rig, &op, 3);
    op.column_sums = rig_poisoned(rig, COLS * sizeof(float));
    quantize_and_expect(rig, &op);
    op.cast->amax = float_to_bits(1);

    for (int sums = 0; sums < 2; sums++) {
        expect_context(rig, "column sums %d", sums);
        struct quantize_op again = op;
        again.purpose = QUANTIZE_AGAIN;
        again.slot = NULL;
        again.plain = NULL;
        again.transposed = rig_poisoned(rig, ROWS * COLS);
        again.column_sums = sums ? rig_poisoned(rig, COLS * sizeof(float)) : NULL;
        rig_run(rig, (struct op){OP_QUANTIZE, .quantize = again});
        expect_bytes(rig, "the other layout", again.transposed, op.transposed, ROWS * COLS);
        expect_untouched(rig, op.cast, sizeof *op.cast);
        expect_untouched(rig, op.tally, sizeof *op.tally);
        if (sums)
            expect_bytes(rig, "the sums", again.column_sums, op.column_sums, COLS * sizeof(float));
    }
}

const struct kernel_case scaling_cases[] = {
    CASE(the_scale_follows_the_mode_and_the_purpose),
    CASE(a_spike_stays_in_the_window),
    CASE(micro_batches_merge_their_amaxes_by_maximum),
    CASE(infinity_and_nan_never_enter_a_window),
    CASE(windows_of_every_length_roll_together),
    CASE(windows_roll_once_however_the_step_is_decided),
    CASE(predictions_stay_finite_and_positive),
    CASE(a_cast_again_keeps_the_scale_and_changes_no_record),
    {0},
};
