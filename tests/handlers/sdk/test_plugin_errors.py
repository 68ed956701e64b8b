"""A mistake in an outside architecture or dialect is put down to the plugin, and not the file."""

import pytest

import quickthaw
from quickthaw.plugins.architectures.blocks import GgufDialect
from quickthaw.plugins.architectures.qwen2 import Qwen2
from support import to_gguf

_HERE = r" \(at .*test_plugin_errors.py:\d+\); "
_ATTENTION = r"model\.layers\.0\.self_attn"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"__init__": lambda _, config: config["n_embed"]}, "KeyError: 'n_embed'" + _HERE),
        ({"norm": lambda self, *_: self.eps}, "AttributeError: .*'eps'" + _HERE),
        ({"norm": lambda *_: [][0]}, "IndexError: .*" + _HERE),
        ({"renamed": lambda _, name: {}[name]}, "KeyError: .*" + _HERE),
        ({"ignored": lambda _, name: False}, "is a method; make it a list of shell patterns"),
        ({"kept_dense": "*.gate.weight"}, "is a str; make it a list of shell patterns"),
        ({"tied": lambda _: {}}, "`tied` must be a dict"),
        ({"renamed": {"a": "b"}}, "is a dict; make it a method"),
        (
            {"renames": {".o_proj.": ".out."}},
            rf"missing the tensor {_ATTENTION}.o_proj.*unused {_ATTENTION}.o_proj.weight \(renamed",
        ),
        (
            {"mix": lambda self, x, *_: x, "renames": {".self_attn.": ".attn."}},
            rf"unexpected tensor {_ATTENTION}.k_proj.bias \(renamed to .*`ignored`",
        ),
    ],
    ids=range(10),
)
def test_the_error_names_the_plugin_and_the_cause(offer, qwen2, members, message):
    offer("architectures", "qwen2", type("Faulty", (Qwen2,), members))
    with pytest.raises(quickthaw.QuickthawError, match=message) as refusal:
        quickthaw.load(qwen2)
    assert "the plugin " in str(refusal.value)
    assert "a plugin can add it" not in str(refusal.value)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"config": lambda *_: {}["n_embed"]}, "KeyError: 'n_embed'"),
        ({"tensors": lambda *_: {}["bias"]}, "KeyError: 'bias'"),
        ({"tensors": lambda self, *_: self.names}, "AttributeError: .*'names'"),
        ({"config": lambda *_: len(1)}, "TypeError: .*"),
        # The error comes from quickthaw's own code, which the plugin has called.
        ({"config": lambda self, *_: super(type(self), self).config({}, {})}, "KeyError: .*"),
    ],
    ids=range(5),
)
def test_so_does_that_of_a_dialect(offer, qwen2, tmp_path, members, message):
    to_gguf.convert(qwen2, path := tmp_path / "model.gguf")
    offer(
        "dialects", "gguf:qwen2", type("Faulty", (GgufDialect,), members | {"model_type": "qwen2"})
    )
    with pytest.raises(quickthaw.QuickthawError, match=f"the plugin .*{message}{_HERE}"):
        quickthaw.load(path)
