"""Points a model's ref at an artifact, or back at the one before."""

from contextlib import suppress

from quickthaw.artifact import conditional, refs
from quickthaw.artifact.manifest import Manifest
from quickthaw.artifact.records import Damaged
from quickthaw.contracts.store import Store
from quickthaw.errors import NotFound, QuickthawError

from .inventory import Inventory, base_of, first_names, read_complete
from .ref_updates import StoredRef, equivalent_names


def promote(store: Store, name: refs.Name, artifact: str | None, force: bool) -> refs.Ref:
    """Points a name at `artifact`, or at its previous artifact if that is None.

    With `force`, it does so even in a store that ignores conditional writes.
    """
    own, *twins = (StoredRef.read(store, each.object_key) for each in equivalent_names(name))
    old = own.intact_ref
    has_types = name.quant or "size" in dict(name.amendments)
    if own.content is None and not (artifact and has_types):
        refuse_if_ambiguous(store, name, artifact)
    if not artifact and own.content is None:
        raise NotFound(f"{store.url} has no ref for {name}; `quickthaw ls` lists those it has")
    artifact = artifact or (old.previous if old else None)
    if not artifact:
        raise QuickthawError(f"{name} has no earlier artifact in {store.url}; give one's key")
    manifest = read_complete(store, artifact)
    if old:
        _refuse_other_kind(store, old, manifest)
    if not force:
        conditional.check(store)
    new = own.pointed_at(name, manifest)
    if not own.change(new):
        raise QuickthawError(f"somebody else has just moved {name}; look at `quickthaw ls` first")
    # Other spellings of the name move with it, even if an earlier promotion was interrupted.
    for slot in twins:
        if (twin := slot.intact_ref) and twin.artifact == new.previous:
            slot.change(slot.pointed_at(twin.name, manifest))
    return new


def _refuse_other_kind(store: Store, old: refs.Ref, new: Manifest) -> None:
    """Refuses to turn a model's name into an adapter's or a head's, as a wrong key would."""
    with suppress(NotFound, Damaged):  # a name whose artifact is gone may become anything
        kinds = [_kind(each) for each in (refs.follow(store, old), new)]
        if kinds[0] != kinds[1]:
            raise QuickthawError(
                f"{old.name} is {kinds[0]}, but {new.key} is {kinds[1]}; check the key in "
                "`quickthaw ls`, or promote it to another name"
            )


def _kind(manifest: Manifest) -> str:
    if "mtp" in manifest.recipe:
        return "an MTP head"
    return "an adapter" if base_of(manifest) else "a model"


def refuse_if_ambiguous(store: Store, name: refs.Name, artifact: str | None = None) -> None:
    """Raises if the model has refs under other options, as after a forgotten --quant.

    `artifact` is the one that the name was to be promoted to.
    """
    others = [ref for ref in Inventory(store).refs if ref.name.model == name.model]
    if not others:
        return
    others.sort(key=lambda ref: (ref.artifact != artifact, str(ref.name)))
    remedy = "give --quant, --revision and the build options as the deployment does"
    if (nearest := others[0]).artifact == artifact and nearest.name.amendments:
        add_quant = f"add --quant {nearest.name.quant}, or " if nearest.name.quant else ""
        remedy += f". For a name without build options, {add_quant}use a new name such as prod"
    listed = first_names([ref.name for ref in others])
    raise NotFound(f"{store.url} has no ref for {name}, only for {listed}; {remedy}")
