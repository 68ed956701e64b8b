"""Builds the artifact of a multi-token prediction head, and publishes it as a model's is."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from quickthaw import Checkpoint, QuickthawError
from quickthaw.artifact.manifest import CHUNK_BYTES, Manifest
from quickthaw.artifact.origin import Origin
from quickthaw.engine.tracing import trace_model

from ..build.build import Build, write_manifest
from ..build.inputs import Edit, Inputs
from ..build.publishing import Publisher
from ..build.tensors import match_tensors
from .mtp import MTP, PREFIX, head_documents


class MtpPublisher(Publisher):
    """Builds the head of the checkpoint at `origin`, which comes from `draft_loader.head_of`."""

    def _new_job(self) -> Build:
        return _MtpBuild(self._origin, self._name.quant)

    @cached_property
    def _old_key(self) -> str:
        return self.job.key  # the first release had no heads


class _MtpInputs(Inputs):
    """Opens a checkpoint as its head."""

    @cached_property
    def checkpoint(self) -> Checkpoint:
        whole = super().checkpoint
        return replace(whole, documents=head_documents(whole.documents), derived=dict)

    @property
    def _edits(self) -> list[Edit]:
        return []  # a model that is an adapter gets its base's head


class _MtpBuild(Build):
    def __init__(self, origin: Origin, quant: str | None) -> None:
        super().__init__(_MtpInputs(origin), quant)
        self._outline = _MtpInputs(origin, outline=True)

    def _write(self, folder: Path, threads: int) -> Manifest:
        # Many fine-tunes drop the head, which the headers show before any weights are fetched.
        architecture = trace_model(self.documents)[0]
        if not any(architecture.renamed(n).startswith(PREFIX) for n in self._outline.tensors()):
            raise QuickthawError(
                f"{self._snapshot.name} has no multi-token prediction head ({PREFIX}* tensors); "
                "give --draft a small model, or the key of the original checkpoint's head"
            )
        graph, tensors = match_tensors(self.documents, self._inputs.tensors())
        plan = self._recipe.plan(graph, {name: each.encoding for name, each in tensors.items()})
        own = {name: each for name, each in tensors.items() if name.startswith(PREFIX)}
        plan, places = self._write_tensors(folder, graph, own, plan, threads)
        fields = self._manifest_fields(own, {name: plan[name] for name in own}, places)
        fields["recipe"] = self._recipe_fields | {MTP: True}
        return write_manifest(folder, fields, CHUNK_BYTES)
