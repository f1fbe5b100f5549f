"""Iterators whose items are computed on other threads, ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext


def prefetch_items[T](items: Iterator[T]) -> Generator[T, None, None]:
    """Yield `items`, computing each on another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item


def map_ahead[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, pool: Executor | None = None
) -> Generator[R, None, None]:
    """Yield `function` of each of `items` in order, computed on `worker_count` threads.

    `items` is iterated on the consumer's thread, up to `worker_count` items ahead. The threads are
    those of `pool`, if it is given.
    """
    pending: deque[Future[R]] = deque()
    with nullcontext(pool) if pool else ThreadPoolExecutor(worker_count) as executor:
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                if len(pending) > worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])
