"""`python -m quickthaw.handlers.runpod` serves the API as a worker of RunPod's queue."""

import json
import sys
from collections.abc import AsyncIterator, Generator, Mapping
from contextlib import aclosing, closing
from typing import Any
from urllib.parse import parse_qsl

from quickthaw import InvalidRequest, QuickthawError

from . import hosting
from .app import json_text, logs
from .app.context import RUNPOD, CallContext
from .app.response import Response
from .app.routing import NO_TARGET
from .bridge import from_thread

__all__ = ["handler"]

_JOBS_AT_ONCE = 8

Output = dict[str, Any] | str  # a whole reply or an error, or a stream's server-sent events


async def handler(job: Mapping[str, Any]) -> AsyncIterator[Output]:
    """Yields a job's outputs. The SDK streams and overlaps jobs only from an async generator."""
    context = CallContext(id=job.get("id"), caller=RUNPOD)  # RunPod has checked the caller
    try:
        async with aclosing(from_thread(_outputs(job.get("input"), context))) as outputs:
            async for ready in outputs:
                # The SDK posts each output, so the tokens that came meanwhile go as one.
                if text := "".join(each for each in ready if isinstance(each, str)):
                    yield text
                for reply in (each for each in ready if not isinstance(each, str)):
                    yield reply
    finally:
        context.cancelled.set()


def _respond(body: Any, context: CallContext) -> Response:
    """Runs a RunPod job, whose input is a request body or a wrapped /openai/v1 request."""
    service = hosting.service()
    is_wrapped = isinstance(body, dict) and body.keys() & {"openai_route", "openai_input"}
    path = None
    if is_wrapped:
        path, body = body.get("openai_route"), body.get("openai_input")
    if path:
        from .api import Request

        path, _, query = str(path).partition("?")
        request = Request(
            "POST" if body else "GET",
            path,
            {},
            json.dumps(body).encode,
            query=dict(parse_qsl(query)),
            id=context.id,
            caller=context.caller,
            cancelled=context.cancelled,
        )
        return service.handle(request, encode=False)
    if not (target := service.app.target(body, context)):
        raise InvalidRequest(f"the input is for no route; {NO_TARGET}")
    return service.app.execute(target.path, target.body, context, target.method)


def _outputs(body: object, context: CallContext) -> Generator[Output, None, None]:
    """Yields a job's outputs. An `error` fails the job, and the SDK keeps only its text."""
    try:
        response = _respond(body, context)
    except QuickthawError as error:
        yield {"error": str(error)}
        return
    if response.stream:
        with closing(response.stream):
            yield from map(bytes.decode, response.stream)
    elif response.error:
        yield {"error": str(response.error)}
    else:
        yield response.body.decode() or json_text.plain(response.content)


def _main() -> None:
    logs.install()
    try:
        hosting.service()  # the weights arrive while the SDK is being imported
        import runpod
    except QuickthawError as error:
        sys.exit(f"quickthaw: {error}")
    except ImportError as error:
        sys.exit(f"quickthaw: RunPod's SDK cannot be imported ({error}); pip install runpod")
    runpod.serverless.start(
        {
            "handler": handler,
            "return_aggregate_stream": True,  # or /run and /runsync would give no output
            "concurrency_modifier": lambda _: _JOBS_AT_ONCE,
        }
    )


if __name__ == "__main__":
    _main()
