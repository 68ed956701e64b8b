"""Names a model's multi-token prediction (MTP) head, which is an artifact of its own.

The artifact has only the `mtp.*` tensors. The head shares the model's embedding and LM head.
"""

import json
from collections.abc import Mapping

from quickthaw import QuickthawError, json_document, registered

MTP = "mtp"  # the value of --draft, the variant of an architecture, and a field of the recipe
PREFIX = "mtp."  # of the head's own tensors


def head_documents(documents: Mapping[str, str]) -> dict[str, str]:
    """Returns the documents of a model's head, or refuses an architecture that has none."""
    config = json_document(documents, "config.json")
    variant = f"{config.get('model_type')}:{MTP}"
    if variant not in registered("architectures"):
        raise QuickthawError(
            f"quickthaw runs no multi-token prediction head for {config.get('model_type')!r:.40}; "
            "give --draft a small model with the same tokenizer"
        )
    return {"config.json": json.dumps(config | {"model_type": variant}, indent=2)}
