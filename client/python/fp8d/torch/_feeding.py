"""Streams a language model's activations into the daemon, each batch once."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from .._errors import BadRequestError, DisconnectedError, Error, OutOfOrderError, TimedOutError
from .._future import Future
from .._model import Model
from .._results import Position
from .._stream import Stream
from ._activations import Activations, Batch

Report = Callable[[int, Any], object]

_SETBACKS = DisconnectedError, OutOfOrderError
_UNANSWERED = DisconnectedError, TimedOutError
_MAX_SETBACKS = 8  # to the same place


def stream_activations(
    target: Model | Stream,
    activations: Activations,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    new_run: bool = False,
    report: Report | None = None,
) -> int:
    """Trains a model or a stream's members, saves them, and gives the number of the last batch.

    `epochs` and `steps` are totals; with neither it is one epoch. It goes on from the target's
    cursor, so after this process was killed, call it again. After a crash of the daemon or a
    restore it goes back by itself. A target that has trained on anything else needs `new_run`.

    `report` is given each batch's number and result, in order; again, for one that is sent again.
    """
    position, furthest, setbacks = target.position(), -1, 0
    while True:
        try:
            start = _find_start(target, activations, position, new_run)
            end = _send(target, activations.batches(start, epochs=epochs, steps=steps), report)
            _save(target, end or position.cursor)
            return activations.step_of(end or start)
        except _SETBACKS as error:
            cause = error.__cause__
            if isinstance(cause, Error) and not isinstance(cause, _SETBACKS):
                raise cause from None  # a batch was refused, and would be again
            position = target.reopen()
            setbacks = 1 if position.seq > furthest else setbacks + 1
            furthest = max(furthest, position.seq)
            if setbacks > _MAX_SETBACKS:
                raise


def _find_start(
    target: Model | Stream, activations: Activations, position: Position, new_run: bool
) -> bytes:
    if activations.knows(position.cursor):
        return position.cursor
    if new_run:
        return b""
    if position.cursor:
        raise BadRequestError(
            f"{target!r} has trained on another model, text, layer, mask, block size or seed: "
            "give new_run=True to go on with these from their start"
        )
    if isinstance(target, Model) and target.info.step:
        raise BadRequestError(
            f"{target!r} has taken {target.info.step} steps, but writer '{position.writer}' has "
            "no cursor: open it with the writer= of that run, or give new_run=True"
        )
    return b""


def _send(target: Model | Stream, batches: Iterable[Batch], report: Report | None) -> bytes:
    """Gives the last cursor, if any. The daemon works on one batch while the next is cut."""
    cursor = b""
    under_way: collections.deque[tuple[int, Future[Any]]] = collections.deque()

    def collect(*, wholly: bool) -> None:
        while under_way and (wholly or under_way[0][1].done()):
            step, future = under_way[0]
            result = future.result()
            under_way.popleft()
            if report:
                report(step, result)

    try:
        for batch in batches:
            cursor = batch.cursor
            under_way.append((batch.step, target.submit_train(batch.x, batch.y, cursor=cursor)))
            collect(wholly=False)
        collect(wholly=True)
    except Error as error:
        if not isinstance(error, _UNANSWERED):
            _dismiss(future for _, future in under_way)
        raise
    return cursor


def _dismiss(futures: Iterable[Future[Any]]) -> None:
    """A target neither trains nor closes until the calls behind a refused one are collected."""
    refused = False
    for future in futures:
        if not refused and not future.done():
            return
        try:
            future.result()
        except _UNANSWERED:
            return
        except Error:
            refused = True


def _save(target: Model | Stream, cursor: bytes) -> None:
    if target.position().durable_cursor != cursor:
        target.checkpoint()
    if (position := target.position()).durable_cursor != cursor:
        raise OutOfOrderError(f"{target!r} went back before its last batch was saved", position)
