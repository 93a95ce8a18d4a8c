"""The C interface of `server/kernels`. Written by scripts/generate-bindings: do not edit."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from shardline.backends.cpu.ffi import Pointer, field, function, struct


ALIGN = 32
BLOCK_KEYS = 256
PAGE_TOKENS = 32
RANK_BLOCK = 4
ROTATED_GROUP = 256
STREAMS = 4


@struct(size=32)
class FusedRows(ctypes.Structure):
    __slots__ = ()
    ops: Pointer = field(ctypes.c_void_p, offset=0)
    count: int = field(ctypes.c_size_t, offset=8)
    rows: Pointer = field(ctypes.c_void_p, offset=16)
    rows_per_task: int = field(ctypes.c_size_t, offset=24)


@struct(size=24)
class Matrix(ctypes.Structure):
    __slots__ = ()
    data: Pointer = field(ctypes.c_void_p, offset=0)
    rows: Pointer = field(ctypes.c_void_p, offset=8)
    width: int = field(ctypes.c_size_t, offset=16)


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    RELU2 = 4
    SIGMOID = 5
    IDENTITY = 6
    SOFT_CAP = 7
    CLAMPED_SWIGLU = 8


@struct(size=64)
class Activate(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    function: int = field(ctypes.c_uint32, offset=24)
    cap: float = field(ctypes.c_float, offset=28)
    alpha: float = field(ctypes.c_float, offset=32)
    out: Matrix = field(Matrix, offset=40)


class WeightType(IntEnum):
    DENSE = 0
    PACKED_BF16 = 1
    INT4 = 2
    INT8 = 3
    NF4 = 4
    FP8 = 5
    FP4 = 6
    FP4_GROUP16 = 7
    INT5 = 8
    Q4_K = 9
    Q5_K = 10
    Q6_K = 11
    ROTATED_INT8 = 12
    ROTATED_INT12 = 13


class Dtype(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2


@struct(size=136)
class Weight(ctypes.Structure):
    __slots__ = ()
    format: Any = field(ctypes.c_void_p * 2, offset=0)
    chunks: int = field(ctypes.c_size_t, offset=16)
    chunk_bytes: int = field(ctypes.c_size_t, offset=24)
    row_words: int = field(ctypes.c_size_t, offset=32)
    streams: ctypes.Array[Any] = field(ctypes.c_void_p * 4, offset=40)
    codebooks: Pointer = field(ctypes.c_void_p, offset=72)
    group_scales: Pointer = field(ctypes.c_void_p, offset=80)
    outputs: int = field(ctypes.c_size_t, offset=88)
    columns: int = field(ctypes.c_size_t, offset=96)
    order: Pointer = field(ctypes.c_void_p, offset=104)
    group: int = field(ctypes.c_size_t, offset=112)
    weight_type: int = field(ctypes.c_uint32, offset=120)
    scales: int = field(ctypes.c_uint32, offset=124)
    zero: int = field(ctypes.c_int32, offset=128)
    factor: float = field(ctypes.c_float, offset=132)


@struct(size=168)
class PackInput(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    weight: Weight = field(Weight, offset=24)
    packed_input: Pointer = field(ctypes.c_void_p, offset=160)


@struct(size=240)
class ActivateAndPack(ctypes.Structure):
    __slots__ = ()
    activate: Activate = field(Activate, offset=0)
    pack: PackInput = field(PackInput, offset=64)
    threads: int = field(ctypes.c_size_t, offset=232)


@struct(size=32)
class BuildCodebooks(ctypes.Structure):
    __slots__ = ()
    values: Pointer = field(ctypes.c_void_p, offset=0)
    n_blocks: int = field(ctypes.c_size_t, offset=8)
    columns: int = field(ctypes.c_size_t, offset=16)
    codebooks: Pointer = field(ctypes.c_void_p, offset=24)


@struct(size=64)
class SourceRows(ctypes.Structure):
    __slots__ = ()
    values: Pointer = field(ctypes.c_void_p, offset=0)
    scales: Pointer = field(ctypes.c_void_p, offset=8)
    zeros: Pointer = field(ctypes.c_void_p, offset=16)
    minimum_scales: Pointer = field(ctypes.c_void_p, offset=24)
    block_scales: Pointer = field(ctypes.c_void_p, offset=32)
    minimums: Pointer = field(ctypes.c_void_p, offset=40)
    first: int = field(ctypes.c_size_t, offset=48)
    rows: int = field(ctypes.c_size_t, offset=56)


@struct(size=200)
class PackWeight(ctypes.Structure):
    __slots__ = ()
    source: SourceRows = field(SourceRows, offset=0)
    weight: Weight = field(Weight, offset=64)


@struct(size=152)
class Band(ctypes.Structure):
    __slots__ = ()
    weight: Weight = field(Weight, offset=0)
    bias: Pointer = field(ctypes.c_void_p, offset=136)
    first: int = field(ctypes.c_size_t, offset=144)


@struct(size=192)
class Linear(ctypes.Structure):
    __slots__ = ()
    packed_input: Pointer = field(ctypes.c_void_p, offset=0)
    band: Band = field(Band, offset=8)
    out: Matrix = field(Matrix, offset=160)
    next: Pointer = field(ctypes.c_void_p, offset=184)


@struct(size=56)
class Lora(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    module: int = field(ctypes.c_size_t, offset=24)
    out: Matrix = field(Matrix, offset=32)


@struct(size=16)
class SortSlots(ctypes.Structure):
    __slots__ = ()
    assignment: Pointer = field(ctypes.c_void_p, offset=0)
    row_words: int = field(ctypes.c_size_t, offset=8)


@struct(size=16)
class PackGrouped(ctypes.Structure):
    __slots__ = ()
    linear: Pointer = field(ctypes.c_void_p, offset=0)
    activate: Pointer = field(ctypes.c_void_p, offset=8)


class SlotInput(IntEnum):
    TOKEN = 0
    PART = 1
    SLOT = 2


@struct(size=88)
class GroupedLinear(ctypes.Structure):
    __slots__ = ()
    assignment: Pointer = field(ctypes.c_void_p, offset=0)
    matrices: Pointer = field(ctypes.c_void_p, offset=8)
    inputs: int = field(ctypes.c_size_t, offset=16)
    row_words: int = field(ctypes.c_size_t, offset=24)
    x: Matrix = field(Matrix, offset=32)
    slot_input: int = field(ctypes.c_uint32, offset=56)
    out: Matrix = field(Matrix, offset=64)


@struct(size=8)
class GroupedLora(ctypes.Structure):
    __slots__ = ()
    linear: Pointer = field(ctypes.c_void_p, offset=0)


@struct(size=48)
class Sample(ctypes.Structure):
    __slots__ = ()
    logits: Matrix = field(Matrix, offset=0)
    params: Pointer = field(ctypes.c_void_p, offset=24)
    tokens: Pointer = field(ctypes.c_void_p, offset=32)
    logprobs: Pointer = field(ctypes.c_void_p, offset=40)


@struct(size=40)
class States(ctypes.Structure):
    __slots__ = ()
    rows: Pointer = field(ctypes.c_void_p, offset=0)
    row_count: Pointer = field(ctypes.c_void_p, offset=8)
    saves: Pointer = field(ctypes.c_void_p, offset=16)
    data: Pointer = field(ctypes.c_void_p, offset=24)
    stride: int = field(ctypes.c_size_t, offset=32)


@struct(size=128)
class CausalConv(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    column: int = field(ctypes.c_size_t, offset=24)
    weight: Pointer = field(ctypes.c_void_p, offset=32)
    bias: Pointer = field(ctypes.c_void_p, offset=40)
    taps: int = field(ctypes.c_size_t, offset=48)
    silu: bool = field(ctypes.c_bool, offset=56)
    states: States = field(States, offset=64)
    out: Matrix = field(Matrix, offset=104)


@struct(size=192)
class Recurrence(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    query_column: int = field(ctypes.c_size_t, offset=24)
    key_column: int = field(ctypes.c_size_t, offset=32)
    value_column: int = field(ctypes.c_size_t, offset=40)
    gates: Matrix = field(Matrix, offset=48)
    step_column: int = field(ctypes.c_size_t, offset=72)
    step_bias: Pointer = field(ctypes.c_void_p, offset=80)
    rates: Pointer = field(ctypes.c_void_p, offset=88)
    heads: int = field(ctypes.c_size_t, offset=96)
    key_heads: int = field(ctypes.c_size_t, offset=104)
    key_size: int = field(ctypes.c_size_t, offset=112)
    value_size: int = field(ctypes.c_size_t, offset=120)
    states: States = field(States, offset=128)
    out: Matrix = field(Matrix, offset=168)


@struct(size=200)
class GatedDelta(ctypes.Structure):
    __slots__ = ()
    recurrence: Recurrence = field(Recurrence, offset=0)
    beta_column: int = field(ctypes.c_size_t, offset=192)


@struct(size=208)
class SelectiveScan(ctypes.Structure):
    __slots__ = ()
    recurrence: Recurrence = field(Recurrence, offset=0)
    skip: Pointer = field(ctypes.c_void_p, offset=192)
    least_step: float = field(ctypes.c_float, offset=200)
    most_step: float = field(ctypes.c_float, offset=204)


@struct(size=24)
class Heads(ctypes.Structure):
    __slots__ = ()
    data: Pointer = field(ctypes.c_void_p, offset=0)
    stride: int = field(ctypes.c_size_t, offset=8)
    norm: Pointer = field(ctypes.c_void_p, offset=16)


@struct(size=176)
class BidirectionalAttention(ctypes.Structure):
    __slots__ = ()
    queries: Heads = field(Heads, offset=0)
    keys: Heads = field(Heads, offset=24)
    values: Heads = field(Heads, offset=48)
    cos_sin: Matrix = field(Matrix, offset=72)
    runs: Pointer = field(ctypes.c_void_p, offset=96)
    run_count: Pointer = field(ctypes.c_void_p, offset=104)
    heads: int = field(ctypes.c_size_t, offset=112)
    kv_heads: int = field(ctypes.c_size_t, offset=120)
    head_size: int = field(ctypes.c_size_t, offset=128)
    window: int = field(ctypes.c_size_t, offset=136)
    scale: float = field(ctypes.c_float, offset=144)
    out: Matrix = field(Matrix, offset=152)


@struct(size=128)
class PagedKV(ctypes.Structure):
    __slots__ = ()
    qkv: Matrix = field(Matrix, offset=0)
    cos_sin: Matrix = field(Matrix, offset=24)
    spans: Pointer = field(ctypes.c_void_p, offset=48)
    prefix_groups: Pointer = field(ctypes.c_void_p, offset=56)
    prefix_group_count: Pointer = field(ctypes.c_void_p, offset=64)
    tables: Pointer = field(ctypes.c_void_p, offset=72)
    cache: Pointer = field(ctypes.c_void_p, offset=80)
    page_bytes: int = field(ctypes.c_size_t, offset=88)
    heads: int = field(ctypes.c_size_t, offset=96)
    kv_heads: int = field(ctypes.c_size_t, offset=104)
    head_size: int = field(ctypes.c_size_t, offset=112)
    latent_size: int = field(ctypes.c_size_t, offset=120)


@struct(size=144)
class WriteKV(ctypes.Structure):
    __slots__ = ()
    paged: PagedKV = field(PagedKV, offset=0)
    key_norm: Pointer = field(ctypes.c_void_p, offset=128)
    value_norm: Pointer = field(ctypes.c_void_p, offset=136)


@struct(size=208)
class AttentionArgs(ctypes.Structure):
    __slots__ = ()
    paged: PagedKV = field(PagedKV, offset=0)
    query_norm: Pointer = field(ctypes.c_void_p, offset=128)
    window: int = field(ctypes.c_size_t, offset=136)
    scale: float = field(ctypes.c_float, offset=144)
    soft_cap: float = field(ctypes.c_float, offset=148)
    sinks: Pointer = field(ctypes.c_void_p, offset=152)
    scaling_beta: float = field(ctypes.c_float, offset=160)
    scaling_length: int = field(ctypes.c_size_t, offset=168)
    heads_per_task: int = field(ctypes.c_size_t, offset=176)
    out: Matrix = field(Matrix, offset=184)


@struct(size=232)
class Attention(ctypes.Structure):
    __slots__ = ()
    args: AttentionArgs = field(AttentionArgs, offset=0)
    logit_tokens: Pointer = field(ctypes.c_void_p, offset=208)
    logit_rows: Pointer = field(ctypes.c_void_p, offset=216)
    split: Pointer = field(ctypes.c_void_p, offset=224)


@struct(size=224)
class CrossAttention(ctypes.Structure):
    __slots__ = ()
    args: AttentionArgs = field(AttentionArgs, offset=0)
    images: Pointer = field(ctypes.c_void_p, offset=208)
    offset: int = field(ctypes.c_size_t, offset=216)


@struct(size=8)
class FoldAttention(ctypes.Structure):
    __slots__ = ()
    attention: Pointer = field(ctypes.c_void_p, offset=0)


@struct(size=200)
class Embed(ctypes.Structure):
    __slots__ = ()
    table: Weight = field(Weight, offset=0)
    first: int = field(ctypes.c_size_t, offset=136)
    ids: Pointer = field(ctypes.c_void_p, offset=144)
    offset: int = field(ctypes.c_size_t, offset=152)
    module: int = field(ctypes.c_size_t, offset=160)
    scale: float = field(ctypes.c_float, offset=168)
    out: Matrix = field(Matrix, offset=176)


@struct(size=72)
class Add(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    y: Matrix = field(Matrix, offset=24)
    out: Matrix = field(Matrix, offset=48)


@struct(size=56)
class Gather(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    index: Pointer = field(ctypes.c_void_p, offset=24)
    out: Matrix = field(Matrix, offset=32)


@struct(size=96)
class MaskedAxpby(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    y: Matrix = field(Matrix, offset=24)
    flags: Pointer = field(ctypes.c_void_p, offset=48)
    flag: int = field(ctypes.c_uint8, offset=56)
    keep: float = field(ctypes.c_float, offset=60)
    scale: float = field(ctypes.c_float, offset=64)
    out: Matrix = field(Matrix, offset=72)


@struct(size=56)
class Scale(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    factor: float = field(ctypes.c_float, offset=24)
    out: Matrix = field(Matrix, offset=32)


@struct(size=72)
class CopyColumns(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    runs: Pointer = field(ctypes.c_void_p, offset=24)
    run_count: int = field(ctypes.c_size_t, offset=32)
    first: int = field(ctypes.c_size_t, offset=40)
    out: Matrix = field(Matrix, offset=48)


@struct(size=64)
class Norm(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    weights: Pointer = field(ctypes.c_void_p, offset=24)
    group_size: int = field(ctypes.c_size_t, offset=32)
    out: Matrix = field(Matrix, offset=40)


@struct(size=56)
class CosSin(ctypes.Structure):
    __slots__ = ()
    angles: Matrix = field(Matrix, offset=0)
    scale: float = field(ctypes.c_float, offset=24)
    out: Matrix = field(Matrix, offset=32)


class Scoring(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1


@struct(size=112)
class Route(ctypes.Structure):
    __slots__ = ()
    logits: Matrix = field(Matrix, offset=0)
    scoring: int = field(ctypes.c_uint32, offset=24)
    bias: Pointer = field(ctypes.c_void_p, offset=32)
    groups: int = field(ctypes.c_size_t, offset=40)
    top_groups: int = field(ctypes.c_size_t, offset=48)
    normalize: bool = field(ctypes.c_bool, offset=56)
    eps: float = field(ctypes.c_float, offset=60)
    scale: float = field(ctypes.c_float, offset=64)
    expert_scales: Pointer = field(ctypes.c_void_p, offset=72)
    assignment: Pointer = field(ctypes.c_void_p, offset=80)
    weights: Matrix = field(Matrix, offset=88)


@struct(size=80)
class Combine(ctypes.Structure):
    __slots__ = ()
    assignment: Pointer = field(ctypes.c_void_p, offset=0)
    results: Matrix = field(Matrix, offset=8)
    weights: Matrix = field(Matrix, offset=32)
    out: Matrix = field(Matrix, offset=56)


@struct(size=56)
class JoinSlots(ctypes.Structure):
    __slots__ = ()
    assignment: Pointer = field(ctypes.c_void_p, offset=0)
    results: Matrix = field(Matrix, offset=8)
    out: Matrix = field(Matrix, offset=32)


@struct(size=112)
class GatedNorm(ctypes.Structure):
    __slots__ = ()
    x: Matrix = field(Matrix, offset=0)
    gates: Matrix = field(Matrix, offset=24)
    column: int = field(ctypes.c_size_t, offset=48)
    weights: Pointer = field(ctypes.c_void_p, offset=56)
    weight_count: int = field(ctypes.c_size_t, offset=64)
    group_size: int = field(ctypes.c_size_t, offset=72)
    gate_first: bool = field(ctypes.c_bool, offset=80)
    out: Matrix = field(Matrix, offset=88)


OPERATIONS = (
    FusedRows,
    ActivateAndPack,
    BuildCodebooks,
    PackWeight,
    Linear,
    Lora,
    SortSlots,
    PackGrouped,
    GroupedLinear,
    GroupedLora,
    Sample,
    CausalConv,
    GatedDelta,
    SelectiveScan,
    BidirectionalAttention,
    WriteKV,
    Attention,
    CrossAttention,
    FoldAttention,
)


ROW_OPERATIONS = (
    Embed,
    PackInput,
    Add,
    Gather,
    MaskedAxpby,
    Scale,
    CopyColumns,
    Norm,
    Activate,
    CosSin,
    Route,
    Combine,
    JoinSlots,
    GatedNorm,
)


@struct(size=16)
class LoraSlices(ctypes.Structure):
    __slots__ = ()
    slices: Pointer = field(ctypes.c_void_p, offset=0)
    count: int = field(ctypes.c_size_t, offset=8)


class Level(IntEnum):
    PORTABLE = 0
    AVX2 = 1
    AVX512 = 2
    AVX512_VNNI = 3
    AVX512_BF16 = 4
    NEON = 5


class Library:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.shardline_has_level: Callable[[int], bool] = function(
            library.shardline_has_level, ctypes.c_bool, ctypes.c_uint32
        )
        self.shardline_engine_new: Callable[[int, int, int], Pointer] = function(
            library.shardline_engine_new, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_size_t
        )
        self.shardline_engine_free: Callable[[Pointer], None] = function(
            library.shardline_engine_free, None, ctypes.c_void_p
        )
        self.shardline_lay_out: Callable[[Pointer, Pointer], None] = function(
            library.shardline_lay_out, None, ctypes.c_void_p, ctypes.c_void_p
        )
        self.shardline_head_bytes: Callable[[Pointer, int, bool], int] = function(
            library.shardline_head_bytes, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool
        )
        self.shardline_count_tasks: Callable[[Pointer, int, Pointer], None] = function(
            library.shardline_count_tasks, None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
        )
        self.shardline_barrier: Callable[[Pointer, int, int, int], bool] = function(
            library.shardline_barrier, ctypes.c_bool, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t
        )
        self.shardline_run: Callable[[Pointer, Pointer, int], None] = function(
            library.shardline_run, None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
        )


@struct(size=32)
class Rows(ctypes.Structure):
    __slots__ = ()
    count: int = field(ctypes.c_size_t, offset=0)
    adapters: Pointer = field(ctypes.c_void_p, offset=8)
    runs: Pointer = field(ctypes.c_void_p, offset=16)
    run_count: int = field(ctypes.c_size_t, offset=24)


@struct(size=32)
class Codebook(ctypes.Structure):
    __slots__ = ()
    table: ctypes.Array[Any] = field(ctypes.c_uint8 * 16, offset=0)
    outliers: Pointer = field(ctypes.c_void_p, offset=16)
    count: int = field(ctypes.c_size_t, offset=24)


@struct(size=64)
class Assignment(ctypes.Structure):
    __slots__ = ()
    tokens: Pointer = field(ctypes.c_void_p, offset=0)
    top_k: int = field(ctypes.c_size_t, offset=8)
    matrices: int = field(ctypes.c_size_t, offset=16)
    chosen: Pointer = field(ctypes.c_void_p, offset=24)
    slot_indices: Pointer = field(ctypes.c_void_p, offset=32)
    slots: Pointer = field(ctypes.c_void_p, offset=40)
    groups: Pointer = field(ctypes.c_void_p, offset=48)
    group_count: Pointer = field(ctypes.c_void_p, offset=56)


@struct(size=24)
class GroupedMatrix(ctypes.Structure):
    __slots__ = ()
    bands: Pointer = field(ctypes.c_void_p, offset=0)
    band_count: int = field(ctypes.c_size_t, offset=8)
    module: int = field(ctypes.c_size_t, offset=16)


@struct(size=24)
class SamplingParams(ctypes.Structure):
    __slots__ = ()
    temperature: float = field(ctypes.c_float, offset=0)
    top_k: int = field(ctypes.c_uint32, offset=4)
    top_p: float = field(ctypes.c_float, offset=8)
    typical_p: float = field(ctypes.c_float, offset=12)
    uniform: float = field(ctypes.c_double, offset=16)


@struct(size=12)
class StateRow(ctypes.Structure):
    __slots__ = ()
    first: int = field(ctypes.c_uint32, offset=0)
    tokens: int = field(ctypes.c_uint32, offset=4)
    source: int = field(ctypes.c_int32, offset=8)


@struct(size=32)
class NormWeights(ctypes.Structure):
    __slots__ = ()
    weight: Pointer = field(ctypes.c_void_p, offset=0)
    bias: Pointer = field(ctypes.c_void_p, offset=8)
    module: int = field(ctypes.c_size_t, offset=16)
    eps: float = field(ctypes.c_float, offset=24)
    centered: bool = field(ctypes.c_bool, offset=28)


@struct(size=16)
class QueryRun(ctypes.Structure):
    __slots__ = ()
    row: int = field(ctypes.c_uint32, offset=0)
    length: int = field(ctypes.c_uint32, offset=4)
    first: int = field(ctypes.c_uint32, offset=8)
    end: int = field(ctypes.c_uint32, offset=12)


@struct(size=24)
class Span(ctypes.Structure):
    __slots__ = ()
    row: int = field(ctypes.c_uint32, offset=0)
    tokens: int = field(ctypes.c_uint32, offset=4)
    position: int = field(ctypes.c_uint32, offset=8)
    table: int = field(ctypes.c_uint32, offset=12)
    end: int = field(ctypes.c_uint32, offset=16)
    start: int = field(ctypes.c_uint32, offset=20)


@struct(size=304)
class KeySplit(ctypes.Structure):
    __slots__ = ()
    threads: int = field(ctypes.c_size_t, offset=0)
    partials: Pointer = field(ctypes.c_void_p, offset=8)
    partial_words: int = field(ctypes.c_size_t, offset=16)
    spans: int = field(ctypes.c_size_t, offset=24)
    tokens: int = field(ctypes.c_size_t, offset=32)
    starts: ctypes.Array[Any] = field(ctypes.c_uint32 * 65, offset=40)


@struct(size=16)
class ImageKV(ctypes.Structure):
    __slots__ = ()
    pages: Pointer = field(ctypes.c_void_p, offset=0)
    keys: int = field(ctypes.c_size_t, offset=8)


@struct(size=56)
class LoraSlice(ctypes.Structure):
    __slots__ = ()
    down: Pointer = field(ctypes.c_void_p, offset=0)
    up: Pointer = field(ctypes.c_void_p, offset=8)
    keep: Pointer = field(ctypes.c_void_p, offset=16)
    shift: Pointer = field(ctypes.c_void_p, offset=24)
    rank: int = field(ctypes.c_size_t, offset=32)
    column: int = field(ctypes.c_size_t, offset=40)
    width: int = field(ctypes.c_size_t, offset=48)


@struct(size=8)
class Slot(ctypes.Structure):
    __slots__ = ()
    token: int = field(ctypes.c_uint32, offset=0)
    group: int = field(ctypes.c_uint32, offset=4)


@struct(size=16)
class Group(ctypes.Structure):
    __slots__ = ()
    matrix: int = field(ctypes.c_uint32, offset=0)
    first_slot: int = field(ctypes.c_uint32, offset=4)
    slots: int = field(ctypes.c_uint32, offset=8)
    cost_before: int = field(ctypes.c_uint32, offset=12)


@struct(size=160)
class GroupedBand(ctypes.Structure):
    __slots__ = ()
    band: Band = field(Band, offset=0)
    packed_input: Pointer = field(ctypes.c_void_p, offset=152)
