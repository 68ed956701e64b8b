"""Handles one invocation, under either runtime: an HTTP event, a trigger's event, or a body."""

import time
from collections.abc import Collection, Mapping
from typing import Any

from quickthaw import ApiError, EventTrigger, QuickthawError, Route

from .. import hosting
from ..app import json_text, routing
from ..app.context import LAMBDA, CallContext
from ..app.response import Response
from . import modes
from .events import REST_API, HttpEvent, HttpTrigger, http_event

_MARGIN_SECONDS = 1  # to end the step, flush telemetry and send the reply
_LONGEST_WAIT_SECONDS = 900  # an older event is a sample or a replay, whose time means nothing
_SERVICE_FIELDS = {"Records", "records", "detail-type", "awslogs"}
_UNKNOWN = (
    f"the event is of no known kind; {routing.NO_TARGET}, or use a Function URL, API Gateway, "
    "a load balancer or a plugin's trigger"
)
_CANNOT_STREAM = (
    "QUICKTHAW_RESPONSE_TRANSFER_MODE is STREAM, but AWS's runtime cannot stream; set "
    "AWS_LAMBDA_EXEC_WRAPPER=/var/task/quickthaw-runtime, or make the integration BUFFERED"
)


class Invocation:
    def __init__(
        self,
        event: object,
        request_id: str | None,
        ends_at: float | None,
        streaming: Collection[HttpTrigger] = (),
        headers: Mapping[str, str] = {},
    ) -> None:
        """Reads the event. The `streaming` triggers get a stream, and `headers` are defaults."""
        self.http = http_event(event)
        self.is_streamed = bool(self.http and self.http.trigger in streaming)
        self._headers = {**headers, **(self.http.headers if self.http else {})}
        self._event, self._id, self._ends_at = event, request_id, ends_at
        self._deadline = ends_at and _with_margin(time.time(), ends_at)

    def result(self) -> Any:
        """Returns the function's result, for an invocation that is not streamed."""
        if not self.http:
            trigger = routing.trigger_of(self._event)
            return self._triggered(trigger) if trigger else self._direct()
        if self.http.trigger is REST_API and modes.rest_api_streams():
            raise QuickthawError(_CANNOT_STREAM)
        from .buffering import buffered

        return buffered(self.response(self.http), self.http)

    def response(self, http: HttpEvent) -> Response:
        try:
            service = hosting.service()
        except QuickthawError as error:
            return hosting.misconfigured(error)
        from ..api import Request

        usual = http.trigger.streamed_seconds if self.is_streamed else http.trigger.seconds
        gateways = usual and _gateway_deadline(http, service.app.limits.seconds or usual)
        known = (each for each in http.paths if service.match(http.method, each).name)
        request = Request(
            http.method,
            next(known, http.paths[0]),
            self._headers,
            http.read,
            query=http.query,
            id=self._id,
            deadline=min(filter(None, (self._deadline, gateways)), default=None),
            may_freeze=True,
        )
        return service.handle(request)

    def _triggered(self, trigger: EventTrigger) -> Any:
        from ..app.keys import Caller
        from ..jobs.plugin_app import PluginApp

        app = PluginApp(
            lambda: hosting.service().app, hosting.jobs, self._context(), Caller(LAMBDA)
        )
        try:
            return trigger.handle(self._event, app)  # type: ignore[arg-type]
        except ApiError as error:  # only a QuickthawError's message reaches the invoker
            raise QuickthawError(str(error)) from None

    def _direct(self) -> Any:
        """Runs the event as a body. A fault of the deployment is raised, for Lambda to count."""
        app, context = hosting.service().app, self._context()
        if not (target := app.target(self._event, context)):
            # A queue takes any result as permission to delete its messages.
            if isinstance(self._event, dict) and self._event.keys() & _SERVICE_FIELDS:
                raise QuickthawError(_UNKNOWN)
            return Route().error(ApiError(400, _UNKNOWN))
        if target.path.startswith("/v1/jobs/"):
            from ..api import Request

            request = Request(target.method, target.path, {}, bytes, id=self._id, caller=LAMBDA)
            response = hosting.service().handle(request, encode=False)
        else:
            response = app.execute(target.path, target.body, context, target.method)
        if response.status >= 500:
            raise QuickthawError(str(response.error))
        return json_text.plain(response.content)

    def _context(self) -> CallContext:
        return CallContext(
            headers=self._headers,
            id=self._id,
            deadline=self._deadline,
            caller=LAMBDA,
            may_freeze=True,
            can_stream=False,
        )


def _gateway_deadline(http: HttpEvent, seconds: float) -> float:
    """Returns the deadline counted from the request's arrival, which was before any cold init."""
    now, start = time.time(), http.arrived_at
    if not start or not 0 <= now - start < _LONGEST_WAIT_SECONDS:
        start = now
    return _with_margin(start, start + seconds)


def _with_margin(start: float, end: float) -> float:
    return end - min(_MARGIN_SECONDS, (end - start) / 4)
