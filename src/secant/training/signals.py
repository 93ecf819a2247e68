"""Defers SIGINT and SIGTERM to the end of the iteration, where the state of the optimizer is consistent.

A terminal sends Ctrl-C to the whole process group, but a DataLoader's workers must supply the rest of the iteration, so
they ignore it. `worker_init_fn` runs too late for that: a new process first imports modules and unpickles the dataset.
"""

import contextlib
import copy
import multiprocessing
import operator
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader


@contextlib.contextmanager
def defer_signals(received: set[int], include_sigterm: bool) -> Iterator[None]:
    """Add the signals to `received`. After a SIGTERM, the process exits at the end of this block.

    A second SIGINT raises immediately. A signal that the program ignores or handles itself is not deferred.
    """

    def record_signal(number: int, _: object) -> None:
        received.add(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    defaults: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    if include_sigterm:
        defaults[signal.SIGTERM] = signal.SIG_DFL
    is_main_thread = threading.current_thread() is threading.main_thread()
    deferred = [number for number in defaults if is_main_thread and signal.getsignal(number) is defaults[number]]
    for number in deferred:
        signal.signal(number, record_signal)
    try:
        yield
    finally:
        for number in deferred:
            if signal.getsignal(number) is record_signal:
                signal.signal(number, defaults[number])
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # PID 1 of a container ignores the signal


def protect_workers(loader: DataLoader[Any]) -> None:
    """Modify `loader` so that its workers ignore SIGINT. Start them with `start_workers`."""
    if loader.num_workers:
        context: Any = copy.copy(loader.multiprocessing_context or multiprocessing.get_context())
        context.Process = partial(_create_process, context.Process)
        loader.multiprocessing_context = context


def start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Return `iter(loader)`. Under "fork" and "spawn", the workers inherit a signal mask that blocks SIGINT."""
    method = loader.multiprocessing_context.get_start_method() if loader.num_workers else None
    # A fork server would pass the mask on to all later processes of the program.
    if method not in ("fork", "spawn") or not hasattr(signal, "pthread_sigmask"):
        return iter(loader)
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


class _IgnoreSigint:
    def __reduce__(self) -> tuple[Any, ...]:
        return signal.signal, (signal.SIGINT, signal.SIG_IGN)


class _ProcessName(str):
    """Unpickling this string sets SIGINT to SIG_IGN. A new process unpickles its name before it imports `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((str(self), _IgnoreSigint()), 0)


def _create_process(process_type: Callable[..., Any], **options: Any) -> Any:
    process = process_type(**options)
    process.name = _ProcessName(process.name)
    return process
