"""From a prompt and options to the deltas of an answer, for every way in."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .. import defaults, lifecycle, registry
from ..errors import InvalidRequest
from ..kit import Kit
from ..layout import Floats
from ..lifecycle import GenerationContext, RequestContext
from .answer import Chooser, Transcriber
from .batch import Job
from .messages import Prompt, images_of, plain_messages
from .options import Options, Settings, settle
from .output import Completion, Delta, Deltas
from .parts import Preprocessor
from .prompt import Prompter, too_long
from .scheduler import Scheduler
from .turn import Turn

if TYPE_CHECKING:
    from .embedding import Embedder
    from .seeing import Eyes, Scene


class Prepared(NamedTuple):
    ids: list[int]
    turn: Turn
    scene: "Scene | None"


@dataclass
class Client:
    """Whom a server generates for."""

    request: RequestContext | None = None
    cancelled: threading.Event | None = None
    may_use_control_tokens: bool = False
    latest: tuple[object, Prepared] | None = None  # a prompt's choices share this


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    prompter: Prompter
    vocabulary: int
    context: int
    artifact: str
    kit: Kit
    preprocessors: Sequence[Preprocessor]
    eyes: "Eyes | None"
    token_bytes: Callable[[], int]  # of weights, that decoding reads
    bandwidth: Callable[[], float | None]
    own_embedder: "Embedder | None" = None  # such a model does nothing else

    @property
    def embedder(self) -> "Embedder":
        if not self.own_embedder:
            raise InvalidRequest(
                "the model generates text, and makes no embeddings; use an embedding model"
            )
        return self.own_embedder

    def logits(self, prompt: Prompt) -> Floats:
        ids, _, scene = self._prepared(prompt, settle({}, {}), Client(), self.context)
        self._show(job := Job(list(ids)), scene)
        return self.scheduler.logits(job)

    def generate(
        self, prompt: Prompt, options: Options, client: Client | None = None
    ) -> tuple[Completion, Deltas]:
        """Refuses at once. Reading the deltas generates them, and adds them to the completion."""
        client = client or Client()
        context = GenerationContext(
            client.request, prompt, {**options}, Completion(0, self.artifact)
        )
        with lifecycle.around("preprocessing", context):
            settings = settle(cast(Options, context.options), self.prompter.generation_config)
            asked = (context.prompt, settings.wishes, settings.template_arguments)
            if not client.latest or client.latest[0] != asked:
                prepared = self._prepared(context.prompt, settings, client, self.context - 1)
                client.latest = asked, prepared
            ids, turn, scene = client.latest[1]
            context.completion.prompt_tokens = len(ids)
            self._check_ids([*settings.stop_token_ids, *settings.sampling.get("logit_bias", ())])

            tokenizer, own_stops = self.prompter.tokenizer, self.prompter.stop_ids
            room = min(settings.max_tokens or self.context, self.context - len(ids))
            stop_ids = {*settings.stop_token_ids, *(() if settings.ignore_eos else own_stops)}
            # Rows of the head beyond the tokenizer's last id are padding, and have no text.
            choices = min(self.vocabulary, tokenizer.size)
            sampler = registry.samplers[self.kit.sampler](ids, choices, **settings.sampling)
            for name in settings.processors.keys() & self.kit.logits_processor:
                raise InvalidRequest(f"the logits processor {name} is always on here; leave it out")
            named = {**{name: {} for name in self.kit.logits_processor}, **settings.processors}
            processors = [registry.logits_processors[n](ids, tokenizer, **named[n]) for n in named]
            guide = turn.guide(ids, own_stops, room)
            chooser = Chooser(sampler, processors, guide, choices, settings.logprobs)
            preceding = () if is_chat(context.prompt) else ids
            text = Transcriber(
                tokenizer, preceding, room, stop_ids, settings.stop, turn.reader(ids)
            )
        scope = client.request and client.request.caller
        job = Job(list(ids), chooser, len(ids) + room, stop_ids, scope or "", client.cancelled)
        job.may_pause, job.draws = not client.cancelled, chooser.draws
        if settings.speculate:
            job.drafter = partial(chooser.draft, registry.drafters[defaults.DRAFTER]())
        return context.completion, self._deltas(job, scene, chooser, text, context)

    def _deltas(
        self,
        job: Job,
        scene: "Scene | None",
        chooser: Chooser,
        transcriber: Transcriber,
        context: GenerationContext,
    ) -> Deltas:
        started, on_token = time.perf_counter(), lifecycle.listeners("token")
        delta = None
        with lifecycle.finishing(context), closing(self.scheduler.run(job)) as tokens:
            with lifecycle.around("prefill", context):
                self._show(job, scene)
                token = next(tokens, None)
            while token is not None:
                pieces, reason = transcriber.push(token)
                logprob = chooser.next_logprob(self.prompter.tokenizer)
                logprob = None if token in job.stop_ids else logprob
                seconds = time.perf_counter() - started
                delta = Delta(token, pieces, logprob, reason, seconds, job.reused or 0)
                delta.add_to(context.completion)
                if on_token:
                    on_token(context=context, token=token)
                if reason:
                    break
                yield delta
                token = next(tokens, None)
        if delta and delta.finish_reason:  # last, since its reader may never ask again
            yield delta

    def _show(self, job: Job, scene: "Scene | None") -> None:
        if scene and self.eyes:
            job.tokens, job.positions = list(scene.keys), scene.positions
            job.embedded = self.eyes.rows(scene, job.cancelled)

    def _chat_ids(
        self, prompt: Prompt, turn: Turn, settings: Settings, client: Client
    ) -> tuple[list[int], "Scene | None"]:
        messages, sights = plain_messages(prompt), None
        if images_of(messages):
            if not self.eyes:
                raise InvalidRequest(
                    "the chat has an image, and the model reads only text; omit it or, if its "
                    "family sees, put its projector (mmproj) beside the model"
                )
            scope = (client.request and client.request.caller) or ""
            messages, pages = self.eyes.take(messages, self.context, client.cancelled)
            sights = self.eyes.look(pages, self.prompter.tokenizer, self.context, scope)
        messages, tools = turn.ask(messages)
        variables = {**settings.template_arguments, "tools": tools}
        ids = self.prompter.chat(messages, self.context, variables, client.may_use_control_tokens)
        scene = self.eyes.place(ids, sights) if self.eyes and sights else None
        return scene.ids if scene else ids, scene

    def _prepared(
        self, prompt: Prompt, settings: Settings, client: Client, longest: int
    ) -> Prepared:
        if self.own_embedder:
            raise InvalidRequest(
                "the model makes embeddings, and generates no text; use /v1/embeddings (in a "
                "batch line, as its url) or embed()"
            )
        template, scene = "", None
        if is_chat(prompt):
            template = self.prompter.template_text(has_tools="tools" in settings.wishes)
        elif chat_only := settings.wishes.keys() & {"tools", "reasoning_budget"}:
            raise InvalidRequest(f"{min(chat_only)} needs messages, not a raw prompt; leave it out")
        parser = registry.tool_parsers[self.kit.tool_parser] if self.kit.tool_parser else None
        tokenizer = self.prompter.tokenizer
        turn = registry.turns[defaults.TURN](settings.wishes, tokenizer, template, parser)
        for preprocess in self.preprocessors:
            prompt = preprocess(prompt)
        if isinstance(prompt, str):
            ids = self.prompter.raw(prompt, self.context)
        elif is_chat(prompt):
            ids, scene = self._chat_ids(prompt, turn, settings, client)
        else:
            is_list = hasattr(prompt, "__len__") and not isinstance(prompt, bytes | bytearray)
            if not is_list or not all(isinstance(index, Integral) for index in prompt):
                raise InvalidRequest(
                    "a prompt must be text, a list of token ids or a list of messages"
                )
            ids = [int(index) for index in cast(Sequence[int], prompt)]
        if not ids:
            raise InvalidRequest("the prompt is empty, or gives no tokens; give it some text")
        if len(ids) > longest:
            raise too_long(f"{len(ids):,} tokens", self.context)
        self._check_ids(ids)
        return Prepared(ids, turn, scene)

    def _check_ids(self, ids: Collection[int]) -> None:
        for index in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= index < self.vocabulary:
                raise InvalidRequest(
                    f"the token id {index} is outside the model's vocabulary of "
                    f"{self.vocabulary:,}; check that the tokenizer belongs to this model"
                )


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)
