"""A child process that holds one object and runs its methods, so that a crash or a hang costs only that process.

It is started with `python -m`, not by multiprocessing, which would run the user's script a second time. So
requests are cloudpickled, which carries a class from that script, or from inside a function, with them.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import IO, Any

import cloudpickle


class WorkerLost(Exception):
    """The process died, or failed in a way after which it cannot be trusted. It is gone."""


class WorkerStalled(WorkerLost):
    """The process missed its deadline, and was killed."""


class Refusal(Exception):
    """Raised in the worker for a failure after which it can go on. The parent raises the exception that this wraps."""


def _forward(stream: IO[bytes], inbox: queue.SimpleQueue[Any], at_end: Callable[[], object]) -> None:
    try:
        while True:
            inbox.put(pickle.load(stream))
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        at_end()


class Worker:
    """The parent's end. Replies come in the order of the requests, the first of which builds the object."""

    def __init__(self, factory: Callable[[], object]) -> None:
        request = cloudpickle.dumps(factory)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )
        self.pid, self.unanswered = self._process.pid, 0
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._write(request)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            _forward(stream, self._replies, lambda: self._replies.put(("died", None)))

    def _write(self, request: bytes) -> None:
        assert self._process.stdin
        self.unanswered += 1
        with contextlib.suppress(OSError, ValueError):  # it is dead, which `receive` reports
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()

    def send(self, method: str, *arguments: object) -> None:
        self._write(cloudpickle.dumps((method, arguments)))

    def answered(self) -> bool:
        """Whether `receive` would not have to wait."""
        return self._replies.qsize() >= self.unanswered or self._process.poll() is not None

    def receive(self, seconds: float) -> Any:
        """The reply to the last request."""
        value = None
        while self.unanswered:
            try:
                kind, value = self._replies.get(timeout=seconds)
            except queue.Empty:
                self.kill()
                raise WorkerStalled(f"no answer within {seconds:.3g} s") from None
            self.unanswered -= 1
            if kind == "refused":
                raise value
            if kind != "done":
                reason = value or self._exit_reason()
                self.kill()
                raise WorkerLost(reason)
        return value

    def _exit_reason(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        lines = []
        with contextlib.suppress(ValueError):  # closed by a kill from another thread
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        return ": ".join([f"the worker ended with status {self._process.returncode}", *lines[-1:]])

    def kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the driver
            self._process.wait(30)
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._log.close()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries and kernels print must not mix with the replies
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    # The pipe closes when the parent dies, however it dies. Leave then, even in the middle of a hang.
    threading.Thread(target=_forward, args=(sys.stdin.buffer, requests, lambda: os._exit(0)), daemon=True).start()
    served = None
    while True:
        reply: tuple[str, object]
        try:
            request = pickle.loads(requests.get())
            if served is None:
                served, reply = request(), ("done", None)
            else:
                reply = ("done", getattr(served, request[0])(*request[1]))
        except Exception as error:
            # This module is __main__ here, so its own Refusal is another class.
            from fp4tune.tuner.measure.worker import Refusal

            summary = traceback.format_exception_only(error)[0].strip().splitlines()[0]
            reply = ("refused", error.args[0]) if isinstance(error, Refusal) else ("failed", summary)
        replies.write(pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    _serve()
