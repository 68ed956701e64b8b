"""Runs any task over a Ray dataset, as a class for `Dataset.map_batches`."""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, cast

import pyarrow
import ray
from ray.data.block import BlockAccessor

from quickthaw import InvalidRequest, Unavailable

from .api import Service
from .app import json_text
from .app.context import CallContext
from .app.models.deployment import Deployment
from .app.models.served import ServedModels
from .app.response import Response
from .app.routing import NO_TARGET, Target
from .jobs.batches import lines
from .jobs.batches.chunk import LINES_AT_ONCE
from .jobs.failures import with_retries

__all__ = ["Predictor", "read_batch_file"]

Row = dict[str, Any]

_CALLER = "(ray)"  # one caller, so that rows share the prefix cache


def read_batch_file(paths: str | list[str], **options: Any) -> ray.data.Dataset:
    """Reads OpenAI batch files into the columns `custom_id` and `text`, which is the whole line.

    Ray's `read_json` would merge the fields of different lines' schemas and tools, and `read_text`
    would also end a line at a U+2028 inside a prompt.
    """
    return ray.data.read_binary_files(paths, include_paths=True, **options).flat_map(_lines)


def _lines(file: Row) -> Iterator[Row]:
    if not file["bytes"]:  # as when it is one of many shards
        return
    try:
        for _, content in lines.texts(iter([file["bytes"]])):
            text, custom_id = content.decode(), ""
            with suppress(InvalidRequest):  # `Predictor` reports it
                custom_id = str(_parse(text).get("custom_id", ""))
            yield {"custom_id": custom_id, "text": text}
    except UnicodeDecodeError:
        raise InvalidRequest(f"{file['path']} is not UTF-8 text; save it as UTF-8") from None
    except lines.BadFile as error:
        raise InvalidRequest(f"{file['path']}: {error}") from None


def _parse(line: str) -> Row:
    return json_text.parse_object(line.encode(), "the request")


class _Result(NamedTuple):
    response: bytes | None
    error: str | None


class Predictor:
    """Answers each row of a batch, and adds the columns `response` (JSON text) and `error`."""

    def __init__(
        self,
        model: str,
        preprocess: Callable[[Row], Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        """Loads the model, with the `options` of `quickthaw.load`.

        `preprocess` turns a row into a request's body, or into `{"url": ..., "body": ...}`.
        Without it, the column `text` holds the requests, as from `read_batch_file`.
        """
        self._preprocess = preprocess
        cpus = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
        models = ServedModels.of(model, **{"threads": max(cpus, 1), **options})
        self.model = cast(Deployment, models.only).first()
        self.model.wait()
        self._app = Service(models).app
        self._pool = ThreadPoolExecutor(LINES_AT_ONCE)

    def __call__(self, batch: Any) -> pyarrow.Table:
        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        for name in set(_Result._fields) & set(table.column_names):
            raise InvalidRequest(f"the dataset already has a column {name!r}; rename it")
        requests: list[str | None]
        if self._preprocess:
            rows = map(self._preprocess, table.to_pylist())
            requests = [json.dumps(each, default=_array_as_list) for each in rows]
        elif "text" in table.column_names:
            requests = table["text"].to_pylist()
        else:
            raise InvalidRequest(
                "the dataset has no column 'text'; give preprocess, which makes a request of a "
                "row, or read an OpenAI batch file with read_batch_file"
            )
        results = list(self._pool.map(self._answer, requests))
        for name in _Result._fields:
            column = [getattr(each, name) for each in results]
            table = table.append_column(name, pyarrow.array(column, pyarrow.string()))
        return table

    def _answer(self, request: str | None) -> _Result:
        """Runs one row's request. Raises only if the row is not at fault, so that Ray can retry."""
        try:
            target = self._app.target(request and _parse(request), CallContext(caller=_CALLER))
            if not target:
                raise InvalidRequest(f"the request is for no route; {NO_TARGET}")
            self._app.routes.task_route(target.method, target.path)
        except InvalidRequest as error:
            return _Result(None, str(error))
        response = with_retries(lambda: self._execute(target))
        if not response.error:
            return _Result(response.encode().body, None)
        if response.status == 503:
            raise Unavailable(str(response.error))
        return _Result(None, str(response.error))

    def _execute(self, target: Target) -> Response:
        context = CallContext(caller=_CALLER, is_job=True, can_stream=False)
        return self._app.execute(target.path, target.body, context)


def _array_as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"preprocess gave a {type(value).__name__}; give only JSON's types")
    return value.tolist()
