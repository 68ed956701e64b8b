"""The AWS Lambda handler: `quickthaw.handlers.aws_lambda.handler`."""

import functools
import os
from typing import Any

import quickthaw
from quickthaw import InvalidRequest, QuickthawError, machine

from .. import api


def handler(event: object, context: object = None) -> dict[str, Any]:
    """A direct invocation: a chat-completions body in, its reply or OpenAI's error object out.

    A fault of the deployment is raised instead, so that Lambda counts it as the function's error.
    """
    try:
        request = api.parse_chat(event)
        return api.chat_reply(_model(), os.environ["QUICKTHAW_MODEL"], request)
    except InvalidRequest as error:
        return api.error_reply(error)


@functools.cache
def _model() -> quickthaw.Model:
    """Loaded by the first request, and kept for as long as the process lives."""
    if not (name := os.environ.get("QUICKTHAW_MODEL")):
        raise QuickthawError("QUICKTHAW_MODEL is not set; set it to the model to serve")
    if "AWS_LAMBDA_FUNCTION_NAME" in os.environ:  # a build's downloads need a writable folder
        os.environ.setdefault("HF_HOME", str(machine.cache_folder() / "huggingface"))
    machine.share_one_heap()
    try:
        return quickthaw.load(name)
    except QuickthawError as error:
        # Never the caller's fault, and the message says it all: the log needs no inner frames.
        raise QuickthawError(str(error)) from None
