"""What the commands that answer one request share: reading its input, and loading its model."""

from __future__ import annotations

import io
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from quickthaw import InvalidRequest, QuickthawError
from quickthaw.config import WEIGHT_CACHE_GB, LoadConfig
from quickthaw.loading import Loader

if TYPE_CHECKING:
    from quickthaw import Lora, Model

_LONGEST_INPUT = 16 << 20
_QUIET_SECONDS = 1


def add_lora_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--lora", metavar="DIR_OR_HUB_ID", help="a PEFT LoRA to apply, without merging it"
    )


def load_model(arguments: Namespace, validate: Callable[[], None]) -> tuple[Model, Lora | None]:
    """Starts to load the model and any adapter, and validates the request.

    Validating imports the task, so it follows a restore's first reads. It precedes any build, so
    that a wrong flag does not wait for a checkpoint's download.
    """

    def permit(_lease: object = None) -> None:
        validate()

    loader = Loader(arguments.model, LoadConfig.read(**arguments.load_options), permit=permit)
    model = loader.start(loader.finder.find())
    validate()
    return model, None if arguments.lora is None else model.load_lora(arguments.lora)


def fill_weight_cache(model: Model) -> None:
    """Waits for weights that the answer did not need, and then for the cache to be written."""
    if model.cache != "baked" and WEIGHT_CACHE_GB.get():
        sys.stdout.flush()
        # Ctrl-C must reach `main`, since a normal exit would still wait for the file.
        if not model.wait(_QUIET_SECONDS) and sys.stderr.isatty():
            print("filling the weight cache; Ctrl-C skips that", file=sys.stderr)
        model.wait()
        cast(Any, model.tokenizer).save_index()
    # An exit would abandon a draft model's build, and every later run would begin it again.
    if (draft := model.runtime.scheduler.speculator.draft_model) and draft.has_started:
        sys.stdout.flush()
        with suppress(QuickthawError):  # it has been logged
            draft.wait()


@contextmanager
def draft_warnings_last() -> Iterator[None]:
    """Logs a draft model's warnings last, so that none splits an answer or repeats an error."""
    import logging

    log, held, failure = logging.getLogger("quickthaw"), list[logging.LogRecord](), ""

    def passes(record: logging.LogRecord) -> bool:
        if is_held := getattr(record, "is_about_draft", False):
            held.append(record)
        return not is_held

    log.addFilter(passes)
    try:
        yield
    except QuickthawError as error:
        failure = str(error)
        raise
    finally:
        log.removeFilter(passes)
        for record in held:
            if record.getMessage() != failure:
                log.handle(record)


def piped_text(name: str) -> str:
    """Reads standard input. `name` is what an error calls it."""
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(_LONGEST_INPUT + 1)
    except UnicodeDecodeError:
        raise InvalidRequest(f"the piped {name} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _LONGEST_INPUT:
        raise InvalidRequest(f"the {name} is too long: over {_LONGEST_INPUT:,} characters; cut it")
    return text.removesuffix("\n")  # the newline that `echo` or an editor added


def read_json(given: str, name: str, flag: str) -> Any:
    """Reads the value of a flag, which is JSON or the name of a JSON file."""
    try:
        is_inline = given.lstrip().startswith("{")
        return json.loads(given if is_inline else Path(given).expanduser().read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"cannot read {name} ({error}); give {flag} JSON, or a file of it"
        ) from None
