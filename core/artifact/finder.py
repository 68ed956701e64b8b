"""Finds the manifest of the model that the user named. A hit costs two small reads."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from .. import defaults, registry
from ..contracts.store import Store
from ..errors import NotFound, QuickthawError
from . import refs
from .manifest import Manifest
from .origin import Origin
from .records import Damaged

T = TypeVar("T")
Permit = Callable[[Any], None]
"""Raises to forbid a build. It is called with None on a miss, and again with the build's lease."""


class BuildOptions(NamedTuple):
    """Says how a cold start builds a missing artifact."""

    threads: int
    # Takes the documents and the weights' size.
    check_fits: Callable[[Mapping[str, str], int], None]
    circumstances: str  # besides the model, all that could make one build fail and another not
    permit: Permit


class Publisher(Protocol):
    """Builds and publishes the artifact for one model's name. The build plugin provides it."""

    has_built: bool

    def look_locally(self, may_write: bool) -> Manifest | None:
        """Finds a model by the content of its files. Returns None unless they are all local."""

    def has_outdated(self, ref: refs.Ref) -> bool:
        """Says whether a local input has changed since the ref's last build."""

    def supply(self, attempt: Callable[[], T], options: BuildOptions, cause: Exception) -> T:
        """Builds, or waits for another's build, until `attempt` finds all that it needs."""


class Finder:
    """Finds an artifact that cannot be built, since it is known only by its key or its digest."""

    has_built = False

    def __init__(self, subject: str, look: Callable[[], Manifest]) -> None:
        self.subject = subject
        """A hash of what was asked for, which is equal in every process that asks the same."""
        self.look = look
        """Returns the manifest that the store has now, and never builds."""

    def find(self) -> Manifest:
        return self.look()

    def repair(self, manifest: Manifest, fetch: Callable[[], T]) -> T:
        """Fetches again a damaged part of an artifact, after a rebuild if that is allowed."""
        return fetch()


class NameFinder(Finder):
    """Finds a model by its name's ref. With a `builder`, it builds what is missing or damaged."""

    def __init__(
        self, store: Store, origin: Origin, quant: str | None, builder: BuildOptions | None
    ) -> None:
        self._store, self._origin, self._builder = store, origin, builder
        self._name = refs.Name.of(origin, quant)
        super().__init__(self._name.digest, self._look_afresh)

    def find(self) -> Manifest:
        self._forget()
        return self._supplied(self._look)

    def repair(self, manifest: Manifest, fetch: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return fetch()
            except Damaged as error:
                if (current := self._look()).digest != manifest.digest:
                    remedy = f"start again, since {current.key} has replaced it"
                    raise QuickthawError(f"{error.fault}; {remedy}") from error
                raise

        return self._supplied(attempt)

    @cached_property
    def _publisher(self) -> Publisher:
        make = registry.builders[defaults.BUILDER]
        return cast(Publisher, make(self._store, self._origin, self._name.quant))

    def _forget(self) -> None:
        """Drops the cached publisher, since the source and the refs may have changed."""
        vars(self).pop("_publisher", None)

    def _look_afresh(self) -> Manifest:
        self._forget()
        return self._look()

    def _look(self) -> Manifest:
        if self._origin.is_at_hand and (found := self._publisher.look_locally(bool(self._builder))):
            return found
        ref = refs.read(self._store, self._name)
        is_watched = ref and (ref.fingerprints or self._origin.is_at_hand)
        if ref and not (is_watched and self._publisher.has_outdated(ref)):
            return refs.follow(self._store, ref)
        raise NotFound(f"{self._store.url} has no {self._name}")

    def _supplied(self, attempt: Callable[[], T]) -> T:
        """Returns what `attempt` gives, after a build if it finds something missing or damaged."""
        try:
            return attempt()
        except (NotFound, Damaged) as error:
            if not self._builder and isinstance(error, NotFound):
                raise NotFound(
                    f"{self._store.url} has no {self._name}, and building is turned off; "
                    "look in `quickthaw ls` for its exact name and --quant, or build or promote it"
                ) from None
            if not self._builder:
                raise
            # Kept past this block, the error would hold the caller's frames and model in a cycle.
            result = self._publisher.supply(attempt, self._builder, error)
        self.has_built = self._publisher.has_built
        self._forget()  # which also deletes what its sources have downloaded
        return result
