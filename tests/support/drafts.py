"""Loads models with `--draft`, and looks inside them."""

import gc
from contextlib import contextmanager

import quickthaw


def loaded(source, draft=None, backend="cpu", **settings):
    model = quickthaw.load(source, draft=draft, backend=backend, threads=1, **settings)
    model.wait_for_draft()
    return model


def draft_model(model):
    return model.runtime.scheduler.speculator.draft_model


def weights_of(model):
    """Returns the array that holds all of a model's weights."""
    return next(iter(model.runtime.tensors.values())).data.base


@contextmanager
def without_collector():
    """Turns the garbage collector off, so that whatever is in a cycle stays."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
