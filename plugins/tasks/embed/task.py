"""Defines the task that makes an embedding of each text.

Requests are validated while a cold start downloads, so this module imports nothing slow until it
has a model.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from quickthaw import Lora, Runtime, Task, TaskContext

from ..model_kinds import require
from .inputs import check_dimensions, check_prompt_name, is_one, plain_inputs

if TYPE_CHECKING:
    from .pooling import Floats


class EmbedTask(Task):
    """Embeds each input, and yields one array with a row for each.

    A request has `input`, and optionally `prompt_name`, `dimensions`, `truncate` and
    `max_total_tokens`.
    """

    def __init__(self, runtime: Runtime) -> None:
        require(runtime, "embed")
        from .embedder import Embedder

        super().__init__(runtime)
        self._embedder = Embedder(runtime)

    @classmethod
    def validate(cls, request: Mapping[str, Any]) -> None:
        check_prompt_name(request.get("prompt_name"), plain_inputs(request.get("input")))
        check_dimensions(request.get("dimensions"))

    @classmethod
    def check_model(cls, documents: Mapping[str, str], replaced: Collection[str] = ()) -> None:
        from .pooling import Pooling

        Pooling.of(documents)

    @classmethod
    def inspect(cls, documents: Mapping[str, str]) -> Mapping[str, str]:
        from ..tokenization.tokenizer import load_tokenizer
        from .pooling import Pooling

        load_tokenizer(documents)
        pooling = Pooling.of(documents)
        steps = [*pooling.modes, *(f"dense to {each['width']}" for each in pooling.dense)]
        steps += [f"cut to {pooling.dimensions}"] * bool(pooling.dimensions)
        steps += ["normalized"] * pooling.normalizes
        prompts = {"prompts": ", ".join(pooling.prompts)} if pooling.prompts else {}
        return {"pooling": ", ".join(steps), **prompts}

    def run(self, request: Mapping[str, Any], context: TaskContext) -> Iterator["Floats"]:
        return self._embedder.run(request, context)

    def embed(self, texts: object, lora: Lora | None, **options: object) -> "Floats":
        """Returns a row for each text, or one vector for one text."""
        request = {"input": texts, **options}
        vectors = next(self.run(request, TaskContext(lora=lora)))
        return vectors.reshape(-1) if is_one(texts) else vectors
