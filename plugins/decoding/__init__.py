"""Registers the default sampler, prefix caching, the encoders, and speculative decoding."""

from quickthaw import hookimpl


@hookimpl
def quickthaw_samplers() -> dict[str, str]:
    return {"standard": f"{__name__}.sampler:StandardSampler"}


@hookimpl
def quickthaw_page_policies() -> dict[str, str]:
    return {"shared-prefixes": f"{__name__}.prefix_caching:SharedPrefixes"}


@hookimpl
def quickthaw_engine_parts() -> dict[str, str]:
    return {
        "draft-loader": f"{__name__}.draft_loader:draft_loader",
        "encoder": f"{__name__}.encoder:Encoder",
        "encoder-scheduler": f"{__name__}.encoder_batching:EncoderScheduler",
        "speculator": f"{__name__}.speculator:Speculator",
        "state-cache": f"{__name__}.state_caching:SavedStates",
        "vision-encoder": f"{__name__}.encoder:TowerEncoder",
    }


@hookimpl
def quickthaw_builders() -> dict[str, str]:
    return {
        "draft": f"{__name__}.draft_loader:publisher",
        "draft-check": f"{__name__}.draft_checks:check_stored",
    }


@hookimpl
def quickthaw_proposers() -> dict[str, str]:
    return {
        "ngram": f"{__name__}.ngram_proposer:NgramProposer",
        "draft-model": f"{__name__}.draft_proposer:DraftProposer",
    }
