"""Runs a function in a fresh interpreter, in steps that each have a time limit.

A fork can't use CUDA. `multiprocessing` would run the user's script again, and refuses to start
from a daemonic worker.
"""

import contextlib
import enum
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn, TypeVar

from dualpath.runtime import notices

Task = TypeVar("Task")

_MAIN = "import sys; sys.path[:] = sys.argv[2:]; import dualpath.runtime.child as c; c.serve()"
_GRACE_SECONDS = 30
_LAST_WORDS = 400


class Step(NamedTuple):
    doing: str
    seconds: float


class Cause(enum.Enum):
    TIMEOUT = enum.auto()
    CRASH = enum.auto()
    ERROR = enum.auto()  # The function raised an exception.
    OUTSIDE = enum.auto()  # The process could not start, or another one ended it.


class Failure(NamedTuple):
    step: Step
    cause: Cause
    detail: str

    def __str__(self) -> str:
        return f"while {self.step.doing}, {self.detail}"


class Outcome(NamedTuple):
    values: list[Any]
    failure: Failure | None


class _End(NamedTuple):
    error: str | None


# Importing torch from a network drive can take minutes.
_START = Step("starting a child process", 300)


def run(
    function: Callable[[Task], Iterator[object]], task: Task, variables: Mapping[str, str]
) -> Outcome:
    """Collects what the generator `function(task)` yields. A `Step` starts a new time limit.

    The child has this process's import path and environment, with `variables` on top. However this
    function ends, the child is gone by then.
    """
    with contextlib.ExitStack() as stack:
        try:
            request, output = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            pickle.dump((function, task), request)
            request.seek(0)
            reader, writer = map(stack.enter_context, Pipe(duplex=False))
            process = _start(request, output, writer.fileno(), variables)
        except OSError as error:
            return Outcome([], Failure(_START, Cause.OUTSIDE, f"it met {_summary(error)}"))
        stack.callback(_stop, process)
        writer.close()
        return _follow(process, reader, output)


def _start(
    request: IO[bytes], output: IO[bytes], pipe: int, variables: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    # The program may have left the folder that it imported the package from.
    search = [*map(str, sys.path), str(Path(__file__).parents[2])]
    return subprocess.Popen(
        [sys.executable or "", "-c", _MAIN, str(pipe), *search],
        stdin=request,
        stdout=output,
        stderr=output,
        pass_fds=[pipe],
        env={**os.environ, **variables},
        start_new_session=True,  # Ctrl-C is for the parent, and the group includes any compiler.
    )


def _follow(process: "subprocess.Popen[bytes]", reader: Connection, output: IO[bytes]) -> Outcome:
    values: list[Any] = []
    step = _START
    while reader.poll(step.seconds):
        try:
            message = pickle.loads(reader.recv_bytes())
        except (EOFError, OSError):
            return Outcome(values, _death(process, step, output))
        if isinstance(message, _End):
            failure = Failure(step, Cause.ERROR, f"it met {message.error}")
            return Outcome(values, failure if message.error else None)
        if isinstance(message, Step):
            step = message
        else:
            values.append(message)
    return Outcome(values, _timeout(step))


def _timeout(step: Step) -> Failure:
    return Failure(step, Cause.TIMEOUT, f"it did not finish in {step.seconds:g} s")


def _death(process: "subprocess.Popen[bytes]", step: Step, output: IO[bytes]) -> Failure:
    try:
        status = process.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        return _timeout(step)
    if -status == signal.SIGALRM:
        return _timeout(step)
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    output.seek(0)
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    detail = f"the process ended ({how}) {last_line[:_LAST_WORDS]}".strip()
    # Any other signal was sent to it, as SIGKILL is when memory runs out.
    own = signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT
    return Failure(step, Cause.CRASH if status >= 0 or -status in own else Cause.OUTSIDE, detail)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    # A driver that never lets the child go must not hold the parent too.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)


def serve() -> NoReturn:
    """The child's main function."""
    writer = Connection(int(sys.argv[1]), readable=False)
    os.set_inheritable(writer.fileno(), False)
    notices.logger.disabled = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    end = _End(None)
    try:
        function, task = pickle.load(sys.stdin.buffer)
        for message in function(task):
            if isinstance(message, Step):
                # This ends a hung child whose parent was killed.
                signal.setitimer(signal.ITIMER_REAL, 2 * message.seconds)
            writer.send_bytes(pickle.dumps(message))
    except Exception as error:
        end = _End(_summary(error))
    writer.send_bytes(pickle.dumps(end))
    os._exit(0)  # An orderly exit could wait for a GPU that hangs.


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_LAST_WORDS]}"
