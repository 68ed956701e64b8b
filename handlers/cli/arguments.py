"""The commands and their flags. Each command is imported only when it runs."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

PLUGIN_KINDS = ("architecture", "quantization", "format", "store", "hooks")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and " -" not in message:
            is_batch = self.prog.endswith("batch")
            hint = "a model needs --model" if is_batch else "a prompt of several words needs quotes"
            message += f" ({hint})"
        self.exit(2, f"quickthaw: {' '.join(message.split())}; see `{self.prog} --help`\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(
        prog="quickthaw",
        description="Quantize a model once, keep it in object storage, and wake it fast.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=target)
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.add_argument(
            "--plugin",
            action="append",
            metavar="FILE",
            help="load this too (QUICKTHAW_PLUGIN_FILES)",
        )
        return sub

    run = command("run", "run:run", "answer a prompt, or chat; builds the model if it must")
    _add_model(run)
    run.add_argument("prompt", metavar="PROMPT", nargs="?", help="default: read a pipe, or chat")
    _add_runtime(run)
    _add_generation(run)

    build = command("build", "build:build", "quantize a model into the store")
    _add_model(build)
    _add_threads(build)
    build.add_argument("--out", metavar="DIR", help="write the artifact here instead")
    build.add_argument(
        "--gpu", action="append", metavar="sm_89,sm_90", help="compile its kernels for these too"
    )
    build.add_argument("--force", action="store_true", help="build even if the store has it")
    build.add_argument(
        "--no-promote", dest="promote", action="store_false", help="leave the model's ref alone"
    )

    serve = command("serve", "serve:serve", "serve OpenAI's API over HTTP")
    _add_model(serve)
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, help="default: PORT, else 8000")
    _add_runtime(serve)
    _add_queue(serve)

    worker = command("worker", "worker:worker", "run the jobs of a queue")
    _add_model(worker)
    _add_runtime(worker)
    _add_queue(worker)
    _add_batch(command("batch", "batch:batch", "answer a file of OpenAI's batch lines"))

    bench = command("bench", "bench:bench", "measure prefill and decode, in tokens a second")
    _add_model(bench)
    _add_runtime(bench)
    bench.add_argument(
        "--repeat", type=int, default=3, metavar="N", help="for the median; default: 3"
    )

    inspect = command("inspect", "inspect:inspect", "describe a checkpoint or an artifact")
    _add_model(inspect)
    _add_backend(inspect)
    _add_devices(inspect)
    _add_context(inspect)

    _add_verifying(command("verify", "verify:verify", "measure what quantizing costs"))
    _add_store(command("ls", "listing:artifacts", "list the models in the store"))
    _add_releasing(command)
    _add_plugins(command)
    _add_deploying(command)

    if argv and argv[0] in commands.choices:
        # So that PROMPT may follow a flag. argparse cannot do this through subparsers.
        sub = commands.choices[argv[0]]
        if "--" in argv[:-1]:  # nor with "--"
            end = argv.index("--")
            arguments = sub.parse_intermixed_args(argv[1:end])
            return _with_positionals(sub, arguments, argv[end + 1 :])
        return _with_positionals(sub, sub.parse_intermixed_args(argv[1:]), [])
    if parser.parse_args(argv).version:
        from importlib.metadata import version

        print(f"quickthaw {version('quickthaw')}")
        parser.exit()
    parser.print_help(sys.stderr)
    parser.exit(2)


def _with_positionals(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, rest: Sequence[str]
) -> argparse.Namespace:
    unset = [name for name in ("model", "prompt") if getattr(arguments, name, "") is None]
    if len(rest) > len(unset):
        parser.error(f"unrecognized arguments: {' '.join(rest[len(unset) :])}")
    vars(arguments).update(zip(unset, rest, strict=False))
    if getattr(arguments, "prompt", "") is None and _is_prompt(arguments.model):
        arguments.model, arguments.prompt = None, arguments.model
    if getattr(arguments, "model", "") is None:
        arguments.model = os.environ.get("QUICKTHAW_MODEL")
        if not arguments.model:
            parser.error("MODEL is required, unless QUICKTHAW_MODEL is set")
    return arguments


def _is_prompt(only_argument: str | None) -> bool:
    """With the model in the environment, a sentence that is no path is the prompt."""
    text = only_argument or ""
    is_sentence = " " in text and not text.startswith(("/", ".")) and not os.path.lexists(text)
    return is_sentence and "QUICKTHAW_MODEL" in os.environ


def _add_plugins(command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    command("plugins", "plugins:plugins", "list the plugins, and what each provides")

    new = command("new-plugin", "plugins:new_plugin", "write a plugin's package, to start from")
    new.add_argument("kind", metavar="KIND", choices=PLUGIN_KINDS, help=", ".join(PLUGIN_KINDS))
    new.add_argument("name", metavar="NAME", help="of the package, and of its new folder")

    check = command("check", "plugins:check", "try a plugin against the conformance suite")
    check.add_argument("kind", metavar="KIND", help=", ".join(PLUGIN_KINDS))
    subjects = "in turn: a model, the encoding's name, a sample, a URL, the plugin's package"
    check.add_argument("subject", metavar="SUBJECT", nargs="?", help=subjects)
    check.add_argument("--reference", type=Path, metavar="DIR", help="default: ask transformers")
    check.add_argument("--record", action="store_true", help="fill that from transformers first")
    check.add_argument("--tolerance", type=float, metavar="X", help="of a stage's relative error")


def _add_deploying(command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    package = command("package", "package:package", "make a zip and a template for AWS Lambda")
    package.epilog = "The function has a store of its own: --store is only to look the model up in."
    _add_model(package)
    package.add_argument("--out", required=True, metavar="FILE", help="such as function.zip")
    package.add_argument("--python", metavar="3.N", help="Lambda's runtime, from 3.12")
    package.add_argument("--arch", default="x86_64", help="x86_64 (the default) or arm64")
    package.add_argument(
        "--with",
        dest="requirements",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="include this too, as pip names it; installed plugins come by themselves",
    )
    _add_use(package)

    local = command("local", "local:local", "run that zip and its template on this machine")
    local.add_argument("zip", metavar="FILE", help="as given to `package --out`")
    local.add_argument("--port", type=int, default=0, help="default: any that is free")


def _add_use(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--use", action="append", metavar="KIND=NAME", help="a plugin's part (QUICKTHAW_USE)"
    )


def _add_queue(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--queue", help="an SQLite file, one in SQS, or `store` (QUICKTHAW_QUEUE)")
    parser.add_argument(
        "--jobs", type=int, default=8, metavar="N", help="to run at once; default: 8"
    )


def _add_batch(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "If it is stopped, the same command carries on."
    parser.add_argument("file", metavar="IN.jsonl", help="a path, an s3:// URL, or - for a pipe")
    parser.add_argument("--out", metavar="FILE", help="or an s3:// URL; default: standard output")
    parser.add_argument("--run", default="", metavar="NAME", help="a new one repeats the work")
    parser.add_argument(
        "--work",
        action=argparse.BooleanOptionalAction,
        help="run jobs here too; the default with a model and an SQLite queue",
    )
    model = os.environ.get("QUICKTHAW_MODEL", "")
    parser.add_argument("--model", default=model, help="as for `serve` (QUICKTHAW_MODEL)")
    _add_name(parser)
    _add_token(parser)
    _add_runtime(parser)
    _add_queue(parser)


def _add_verifying(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--quant takes several types, with commas between. The store is not touched."
    _add_model(parser, quant_action="append")
    _add_backend(parser)
    _add_threads(parser)
    parser.add_argument("--text", metavar="FILE", help="plain text, or chats in a .jsonl file")
    parser.add_argument(
        "--max-tokens", type=int, default=4096, metavar="N", help="of that text; default: 4096"
    )
    parser.add_argument("--max-kl", type=float, metavar="X", help="fail above this divergence")
    parser.add_argument(
        "--min-top1", type=float, metavar="X", help="fail below this agreement, from 0 to 1"
    )


def _add_releasing(command: Callable[[str, str, str], argparse.ArgumentParser]) -> None:
    promote = command("promote", "release:promote", "point a model's name at an artifact")
    promote.add_argument("model", metavar="MODEL", help="the name that deployments use")
    promote.add_argument("artifact", metavar="KEY", nargs="?", help="as `build` and `ls` print it")
    promote.add_argument("--back", action="store_true", help="go to the artifact before this one")
    promote.add_argument(
        "--force", action="store_true", help="even if the store ignores conditions"
    )

    pin = command("pin", "release:pin", "keep an artifact from `gc`, and print its digest")
    pin.add_argument("--remove", action="store_true", help="take the pin away")
    remove = command("rm", "release:remove", "delete an artifact from the store")
    remove.add_argument("--force", action="store_true", help="even if it is pinned or shared")
    for each in (pin, remove):
        each.add_argument("model", metavar="MODEL", help="a model, an artifact's key or a digest")
    for each in (promote, pin, remove):
        _add_name(each)

    collect = command("gc", "release:collect", "delete what nothing has needed for a day")
    _add_store(collect)
    collect.add_argument(
        "--pin",
        action="append",
        default=[],
        metavar="DIGEST",
        help="spare this too (QUICKTHAW_PIN)",
    )
    for each in (remove, collect):
        each.add_argument("--dry-run", action="store_true", help="only print what would go")


def _add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", help="a folder, or an s3:// or gs:// URL (QUICKTHAW_STORE)")


def _add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core we may use")


def _add_model(parser: argparse.ArgumentParser, quant_action: str = "store") -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a Hub id, a path, an s3:// URL, ollama:NAME or an artifact's key (QUICKTHAW_MODEL)",
    )
    _add_name(parser, quant_action)
    _add_token(parser)


def _add_token(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--token", help="for the Hub (HF_TOKEN)")


def _add_name(parser: argparse.ArgumentParser, quant_action: str = "store") -> None:
    parser.add_argument(
        "--quant",
        action=quant_action,
        help="such as q4_0, Q4_K_M, q8_0 (the default) or none (QUICKTHAW_QUANT)",
    )
    _add_store(parser)
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group = parser.add_argument_group("build options (part of the model's name in the store)")
    for option, metavar, summary in (
        ("adapter", "DIR_OR_HUB_ID", "a PEFT LoRA to merge"),
        ("tokenizer", "DIR_OR_HUB_ID", "take the tokenizer, template and stop ids from here"),
        ("chat_template", "FILE", "a Jinja template to use instead"),
        ("topology", "FILE", "YAML that gives some layers other types"),
    ):
        flag, variable = f"--{option.replace('_', '-')}", f"QUICKTHAW_{option.upper()}"
        group.add_argument(flag, metavar=metavar, help=f"{summary} ({variable})")


def _add_backend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="auto, cpu, triton or torch (QUICKTHAW_BACKEND)")


def _add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", help="such as 0-8=cpu,8-32=cuda:0 (QUICKTHAW_DEVICES)")
    parser.add_argument(
        "--kernels", metavar="DIGEST", help="that `build --gpu` printed (QUICKTHAW_KERNELS)"
    )


def _add_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context", type=int, metavar="N", help="default: what fits (QUICKTHAW_CONTEXT)"
    )
    parser.add_argument(
        "--kv-type",
        metavar="TYPE",
        help="the KV cache's: auto, float16 or int8 (QUICKTHAW_KV_TYPE)",
    )


def _add_runtime(parser: argparse.ArgumentParser) -> None:
    _add_backend(parser)
    _add_devices(parser)
    _add_threads(parser)
    _add_context(parser)
    _add_use(parser)
    parser.add_argument("--pin", metavar="DIGEST", help="run only this manifest (QUICKTHAW_PIN)")
    parser.add_argument(
        "--build",
        action=argparse.BooleanOptionalAction,
        help="build what is missing or damaged; on by default (QUICKTHAW_BUILD)",
    )


def _add_generation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generation (defaults come from the model)")
    style = group.add_mutually_exclusive_group()
    style.add_argument("--system", metavar="TEXT", help="the system message")
    style.add_argument("--raw", action="store_true", help="continue PROMPT, with no chat template")
    group.add_argument("--image", action="append", metavar="FILE", help="or a PDF; may be repeated")
    group.add_argument("--max-pixels", type=int, metavar="N", help="scale each image to fit this")
    group.add_argument("--stop", action="append", metavar="TEXT", help="end here; may be repeated")
    form = group.add_mutually_exclusive_group()
    form.add_argument("--json-schema", metavar="FILE_OR_JSON", help="answer in JSON that fits this")
    form.add_argument("--regex", metavar="PATTERN", help="answer with text that matches this")
    form.add_argument("--choice", action="append", metavar="TEXT", help="answer with one of these")
    for flag, kind, summary in (
        ("--max-tokens", int, "the longest answer"),
        ("--temperature", float, "0 always takes the likeliest token"),
        ("--top-k", int, "draw from this many tokens"),
        ("--top-p", float, "draw from the tokens that make up this probability"),
        ("--min-p", float, "drop tokens less likely than this share of the likeliest"),
        ("--repetition-penalty", float, "above 1 discourages tokens of the prompt and answer"),
        ("--presence-penalty", float, "taken from the logits of tokens in the answer"),
        ("--frequency-penalty", float, "the same, once for each time that they appeared"),
        ("--reasoning-budget", int, "the most tokens that a thinking model may reason for"),
        ("--seed", int, "makes the draws repeatable"),
    ):
        group.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=summary)
