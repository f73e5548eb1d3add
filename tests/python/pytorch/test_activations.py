"""A language model's activations: which rows come, in what order, and each batch once."""

import contextlib
import itertools
import multiprocessing
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from language import BOS, BROKEN, CONTEXT, FIRST_WORD, HUGE, WIDTH, Tiny, words
from workload import bits, paused

import fp8d
from fp8d.torch import Activations, read_tokens, stream_activations

SMALL = {"rows": 32, "block_rows": 100, "forward_rows": 40}
SPEC = {"inputs": WIDTH, "sparse_coder": {"latents": 64, "k": 4}, "optimizer": {"lr": 1e-2}}


def source(tokens=None, x="h.1", y=None, lm=None, **options):
    tokens = words() if tokens is None else tokens
    return Activations(lm or Tiny(), tokens, x, y, **SMALL | options)


def all_rows(activations, **totals):
    return torch.cat([batch.x for batch in activations.batches(remainder=True, **totals)])


def plain_rows(tokens):
    """Of h.1, as [sequences, context, width], without hooks."""
    body = Tiny().eval().transformer
    body.h = body.h[:2]
    return body(tokens).detach()


def assert_same_rows(got, want):
    """In any order."""
    assert got.shape == want.shape
    torch.testing.assert_close(*(rows[rows[:, 0].argsort()].cpu() for rows in (got, want)))


def test_an_epoch_gives_each_ordinary_token_s_row_once(device):
    tokens = words()
    tokens[3, 4], tokens[7, 1], tokens[9, 9] = HUGE, BROKEN, BOS
    rows = all_rows(source(tokens, lm=Tiny().to(device)))
    assert rows.device.type == device
    assert_same_rows(rows, plain_rows(tokens)[tokens >= FIRST_WORD])
    rows = all_rows(source(tokens, special_tokens=[FIRST_WORD], outlier_ratio=None))
    assert_same_rows(rows, plain_rows(tokens)[(tokens != BROKEN) & (tokens != FIRST_WORD)])


def test_padding_gives_no_rows_and_moves_none():
    tokens, lengths = words(), [n % (CONTEXT + 1) for n in range(40)]
    real = torch.arange(CONTEXT) < torch.tensor(lengths)[:, None]
    ragged = [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
    on_the_left = np.array([[HUGE] * (CONTEXT - len(row)) + row for row in ragged], np.uint16)
    for form in (
        ragged,
        {"input_ids": on_the_left, "attention_mask": real.flip(1)},
        [
            {"input_ids": row, "attention_mask": mask}
            for row, mask in zip(tokens, real, strict=True)
        ],
    ):
        rows = all_rows(source(form, outlier_ratio=None))
        assert_same_rows(rows, plain_rows(tokens)[real & (tokens != BOS)])


def test_pairs_stay_together_and_are_taken_before_a_layer_overwrites_them():
    lm = Tiny()
    mlp = lm.transformer.h[1].mlp
    pairs = source(x="transformer.h.1.mlp.0", y="h.1.mlp:output", lm=lm)
    assert (pairs.inputs, pairs.outputs) == (24, WIDTH)
    for batch in pairs.batches():
        assert batch.x.min() < 0
        torch.testing.assert_close(mlp[2](batch.x.relu()), batch.y)
    assert torch.equal(all_rows(source(x="h.2:input")), all_rows(source(x="h.1")))
    assert pairs.metadata["hook_name"] == "transformer.h.1.mlp.0"


def test_the_model_runs_no_further_than_the_layer_and_is_left_as_it_was():
    lm = Tiny()
    lm.transformer.h[2].forward = pytest.fail
    batch = next(source(lm=lm).batches())
    assert not batch.x.requires_grad and torch.is_grad_enabled()
    assert all(it.training and not it._forward_hooks for it in lm.modules())


def test_sequences_and_rows_are_shuffled_by_seed_and_epoch():
    tokens = torch.arange(FIRST_WORD, FIRST_WORD + 40)[:, None].expand(-1, CONTEXT)

    def order(**options):
        rows = all_rows(source(tokens, x="words", **options), epochs=2)
        return torch.cdist(rows, Tiny().transformer.words.weight[FIRST_WORD:]).argmin(1).view(2, -1)

    first, second = order()
    assert len(first[:96].unique()) == 8 and len(first[:CONTEXT].unique()) > 4  # a block of 8
    assert set(first[:96].tolist()) not in (set(range(8)), set(second[:96].tolist()))
    assert torch.equal(first, order()[0]) and not torch.equal(first, order(seed=1)[0])


def test_every_cursor_gives_the_batches_after_it():
    whole = list(source(words(20)).batches(epochs=2))
    assert [batch.step for batch in whole] == [*range(1, 2 * 20 * 11 // 32 + 1)]
    for batch in whole:
        rest = list(source(words(20)).batches(batch.cursor, epochs=2))
        assert [it.cursor for it in rest] == [it.cursor for it in whole[batch.step :]]
        assert all(torch.equal(it.x, whole[it.step - 1].x) for it in rest)
    wider = next(source(words(20), rows=64).batches(whole[0].cursor))
    assert torch.equal(wider.x, torch.cat([whole[1].x, whole[2].x]))


def test_a_cursor_belongs_to_all_that_decides_its_rows():
    cursor = next(source().batches()).cursor
    assert source(rows=8, forward_rows=1, x="transformer.h.1").knows(cursor)
    for other in (
        {"tokens": words(seed=1)},
        {"lm": Tiny(seed=1)},
        {"x": "h.0"},
        {"y": "h.2"},
        {"seed": 1},
        {"block_rows": 200},
        {"special_tokens": ()},
        {"outlier_ratio": 5},
    ):
        with pytest.raises(fp8d.BadRequestError, match="not one of these"):
            source(**other).batches(cursor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "h.7"}, r"no layer 'h.7'; it has h\.\d"),
        ({"x": "h.1:inputs"}, "must end in ':input'"),
        ({"x": "unused"}, "'unused' did not run"),
        ({"x": "words:input"}, "holds torch.int64, and no activations"),
        ({"tokens": "book.txt"}, r"as read_tokens\(\) gives"),
        ({"tokens": []}, "no sequence"),
        ({"tokens": [5, 6]}, "sequence 0 must be a row of token ids"),
        ({"tokens": {"text": []}}, "no input_ids"),
        ({"tokens": [[5], [5, 64]]}, "sequence 1 has token 64"),
        ({"tokens": [[5] * 13]}, "13 tokens, and the model takes 12"),
        ({"tokens": [[BOS, BROKEN]] * 99}, "no rows"),
        ({"tokens": words(2)}, "22 rows, and a batch takes 32"),
        ({"rows": 0}, "rows must be a whole number"),
        ({"outlier_ratio": 0.5}, "outlier_ratio must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(fp8d.BadRequestError, match=message):
        list(source(**options).batches())


def test_a_text_file_is_cut_into_sequences(tmp_path):
    class Letters(SimpleNamespace):
        def __call__(self, pieces, **_):
            return {"input_ids": [[*map(ord, piece)] for piece in pieces]}

    text, path = "Ünïcode line\n" * 9999, tmp_path / "text"
    path.write_text(text, encoding="utf-8")
    tokens = read_tokens(path, Letters(bos_token_id=BOS, cls_token_id=None), context=11)
    assert (tokens[:, 0] == BOS).all()
    assert "".join(map(chr, tokens[:, 1:].flatten().tolist())) == text[: len(text) // 10 * 10]
    bare = Letters(bos_token_id=None, cls_token_id=None)
    assert read_tokens(path, bare, context=13).shape == (9999, 13)
    for content, message in (b"short", "5 tokens"), (b"\xff" * 200, "not UTF-8"):
        path.write_bytes(content)
        with pytest.raises(fp8d.BadRequestError, match=message):
            read_tokens(path, bare)


# ---- Streaming ----


def unbroken(client, lm=None, steps=30):
    with client.create("unbroken", SPEC) as model:
        for batch in source(lm=lm).batches(steps=steps):
            model.train(batch.x)
        return bits(model)


def open_target(client, kind):
    model = client.create("m", SPEC, exist_ok=True, writer="lm")
    return model if kind == "model" else client.stream("s", [model])


@pytest.mark.parametrize("kind", ["model", "stream"])
def test_crashes_of_the_daemon_end_in_the_same_bits(daemon, kind, device):
    lm, reported = Tiny().to(device), []
    # Each is a step, and how often 17 has been reported by then: results may be far ahead.
    crashes = {(5, 0), (17, 1), (30, 2)}

    def report(step, _):
        reported.append(step)
        if (moment := (step, reported.count(17))) in crashes:
            crashes.remove(moment)
            daemon.kill()
            daemon.start()

    with fp8d.connect(daemon.socket, timeout=120, resend_bytes=0) as client:
        target = open_target(client, kind)
        for total in 8, 30:
            assert stream_activations(target, source(lm=lm), steps=total, report=report) == total
        assert not crashes and reported.count(1) == 2 and reported.count(17) == 3
        daemon.kill()  # the end is durable
        daemon.start()
    with fp8d.connect(daemon.socket, timeout=120) as client:
        assert bits(client.open("m", train=False)) == unbroken(client, lm)


@pytest.mark.parametrize("kind", ["model", "stream"])
def test_a_killed_producer_carries_on(client, daemon, kind):
    def produce():
        def die(step, _):
            if step == 9:
                os.kill(os.getpid(), signal.SIGKILL)

        target = open_target(fp8d.connect(daemon.socket), kind)
        stream_activations(target, source(), steps=999, report=die)

    producer = multiprocessing.get_context("fork").Process(target=produce)
    producer.start()
    producer.join()
    assert producer.exitcode == -signal.SIGKILL
    target = open_target(client, kind)
    assert 9 <= target.position().seq < 50
    assert stream_activations(target, source(), steps=50) == 50
    assert stream_activations(target, source(), steps=50, report=pytest.fail) == 50
    assert bits(client.open("m", train=False)) == unbroken(client, steps=50)


def test_other_data_needs_a_new_run(client):
    model = open_target(client, "model")
    assert stream_activations(model, source()) == 13
    for target, message in (model, "another model, text"), (client.open("m"), "has no cursor"):
        with pytest.raises(fp8d.BadRequestError, match=message):
            stream_activations(target, source(seed=1))
    for _ in range(2):
        assert stream_activations(model, source(seed=1), new_run=True) == 13
    assert model.show().step == 26


@pytest.mark.parametrize("kind", ["model", "stream"])
@pytest.mark.parametrize("ahead", [1, 3])
def test_a_refusal_ends_it_and_leaves_the_target_ready(client, daemon, kind, ahead):
    target, too_wide = open_target(client, kind), source(x="h.1.mlp.0")
    batches = too_wide.batches()

    def send_ahead(*_, **__):
        with paused(daemon):
            yield from itertools.islice(batches, ahead)

    too_wide.batches = send_ahead
    with pytest.raises(fp8d.BadRequestError, match="24"):
        stream_activations(target, too_wide)
    assert stream_activations(target, source()) == 13


def test_a_stalled_daemon_is_not_waited_for_twice(client, daemon, monkeypatch):
    def stall(step, _):
        if step == 1:
            pauses.enter_context(paused(daemon))
            monkeypatch.setattr(fp8d.Future, "result", take_if_done)

    def take_if_done(future, result=fp8d.Future.result):
        assert future.done()
        return result(future)

    open_target(client, "model").close()
    with (
        contextlib.ExitStack() as pauses,
        pytest.raises(fp8d.BusyError, match="not sent"),
        fp8d.connect(daemon.socket, timeout=2) as hasty,
    ):
        stream_activations(open_target(hasty, "model"), source(), steps=9999, report=stall)


def test_a_successor_ends_it(client, daemon):
    model = open_target(client, "model")
    with (
        fp8d.connect(daemon.socket) as successor,
        pytest.raises(fp8d.OutOfOrderError, match="another client"),
    ):
        stream_activations(
            model, source(), steps=999, report=lambda *_: open_target(successor, "model")
        )
