"""`quickthaw embed`, `rerank`, `classify` and `decide` each run one request of their task."""

import io
import json
import sys
from abc import abstractmethod
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from quickthaw import Command, InvalidRequest, TaskContext, defaults, registry
from quickthaw.errors import printable

from .load_flags import OPTIONS_WITHOUT_DRAFT
from .one_request import add_lora_flag, fill_weight_cache, load_model, piped_text, read_json

Json = dict[str, Any]

_MOST_SHOWN = 5  # labels in a line; --json has them all
_PIPE = "default: read a line for each from a pipe"


class _ScoringCommand(Command):
    """Makes a task's request of the arguments, and prints its results as lines or as JSON."""

    load_options = OPTIONS_WITHOUT_DRAFT
    task: str

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_lora_flag(parser)
        parser.add_argument(
            "--truncate", action="store_true", help="cut what exceeds the context, not refuse it"
        )

    @abstractmethod
    def request(self, arguments: Namespace) -> Json:
        """Returns the task's request."""

    @abstractmethod
    def output(self, request: Json, results: list[Any]) -> tuple[Json, Iterable[str]]:
        """Returns the results as the fields of --json, and as lines."""

    def run(self, arguments: Namespace) -> None:
        request = self.request(arguments) | {"truncate": arguments.truncate}
        model, lora = load_model(arguments, lambda: registry.tasks[self.task].validate(request))
        results = model.task(self.task).run(request, context := TaskContext(lora=lora))
        fields, lines = self.output(request, list(results))
        if arguments.json:
            usage = {"prompt_tokens": context.prompt_tokens}
            lines = [json.dumps(fields | {"usage": usage, "artifact": model.artifact})]
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        print(*lines, sep="\n")
        fill_weight_cache(model)


class EmbedCommand(_ScoringCommand):
    summary = "print an embedding of each text"
    task = defaults.EMBED

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("texts", metavar="TEXT", nargs="*", help=_PIPE)
        parser.add_argument("--prompt-name", metavar="NAME", help="such as query or document")
        parser.add_argument("--dimensions", type=int, metavar="N", help="keep the first N values")
        super().add_arguments(parser)

    def request(self, arguments: Namespace) -> Json:
        options = {"prompt_name": arguments.prompt_name, "dimensions": arguments.dimensions}
        return {"input": arguments.texts or _piped_lines("texts"), **options}

    def output(self, request: Json, results: list[Any]) -> tuple[Json, Iterable[str]]:
        vectors = results[0].tolist()
        return {"embeddings": vectors}, map(json.dumps, vectors)


class RerankCommand(_ScoringCommand):
    summary = "order documents by how well each answers a query"
    task = defaults.RERANK

    def add_arguments(self, parser: ArgumentParser) -> None:
        hint = f"the query, and then the documents ({_PIPE})"
        parser.add_argument("texts", metavar="TEXT", nargs="*", help=hint)
        parser.add_argument("--instruction", metavar="TEXT", help="for Qwen3-Reranker")
        super().add_arguments(parser)

    def request(self, arguments: Namespace) -> Json:
        if not arguments.texts:
            raise InvalidRequest("there is no query; give it after MODEL")
        query, *documents = arguments.texts
        documents = documents or _piped_lines("documents")
        return {"query": query, "documents": documents, "instruction": arguments.instruction}

    def output(self, request: Json, results: list[Any]) -> tuple[Json, Iterable[str]]:
        scores = results[0].tolist()
        ranked = sorted(zip(scores, request["documents"], strict=True), key=lambda each: -each[0])
        return {"scores": scores}, (f"{score:.4f}\t{printable(text)}" for score, text in ranked)


class ClassifyCommand(_ScoringCommand):
    summary = "give texts the labels of a classification model"
    task = defaults.CLASSIFY

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("texts", metavar="TEXT", nargs="*", help=_PIPE)
        super().add_arguments(parser)

    def request(self, arguments: Namespace) -> Json:
        return {"input": arguments.texts or _piped_lines("texts")}

    def output(self, request: Json, results: list[Any]) -> tuple[Json, Iterable[str]]:
        pairs = zip(results[0], request["input"], strict=True)
        return {"labels": results[0]}, (f"{_likeliest(e)}\t{printable(text)}" for e, text in pairs)


class DecideCommand(_ScoringCommand):
    summary = "answer fixed-choice questions about a text, with probabilities"
    task = defaults.DECIDE

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("prompt", metavar="TEXT", nargs="?", help="default: read a pipe")
        asked = parser.add_mutually_exclusive_group(required=True)
        asked.add_argument("--question", metavar="TEXT", help="by default, one of yes or no")
        asked.add_argument("--questions", metavar="FILE_OR_JSON", help="as in /v1/systemone")
        options = parser.add_mutually_exclusive_group()
        for flag, hint in (("--choice", "an option"), ("--level", "a level, from the lowest")):
            options.add_argument(flag, action="append", metavar="TEXT", help=f"{hint}; repeat it")
        parser.add_argument("--system", metavar="TEXT", help="the system message")
        parser.add_argument("--image", action="append", metavar="FILE", help="may be repeated")
        super().add_arguments(parser)

    def request(self, arguments: Namespace) -> Json:
        questions = _questions(arguments)
        images = [Path(each).expanduser() for each in arguments.image or ()]
        state = piped_text("text") if arguments.prompt is None and _is_piped() else arguments.prompt
        if not (state or "").strip() and not images:
            raise InvalidRequest("the text is empty; give TEXT, or pipe it in")
        request = {"state": state, "questions": questions, "images": images}
        return request | {"instructions": arguments.system}

    def output(self, request: Json, results: list[Any]) -> tuple[Json, Iterable[str]]:
        fields = {
            "answers": {each.name: each.answer for each in results},
            "diagnostics": {each.name: each.diagnostics for each in results},
        }
        return fields, (_answer_line(each.name, each.answer) for each in results)


def _questions(arguments: Namespace) -> Any:
    if arguments.questions is not None:
        if arguments.choice or arguments.level:
            raise InvalidRequest("--choice and --level belong to --question; leave them out")
        return read_json(arguments.questions, "the questions", "--questions")
    question: Json = {"type": "noul", "instructions": arguments.question}
    if arguments.choice:
        question |= {"type": "choice", "criteria": dict.fromkeys(arguments.choice)}
    elif arguments.level:
        question |= {"type": "score", "criteria": arguments.level}
    return {"answer": question}


def _answer_line(name: str, answer: Json) -> str:
    legend, shares = answer.get("legend"), answer["probabilities"].items()
    named = {f"{key} ({legend[key]})" if legend else key: share for key, share in shares}
    return f"{printable(name)}: {_likeliest(named)}"


def _likeliest(scores: Mapping[str, float]) -> str:
    names = sorted(scores, key=lambda name: -scores[name])[:_MOST_SHOWN]
    return printable(", ".join(f"{name} {scores[name]:.4f}" for name in names))


def _is_piped() -> bool:
    return bool(sys.stdin) and not sys.stdin.isatty()


def _piped_lines(name: str) -> Sequence[str]:
    """Returns the lines of standard input. Blank ones stay, so that the results line up."""
    lines = piped_text("input").split("\n") if _is_piped() else []
    if not any(map(str.strip, lines)):
        raise InvalidRequest(f"there are no {name}; give them, or pipe in a line for each")
    return lines
