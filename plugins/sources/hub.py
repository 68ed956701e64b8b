"""Checkpoints on the Hugging Face Hub. A cold start needs only their names, so this is light."""

from quickthaw import Snapshot, Source


class HubSource(Source):
    def canonical(self, name: str) -> str:
        for prefix in ("hf://", "hf:", "https://huggingface.co/"):
            name = name.removeprefix(prefix)
        return name.strip().rstrip("/")

    def open(self, name: str, revision: str | None, token: str | None) -> Snapshot:
        from .hub_commit import Commit

        return Commit(name, revision, token)


SOURCE = HubSource()
