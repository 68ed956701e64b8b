import pytest

from quickthaw import hookimpl


@pytest.fixture
def offer(plugin):
    """Returns a function that registers one value through the hook `quickthaw_<kind>`."""

    def offer(kind, name, value):
        hooks = {f"quickthaw_{kind}": hookimpl(lambda self: {name: value})}
        plugin(type(f"Offer_{kind}", (), hooks)())

    return offer
