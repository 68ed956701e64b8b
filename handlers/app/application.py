"""The application: runs a plugin's route for a caller, within the limits and the deadline."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Protocol
from urllib.parse import parse_qsl

import quickthaw
from quickthaw import ApiError, InvalidRequest, TaskContext, TaskRoute

from .. import process
from . import json_text, parsing, routing
from .call import Call, Parts
from .context import ANONYMOUS, CallContext, ChildEvent, is_internal
from .cors import Cors
from .keys import Caller, Keys
from .limits import BodyReader, Limits
from .metrics import Metrics
from .models.catalog import Entry
from .models.deployment import Deployment
from .models.served import ServedModels
from .parsing import ParsedRequest
from .response import EVENT_STREAM, JSON, Response, server_sent_event
from .running import TaskResults

_PREFERENCE = re.compile(r"(^|,)\s*respond-async\s*($|[,;])", re.IGNORECASE)
_STREAM_HEADERS = {
    "Content-Type": EVENT_STREAM,
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class JobLayer(Protocol):
    """Declares what the application calls on the job service, to avoid an import cycle."""

    def submit_job(self, call: Call, parsed: ParsedRequest) -> Response: ...

    def hand_over_build(self, deployment: Deployment) -> None:
        """Turns the build under way into a job if this host takes jobs, and then raises a 503."""

    def plugin_app(self, call: Call, on_load: Callable[[int], None]) -> quickthaw.App:
        """Returns the public `App` for a route. `on_load` gets the total bytes that it loads."""


class App:
    """Answers requests with the served models. Its methods block, and are thread-safe."""

    def __init__(self, models: ServedModels, jobs: JobLayer, cors: Sequence[str] = ()) -> None:
        self.models, self._jobs = models, jobs
        self.cors = Cors(cors)
        self.keys, self.limits = Keys(self.cors), Limits()
        self.metrics = Metrics(lambda: self.limits.slots.held)
        self.routes = routing.RouteTable(models.wait_for_reads)
        self._has_answered = False

    def execute(
        self, path: str, body: object, context: CallContext, method: str = "POST"
    ) -> Response:
        """Runs a route on a body, which is JSON data or its bytes. A failure is a response too."""

        def read(_: object) -> bytes:
            # The limits on a body's size, nesting and numbers are checked on its text.
            return body if isinstance(body, bytes) else json_text.dumps(body).encode()

        path, _, query = path.partition("?")
        context.query = dict(parse_qsl(query))
        match = routing.match(self.routes.names, method, path)
        call = self.new_call(context, method, match)
        return call.run(self.dispatch(call, match, read))

    def target(self, body: object, context: CallContext) -> routing.Target | None:
        """Finds the route for a body that came with no path.

        If several routes claim it, this waits for its model, until the context's deadline.
        """

        def main_task(name: object) -> str | None:
            caller, cancelled = context.caller or ANONYMOUS, ChildEvent(context.cancelled)
            return self.models.main_task(context.model or name, caller, context.deadline, cancelled)

        return self.routes.target(body, main_task)

    def new_call(self, context: CallContext, method: str, match: routing.Match) -> Call:
        only = self.models.only
        return Call(context, method, match.path, only.name if only else "", self.metrics)

    def authenticate(self, call: Call) -> None:
        call.identify(self.keys.caller(call.context))

    def choose_model(self, call: Call, fields: Mapping[str, Any]) -> Entry:
        """Returns the model or adapter that is to answer a request, and notes it for the log."""
        context, caller, catalog = call.context, call.caller.name, self.models.catalog
        name = context.model or fields.get("model")
        # A caller's job that requires no model was accepted by a server that answers to any name.
        takes_any = context.is_job and not context.model and not is_internal(caller)
        if takes_any and not (isinstance(name, str) and catalog.find(name)):
            name = None
        call.entry = catalog.choose(name, caller, is_required=bool(context.model))
        call.request.model = call.entry.name
        return call.entry

    def dispatch(self, call: Call, match: routing.Match, read: BodyReader) -> Parts:
        """Checks the caller's key, reads the body, and runs the plugin's route."""
        if match.name:
            call.route = self.routes[match.name]
        match.check()
        if call.route.needs_key:
            self.authenticate(call)
        else:
            call.identify(Caller(ANONYMOUS))
        if not call.context.is_job:
            self.limits.replies.check(call.caller.name)
        route, context = call.route, call.context
        with ExitStack() as stack:
            # Saved state takes memory as a body does. A job never causes a 429.
            quota = self.limits.bodies.holding(call.caller.name, 0, force=context.is_job)
            app = self._jobs.plugin_app(call, on_load=stack.enter_context(quota))
            if isinstance(route, TaskRoute):
                stack.callback(process.end_start_up)
                fields = stack.enter_context(self._admitted(call, read))
                if not context.is_job:  # a job's body has the path's parameters already
                    fields |= match.parameters
                parsed = parsing.parse(match.path, route, fields, app)
                yield from self._answer(call, parsed, app, stack)
                return
            has_body = route.Body is not None and not match.name.startswith(("GET", "DELETE"))
            given = stack.enter_context(self._admitted(call, read)) if has_body else context.query
            body = parsing.validate_body(route, {**given, **match.parameters}, not has_body)
            self._set_deadline(context)
            yield Response.of_reply(route.handle(body, app), route)

    def preload(self) -> None:
        """Imports the routes and their validation, so that the first request need not."""
        from . import validation  # noqa: F401

        list(self.routes.task_routes())

    @contextmanager
    def _admitted(self, call: Call, read: BodyReader) -> Iterator[dict[str, Any]]:
        """Yields the parsed body, and holds the request's share of the quotas meanwhile."""
        if call.context.is_job:  # a job never causes a 429, since its worker limits how many run
            yield json_text.parse_object(read(lambda _: None))
            return
        length = call.context.headers.get("content-length", "")
        content_type = call.context.headers.get("content-type", "")
        with self.limits.admit(call.caller.name, read, length, call.route) as content:
            yield parsing.read_fields(call.route, content_type, content)

    def _answer(
        self, call: Call, parsed: ParsedRequest, app: quickthaw.App, stack: ExitStack
    ) -> Parts:
        context, route = call.context, parsed.route
        entry, request = self.choose_model(call, parsed.fields), self.limits.apply(parsed.call)
        if not context.is_job and _wants_job(context, parsed.fields):
            yield self._jobs.submit_job(call, parsed)
            return
        if parsed.call.stream and not context.can_stream:
            raise InvalidRequest(
                "a direct invocation cannot stream; leave out stream, or use a Function URL"
            )
        if not context.is_job:  # the request holds its first slot already
            more = parsed.call.sequences - 1
            stack.enter_context(self.limits.slots.holding(call.caller.name, more))
        results = self._start(call, entry, parsed, request, app, stack)
        if parsed.call.stream:
            results.prefetch()  # so that a failure before the first result gets its own status
            yield Response(200, dict(_STREAM_HEADERS))
            for event in route.events(parsed.body, results):
                if chunk := server_sent_event(event):
                    yield chunk
        else:
            # A job's result is always JSON, in which a text is a string.
            content_type = JSON if context.is_job else route.content_type(parsed.body)
            response = Response.of(route.reply(parsed.body, results), content_type=content_type)
            response.incomplete, response.has_results = results.incomplete, bool(results.count)
            response.loaded = results.loaded if context.is_job else None
            yield response

    def _start(
        self,
        call: Call,
        entry: Entry,
        parsed: ParsedRequest,
        request: Mapping[str, Any],
        app: quickthaw.App,
        stack: ExitStack,
    ) -> TaskResults:
        """Starts the task, and waits until it has accepted the request."""
        context, models = call.context, self.models
        self._set_deadline(context)
        call.request.is_cold = not self._has_answered or not models.is_warm(entry)
        salt = self.keys.cache_salt(call.caller, parsed.fields)
        task_context = TaskContext(call.request, context.cancelled, salt)
        results = TaskResults(models, entry, parsed.route, request, task_context, context, app)
        if not stack.enter_context(closing(results)).start():
            if context.may_freeze and (waited := models.peek(entry)) and waited.is_building:
                self._jobs.hand_over_build(waited)
            message = "the deadline came before the model had taken the prompt; try again"
            raise ApiError(503, message, "model_loading", {"Retry-After": "5"})
        self._has_answered, call.results = True, results
        return results

    def _set_deadline(self, context: CallContext) -> None:
        """Applies QUICKTHAW_TIMEOUT_SECONDS, which is not meant for jobs."""
        if self.limits.seconds and not context.is_job:
            context.deadline = min(context.deadline or math.inf, time.time() + self.limits.seconds)


def prefers_async(context: CallContext) -> bool:
    """Says whether the request has the header `Prefer: respond-async`."""
    return bool(_PREFERENCE.search(context.headers.get("prefer", "")))


def _wants_job(context: CallContext, fields: Mapping[str, Any]) -> bool:
    is_asked = fields.get("webhook") is not None or bool(fields.get("background"))
    return is_asked or prefers_async(context)
