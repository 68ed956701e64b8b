"""Defines a batch's plan, and the shape in which OpenAI's client sees the batch."""

import json
import time
from typing import NamedTuple, Self

from quickthaw.artifact import records

from ..job import CANCELLED, CHUNK, COMPLETED, EXPIRED, FAILED, Job, Json

COMMAND_LINE = "(batches)"  # the caller of `quickthaw batch`; no key can have this name


class Plan(NamedTuple):
    """Holds what is settled when a batch is created. It is the `outline` of the batch's job."""

    endpoint: str | None = None
    hours: float = 24
    input: str = ""  # a file's id, or an object's URL
    output: str | None = None  # the URL of an object that gets every result, in place of files
    output_seconds: float | None = None
    sizes: list[int] = []  # noqa: RUF012 (the number of lines in each chunk)

    @classmethod
    def of(cls, batch: Job) -> Self:
        return records.known(cls, json.loads(batch.outline or "{}"))


def expires(batch: Job) -> float:
    return batch.created + Plan.of(batch).hours * 3600


def early_status(batch: Job) -> str | None:
    """Returns the status with which a batch must end now, even if lines are left."""
    if batch.cancelling:
        return CANCELLED
    return EXPIRED if time.time() > expires(batch) else None


def chunk_id(batch: Job, index: int) -> str:
    """Returns a chunk's id, which holds its group in the queue and its index."""
    caller, own = records.digest(batch.caller), records.digest(batch.id, batch.created)
    return f"{CHUNK}_{caller[:8]}{own[:16]}{index:08x}"


def chunk_index(id: str) -> int:
    return int(id[-8:], 16)


def view(batch: Job, answered: int = 0, failed: int = 0) -> Json:
    """Returns OpenAI's batch object. The counts that are given apply only until it ends."""
    plan, ended = Plan.of(batch), batch.ended and int(batch.ended)
    total, result = sum(plan.sizes), json.loads(batch.result or "{}")
    answered, failed = result.get("completed", answered), result.get("failed", failed)
    if ended:
        status = batch.status
    elif batch.cancelling:
        status = "cancelling"
    elif batch.started:
        status = "finalizing" if answered + failed == total else "in_progress"
    else:
        status = "validating"
    endings = (COMPLETED, FAILED, EXPIRED, CANCELLED)
    return {
        "id": batch.id,
        "object": "batch",
        "status": status,
        "endpoint": plan.endpoint,
        "model": batch.model,
        "input_file_id": plan.input,
        "output_file_id": result.get("output_file_id"),
        "error_file_id": result.get("error_file_id"),
        "errors": batch.error and {"object": "list", "data": [batch.error]},
        "completion_window": f"{plan.hours:g}h",
        "request_counts": {"total": total, "completed": answered, "failed": failed},
        "usage": result.get("usage"),
        "metadata": json.loads(batch.metadata or "{}"),
        "created_at": int(batch.created),
        "in_progress_at": batch.started and int(batch.started),
        "expires_at": int(expires(batch)),
        "cancelling_at": batch.cancelling and int(batch.cancelling),
        "finalizing_at": result.get("finalizing_at"),
        **{f"{each}_at": ended if status == each else None for each in endings},
    }
