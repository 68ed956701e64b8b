"""The types of c/program.h, which explains them."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any

from quickthaw.nodes import MOST_CHOSEN
from quickthaw.step import STEP_TOKENS

PANEL = 16
LINE = 4 * PANEL
BLOCK = 32
BLOCK_BYTES = 52
VALUE_ALIGNMENT = 32
QUERY_TILE = 6
STATE_COLUMNS = 32
TOKEN_FIELDS = 6
READ_BYTES = 3 << 20
FLOAT_TYPES = ("float16", "bfloat16", "float32")


class OffsetKind(IntEnum):
    NONE = 0
    LIKE_SCALES = 1
    ZEROS = 2


class Kind(IntEnum):
    EMBED = 0
    RMS_NORM = 1
    QUANTIZE = 2
    PRODUCT = 3
    GATED_PRODUCT = 4
    ROPE = 5
    CACHE = 6
    ATTEND = 7
    ADD = 8
    MULTIPLY = 9
    SILU = 10
    GELU = 11
    SCALE = 12
    SLICE = 13
    GATHER = 14
    LAYER_NORM = 15
    EMBED_PLACE = 16
    EXACT_GELU = 17
    SIGMOID = 18
    TANH = 19
    WEIGHT = 20
    PLACE = 21
    ROUTE = 22
    SPREAD = 23
    COMBINE = 24
    CONVOLUTION = 25
    DELTA_RULE = 26
    READ = 27


def _fields(ctype: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, ctype) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data table bias input output"),
        *_fields(c_int32, "rows columns bits float_type group supergroup zero offset_kind span"),
        *_fields(c_int32, "panel_bytes offsets_at super_scales_at super_offsets_at codes_at"),
        *_fields(c_int32, "group_step offset_step block_step gap is_inline is_e4m3"),
    )


class Routes(Structure):
    _fields_ = (
        ("run_count", c_int32),
        *_fields(c_int32 * 3 * (STEP_TOKENS * MOST_CHOSEN), "runs choices"),
    )


class DeltaRule(Structure):
    _fields_ = (
        *_fields(c_void_p, "queries keys values steps strengths log_rates step_bias"),
        *_fields(c_int32, "heads key_heads key_size value_size"),
    )


class Op(Structure):
    _fields_ = (
        *_fields(c_void_p, "input other bias output matrices cache state routes rule"),
        *_fields(c_int64, "page_bytes head_bytes slot_items"),
        *_fields(c_int32, "kind width matrix_count activation span center"),
        *_fields(c_int32, "other_width start run period chosen normalizes"),
        *_fields(c_int32, "head_size frequencies kv_heads causal window is_int8"),
        *_fields(c_float, "parameter shift"),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "tokens pages scratch"),
        ("scratch_bytes", c_int64),
        ("count", c_int32),
        ("amx_product", c_void_p),
    )


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
