"""Answers the routes of OpenAI's Files API, and streams a file's content both ways."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import IO, Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta

from quickthaw import InvalidRequest

from ..app import forms, json_text
from ..app.application import App
from ..app.call import Call
from ..app.response import Response
from ..app.routing import Match
from ..app.validation import validate
from ..jobs import files, paging, streaming
from ..jobs.files import File, Files
from ..jobs.job import Json
from ..jobs.service import JobService
from . import endpoints
from .job_routes import check_may_list
from .request import Request

_FIELD_BYTES = 64 << 10  # of all that a form has besides its file
_LONGEST_NAME = 255
_PIECE_BYTES = 16 << 10  # a transport holds some dozens of these for a slow client
_PAGE = 10_000


class _Common(TypedDict, total=False):
    purpose: Required[Literal["batch"]]
    expires_after: files.Expiry


class Declared(_Common):
    """Describes a file whose content will come through a presigned URL."""

    filename: str
    bytes: Annotated[int, Meta(ge=1)]


def answer_file(app: App, jobs: JobService, call: Call, match: Match, request: Request) -> Response:
    own = Files(jobs.store, call.caller.name)
    if match.name == endpoints.FILES:
        check_may_list(call)
        return Response.of(_list(own, request.query))
    if match.name == endpoints.CREATE_FILE:
        jobs.check_host(request.may_freeze)
        length = request.headers.get("content-length", "")
        if forms.is_form(request.headers.get("content-type", "")):
            with app.limits.slots.holding(call.caller.name, 1):
                return Response.of(_upload(own, request, length, jobs.lifetime))
        with app.limits.admit(call.caller.name, request.read_body, length) as content:
            return Response.of(_declare(own, json_text.parse_object(content), jobs.lifetime))
    file = own.find(match.parameters["id"])
    if match.name == endpoints.FILE_CONTENT:
        return _download(own, file, request)
    if match.name == endpoints.DELETE_FILE:
        own.delete(file.id)
        return Response.of({"id": file.id, "object": "file", "deleted": True})
    return Response.of(file.view())


def _list(own: Files, query: Mapping[str, str]) -> Json:
    def view(id: str) -> Json | None:
        file = own.get(id)
        return file.view() if file and query.get("purpose") in (None, file.purpose) else None

    return paging.page(partial(paging.in_order, own.ids()), view, query, _PAGE, _PAGE)


def _upload(own: Files, request: Request, length: str, seconds: float) -> Json:
    if length.isdecimal():  # so that a file which cannot be kept is not even received
        own.check_room(max(int(length[:19]) - _FIELD_BYTES, 0))
    with streaming.temporary_file() as content:
        filename, fields = _read_form(request, content)
        file = _new_file(fields, _Common, filename, content.tell(), seconds)
        own.add_if_room(file, content)
    return file.view()


def _read_form(request: Request, content: IO[bytes]) -> tuple[str, Json]:
    """Writes a form's file to `content`, and returns the file's name and the other fields."""
    filename, texts, room = None, {}, _FIELD_BYTES
    for part in forms.parts(request.headers["content-type"], _limited(request.chunks())):
        if part.name == "file" and part.filename is not None and filename is None:
            filename = part.filename
            content.writelines(part.chunks)
            continue
        text = b""
        for chunk in part.chunks:
            if (room := room - len(chunk)) < 0:
                raise InvalidRequest(f"the form's {part.name!r:.40} is too long; send one file")
            text += chunk
        texts[part.name] = text.decode(errors="replace")
    if filename is None:
        raise InvalidRequest("the form has no file; send one, as with curl's -F file=@PATH")
    expiry = {name: texts.pop(f"expires_after[{name}]", None) for name in ("anchor", "seconds")}
    return filename, texts | ({"expires_after": expiry} if any(expiry.values()) else {})


def _limited(chunks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        files.check_size(size - _FIELD_BYTES)
        yield chunk


def _declare(own: Files, fields: Json, seconds: float) -> Json:
    if "bytes" not in fields:
        raise InvalidRequest(
            "send the file in a form, as with curl's -F file=@PATH, or give its filename and its "
            "size as bytes, to get a URL for uploading it"
        )
    declared = validate(fields, Declared)
    file = _new_file(fields, Declared, declared["filename"], declared["bytes"], seconds)
    file = file._replace(is_pending=True)
    return file.view() | {"upload_url": own.expect(file)}


def _new_file(fields: Json, kind: Any, filename: str, size: int, seconds: float) -> File:
    given = validate(fields, kind, strict=False)
    if unknown := given.keys() - kind.__annotations__.keys():
        raise InvalidRequest(f"a file has no field {min(unknown)!r:.80}; leave it out")
    if not size:
        raise InvalidRequest("the file is empty; check it")
    name = filename[-_LONGEST_NAME:].encode(errors="replace").decode()
    seconds = given.get("expires_after", {}).get("seconds", seconds)
    return files.new_file(name, given["purpose"], size, seconds)


def _download(own: Files, file: File, request: Request) -> Response:
    ranges = own.content(file)
    if not request.can_stream_files:
        response = Response.of({"url": (url := own.url(file, "GET"))}, 307)
        response.headers["Location"] = url
        return response
    # A browser must never run what a caller has uploaded.
    headers = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
    first = list(islice(ranges, 1))  # so that a store's failure gets its own status
    stream = None if request.method == "HEAD" else _pieces(chain(first, ranges))
    return Response(200, headers, stream=stream)


def _pieces(ranges: Iterable[bytes]) -> Generator[bytes, None, None]:
    for content in ranges:
        for start in range(0, len(content), _PIECE_BYTES):
            yield content[start : start + _PIECE_BYTES]
