"""Ends a batch: says when that is due, and joins its chunks' results into its output."""

import hashlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from quickthaw import NotFound, Unavailable
from quickthaw.artifact.records import digest

from .. import files, outputs, streaming
from ..job import CANCELLED, COMPLETED, EXPIRED, Job, Json, Outcome
from ..service import JobService
from .batch import COMMAND_LINE, Plan, chunk_id, early_status
from .parts import Parts, Result, Saved
from .usage import Usage

_UNANSWERED = {
    CANCELLED: "the batch was cancelled before it had run",
    EXPIRED: "the batch expired before it had run; put it in a new batch",
}


def is_due(jobs: JobService, batch: Job) -> bool:
    """Says whether a batch has been cancelled, has expired, or has a result for every line."""
    if early_status(batch):
        return True
    # Chunks end roughly in order, so for most of them this read avoids a listing.
    last = jobs.store.read(chunk_id(batch, len(Plan.of(batch).sizes) - 1))
    if not last or not last.ended:
        return False
    return _is_whole(batch, Parts(jobs.store.backend, batch.id).saved())


def finish(jobs: JobService, batch: Job) -> Outcome:
    """Writes a batch's output. The command line writes its own, from the parts."""
    plan, parts = Plan.of(batch), Parts(jobs.store.backend, batch.id)
    saved, facts = parts.saved(), {"finalizing_at": int(time.time())}
    status = early_status(batch)
    if _is_whole(batch, saved) and status != CANCELLED:
        status = COMPLETED
    if not status:
        raise Unavailable("the batch still has lines to run")
    answered = sum(each.lines - each.failed for each in saved.values())
    result: Json = facts | {"completed": answered, "failed": sum(plan.sizes) - answered}
    if batch.caller != COMMAND_LINE:
        # S3's ETag is a hash, so an output that repeated an older one would look like no change.
        suffix = f"_{batch.id[-32:]}" if batch.input_version else ""
        usage = Usage()
        with streaming.temporary_file() as output, streaming.temporary_file() as errors:
            for each in _in_order(parts, plan, saved, status):
                (errors if each.error and not plan.output else output).write(each.output(suffix))
                if each.response:
                    usage.add(each.response)
            result["usage"] = usage.view()
            if plan.output:
                output.flush()
                outputs.write(jobs.store, batch, plan.output, Path(output.name))
                result["output_file_id"] = plan.output
            else:
                result["output_file_id"] = _add_file(jobs, batch, "output", output)
                result["error_file_id"] = _add_file(jobs, batch, "error", errors)
    return Outcome(status, json.dumps(result).encode())


def clean_up(jobs: JobService, batch: Job) -> None:
    """Deletes the parts of a batch that has ended, unless the command line may resume from them."""
    if batch.caller != COMMAND_LINE:
        Parts(jobs.store.backend, batch.id).delete()


def _is_whole(batch: Job, saved: dict[int, Saved]) -> bool:
    return sum(each.lines for each in saved.values()) == sum(Plan.of(batch).sizes)


def _in_order(parts: Parts, plan: Plan, saved: dict[int, Saved], status: str) -> Iterator[Result]:
    """Yields one result for each line, which is an error if the line has not run."""
    try:
        for index, size in enumerate(plan.sizes):
            with parts.results(saved.get(index)) as results:
                for line in parts.lines(index) if len(results) < size else ():
                    if not results.has(line.number):
                        error = line.error or (f"batch_{status}", _UNANSWERED[status])
                        results.add(Result.failure(line, *error))
                yield from map(results.get, results.numbers())
    except NotFound as error:
        raise Unavailable(f"a chunk has just saved more results: {error}") from None


def _add_file(jobs: JobService, batch: Job, kind: str, content: IO[bytes]) -> str | None:
    """Stores a file unless it is empty.

    Its id follows from its content. So attempts that agree make one file, and a stalled attempt
    with older results cannot replace newer ones.
    """
    if not (size := content.tell()):
        return None
    seconds = Plan.of(batch).output_seconds or jobs.lifetime
    file = files.new_file(f"{batch.id}_{kind}.jsonl", "batch_output", size, seconds)
    content.seek(0)
    hashed = hashlib.file_digest(cast(Any, content), "sha256").digest()
    file = file._replace(id=f"file-{batch.id[-32:-16]}{digest(batch.id, kind, hashed)[:16]}")
    files.Files(jobs.store, batch.caller).add(file, content)
    return file.id
