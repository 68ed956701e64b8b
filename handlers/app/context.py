"""What a handler tells the application about one call."""

import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

# These callers stand for everybody whom a host or a gateway lets in, and so for many users.
ANONYMOUS, LAMBDA, RUNPOD = "anonymous", "lambda", "runpod"
SHARED_CALLERS = ANONYMOUS, LAMBDA, RUNPOD
BUCKETS = "(buckets)"  # the caller of the jobs for objects that land in a bucket

_POLL_SECONDS = 0.05


def is_internal(caller: str) -> bool:
    """Says whether a caller is quickthaw's own, such as `(batches)`. No key has such a name."""
    return caller.startswith("(")


class ChildEvent(threading.Event):
    """An event that also counts as set once its parent is. Setting it leaves the parent alone."""

    def __init__(self, parent: threading.Event) -> None:
        super().__init__()
        self.parent = parent

    def is_set(self) -> bool:
        return super().is_set() or self.parent.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        ends_at = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.is_set() and (left := ends_at - time.monotonic()) > 0:
            super().wait(min(left, _POLL_SECONDS))
        return self.is_set()


@dataclass(eq=False, kw_only=True)
class CallContext:
    """Says who is calling, and how long the work may take."""

    headers: Mapping[str, str] = field(default_factory=dict)  # with names in lower case
    query: Mapping[str, str] = field(default_factory=dict)  # the URL's query string, decoded
    id: str | None = None  # the host's id for the request, or the job's id
    deadline: float | None = None  # the `time.time()` at which the task is stopped
    caller: str | None = None  # set if the host itself has checked who is calling
    is_local: bool = False  # whether only this machine can have sent the request
    may_freeze: bool = False  # whether the host may freeze the process after the reply
    can_stream: bool = True
    is_job: bool = False  # whether a worker is running the request
    batch: str | None = None  # the id of the batch, if the request is one of its lines
    model: str | None = None  # a name that the job requires, in place of its body's
    cancelled: threading.Event = field(default_factory=threading.Event)
    """The handler sets this event when the client has gone."""
    parent: "CallContext | None" = None  # the request whose route has made this call

    def expire(self) -> None:
        """Moves the deadline to now, which stops the task."""
        self.deadline = time.time()
        self.cancelled.set()

    def has_expired(self) -> bool:
        if self.parent and self.parent.has_expired():
            return True
        return self.deadline is not None and time.time() >= self.deadline
