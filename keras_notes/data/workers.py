"""Generates batches in worker processes, as one core can't synthesise as fast as a GPU trains."""

import multiprocessing
import pickle
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import Empty, Full
from typing import Any

from keras_notes.core.errors import ModelError

QUEUE_SIZE = 8  # batches per worker
QUEUE_TIMEOUT_SECONDS = 1  # between checks that the other process is alive


def interleave_workers(factories: Sequence[Callable[[], Iterator[Any]]]) -> Iterator[Any]:
    """Run each infinite iterator that `factories` create in its own process, and yield their items round-robin."""
    context = multiprocessing.get_context("spawn")  # a fork would inherit the backend's threads and locks
    workers: list[tuple[BaseProcess, Any]] = []
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:  # the factories share hundreds of MB of audio
            with (path := Path(temporary_directory, "streams")).open("wb") as file:
                pickle.dump(factories, file, pickle.HIGHEST_PROTOCOL)
            for index in range(len(factories)):
                queue = context.Queue(QUEUE_SIZE)
                process = context.Process(target=_run_worker, args=(path, index, queue), daemon=True)
                process.start()
                workers.append((process, queue))
            first_items = [_receive_item(*worker) for worker in workers]
        yield from first_items
        yield from (_receive_item(*worker) for worker in cycle(workers))
    finally:
        for worker, _ in workers:
            worker.kill()
            worker.join()


def _receive_item(worker: BaseProcess, queue: Any) -> Any:
    while worker.is_alive():
        with suppress(Empty):
            return queue.get(timeout=QUEUE_TIMEOUT_SECONDS)
    raise ModelError(f"data loader worker exited unexpectedly with exit code {worker.exitcode}")


def _run_worker(factories_path: Path, index: int, queue: Any) -> None:
    parent: Any = multiprocessing.parent_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    queue.cancel_join_thread()
    with factories_path.open("rb") as file:
        create_iterator = pickle.load(file)[index]
    for item in create_iterator():
        while parent.is_alive():
            with suppress(Full):
                queue.put(item, timeout=QUEUE_TIMEOUT_SECONDS)
                break
        else:
            return
