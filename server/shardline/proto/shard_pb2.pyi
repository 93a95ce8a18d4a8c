from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ("headers_only", "max_rows", "prefill_tokens", "adapters", "rank", "pinned", "spare_tokens", "checks_weights")
    HEADERS_ONLY_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    SPARE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHECKS_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    headers_only: bool
    max_rows: int
    prefill_tokens: int
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterSource]
    rank: Rank
    pinned: Pinned
    spare_tokens: int
    checks_weights: bool
    def __init__(self, headers_only: _Optional[bool] = ..., max_rows: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., adapters: _Optional[_Iterable[_Union[AdapterSource, _Mapping]]] = ..., rank: _Optional[_Union[Rank, _Mapping]] = ..., pinned: _Optional[_Union[Pinned, _Mapping]] = ..., spare_tokens: _Optional[int] = ..., checks_weights: _Optional[bool] = ...) -> None: ...

class Pinned(_message.Message):
    __slots__ = ("revision", "base_revision", "weights", "dtype", "base", "adapter_files", "no_draft_model")
    class AdapterFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    REVISION_FIELD_NUMBER: _ClassVar[int]
    BASE_REVISION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FILES_FIELD_NUMBER: _ClassVar[int]
    NO_DRAFT_MODEL_FIELD_NUMBER: _ClassVar[int]
    revision: str
    base_revision: str
    weights: AdapterSource
    dtype: str
    base: str
    adapter_files: _containers.ScalarMap[str, bytes]
    no_draft_model: bool
    def __init__(self, revision: _Optional[str] = ..., base_revision: _Optional[str] = ..., weights: _Optional[_Union[AdapterSource, _Mapping]] = ..., dtype: _Optional[str] = ..., base: _Optional[str] = ..., adapter_files: _Optional[_Mapping[str, bytes]] = ..., no_draft_model: _Optional[bool] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("index", "count", "hosts", "rendezvous")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    hosts: int
    rendezvous: str
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., hosts: _Optional[int] = ..., rendezvous: _Optional[str] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("problems", "model", "text", "cache", "adapters", "default_adapter", "base_model", "pinned", "spare_tokens", "fingerprint", "shape_digest")
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    BASE_MODEL_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    SPARE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    model: Model
    text: TokenizerConfig
    cache: CacheLayout
    adapters: _containers.RepeatedCompositeFieldContainer[AdapterInfo]
    default_adapter: AdapterInfo
    base_model: str
    pinned: Pinned
    spare_tokens: int
    fingerprint: bytes
    shape_digest: bytes
    def __init__(self, problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., text: _Optional[_Union[TokenizerConfig, _Mapping]] = ..., cache: _Optional[_Union[CacheLayout, _Mapping]] = ..., adapters: _Optional[_Iterable[_Union[AdapterInfo, _Mapping]]] = ..., default_adapter: _Optional[_Union[AdapterInfo, _Mapping]] = ..., base_model: _Optional[str] = ..., pinned: _Optional[_Union[Pinned, _Mapping]] = ..., spare_tokens: _Optional[int] = ..., fingerprint: _Optional[bytes] = ..., shape_digest: _Optional[bytes] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("cause", "remedy")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    cause: str
    remedy: str
    def __init__(self, cause: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("family", "implementation", "layout", "device", "backend", "dtype", "sha", "vocab_size", "weight_bytes", "memory_bytes", "context", "rope_switch", "prefill_tokens", "pipeline_tag", "vision", "shards", "quantization", "cpu_level", "limitations", "pooling", "draft_model")
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    IMPLEMENTATION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHA_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ROPE_SWITCH_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_TAG_FIELD_NUMBER: _ClassVar[int]
    VISION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    CPU_LEVEL_FIELD_NUMBER: _ClassVar[int]
    LIMITATIONS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MODEL_FIELD_NUMBER: _ClassVar[int]
    family: str
    implementation: str
    layout: str
    device: str
    backend: str
    dtype: str
    sha: str
    vocab_size: int
    weight_bytes: int
    memory_bytes: int
    context: Context
    rope_switch: RopeSwitch
    prefill_tokens: int
    pipeline_tag: str
    vision: Vision
    shards: int
    quantization: str
    cpu_level: str
    limitations: _containers.RepeatedScalarFieldContainer[str]
    pooling: Pooling
    draft_model: DraftModel
    def __init__(self, family: _Optional[str] = ..., implementation: _Optional[str] = ..., layout: _Optional[str] = ..., device: _Optional[str] = ..., backend: _Optional[str] = ..., dtype: _Optional[str] = ..., sha: _Optional[str] = ..., vocab_size: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., context: _Optional[_Union[Context, _Mapping]] = ..., rope_switch: _Optional[_Union[RopeSwitch, _Mapping]] = ..., prefill_tokens: _Optional[int] = ..., pipeline_tag: _Optional[str] = ..., vision: _Optional[_Union[Vision, _Mapping]] = ..., shards: _Optional[int] = ..., quantization: _Optional[str] = ..., cpu_level: _Optional[str] = ..., limitations: _Optional[_Iterable[str]] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., draft_model: _Optional[_Union[DraftModel, _Mapping]] = ...) -> None: ...

class DraftModel(_message.Message):
    __slots__ = ("description", "longest")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FIELD_NUMBER: _ClassVar[int]
    description: str
    longest: int
    def __init__(self, description: _Optional[str] = ..., longest: _Optional[int] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("description", "dimensions", "labels", "multi_label", "regression", "reports_logits", "normalized", "prompts", "default_prompt", "skips_prompt", "token_types", "whole_inputs", "trailing_padding", "chat", "pooler_digest")
    class PromptsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MULTI_LABEL_FIELD_NUMBER: _ClassVar[int]
    REGRESSION_FIELD_NUMBER: _ClassVar[int]
    REPORTS_LOGITS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZED_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PROMPT_FIELD_NUMBER: _ClassVar[int]
    SKIPS_PROMPT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    WHOLE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    TRAILING_PADDING_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    POOLER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    description: str
    dimensions: int
    labels: _containers.RepeatedScalarFieldContainer[str]
    multi_label: bool
    regression: bool
    reports_logits: bool
    normalized: bool
    prompts: _containers.ScalarMap[str, str]
    default_prompt: str
    skips_prompt: bool
    token_types: bool
    whole_inputs: bool
    trailing_padding: int
    chat: ChatInputs
    pooler_digest: bytes
    def __init__(self, description: _Optional[str] = ..., dimensions: _Optional[int] = ..., labels: _Optional[_Iterable[str]] = ..., multi_label: _Optional[bool] = ..., regression: _Optional[bool] = ..., reports_logits: _Optional[bool] = ..., normalized: _Optional[bool] = ..., prompts: _Optional[_Mapping[str, str]] = ..., default_prompt: _Optional[str] = ..., skips_prompt: _Optional[bool] = ..., token_types: _Optional[bool] = ..., whole_inputs: _Optional[bool] = ..., trailing_padding: _Optional[int] = ..., chat: _Optional[_Union[ChatInputs, _Mapping]] = ..., pooler_digest: _Optional[bytes] = ...) -> None: ...

class ChatInputs(_message.Message):
    __slots__ = ("content_parts", "variables")
    CONTENT_PARTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    content_parts: bool
    variables: str
    def __init__(self, content_parts: _Optional[bool] = ..., variables: _Optional[str] = ...) -> None: ...

class Vision(_message.Message):
    __slots__ = ("image", "video", "processor_source", "token_ids", "bidirectional_tokens", "affects_all_tokens", "template_needs_parts")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    PROCESSOR_SOURCE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BIDIRECTIONAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    AFFECTS_ALL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_NEEDS_PARTS_FIELD_NUMBER: _ClassVar[int]
    image: Modality
    video: Modality
    processor_source: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    bidirectional_tokens: int
    affects_all_tokens: bool
    template_needs_parts: bool
    def __init__(self, image: _Optional[_Union[Modality, _Mapping]] = ..., video: _Optional[_Union[Modality, _Mapping]] = ..., processor_source: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., bidirectional_tokens: _Optional[int] = ..., affects_all_tokens: _Optional[bool] = ..., template_needs_parts: _Optional[bool] = ...) -> None: ...

class Modality(_message.Message):
    __slots__ = ("error", "only_alone", "markup", "placeholder", "in_template", "replaces_markup")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ONLY_ALONE_FIELD_NUMBER: _ClassVar[int]
    MARKUP_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    IN_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    REPLACES_MARKUP_FIELD_NUMBER: _ClassVar[int]
    error: str
    only_alone: str
    markup: str
    placeholder: str
    in_template: bool
    replaces_markup: bool
    def __init__(self, error: _Optional[str] = ..., only_alone: _Optional[str] = ..., markup: _Optional[str] = ..., placeholder: _Optional[str] = ..., in_template: _Optional[bool] = ..., replaces_markup: _Optional[bool] = ...) -> None: ...

class AdapterSource(_message.Message):
    __slots__ = ("path", "revision")
    PATH_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    path: str
    revision: str
    def __init__(self, path: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class AdapterInfo(_message.Message):
    __slots__ = ("problem", "held_bytes", "changes_images", "vocab_size", "source", "text_key", "text")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHANGES_IMAGES_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TEXT_KEY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    held_bytes: int
    changes_images: bool
    vocab_size: int
    source: AdapterSource
    text_key: bytes
    text: TokenizerConfig
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., held_bytes: _Optional[int] = ..., changes_images: _Optional[bool] = ..., vocab_size: _Optional[int] = ..., source: _Optional[_Union[AdapterSource, _Mapping]] = ..., text_key: _Optional[bytes] = ..., text: _Optional[_Union[TokenizerConfig, _Mapping]] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("id", "source", "checked", "digest")
    ID_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CHECKED_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    id: int
    source: AdapterSource
    checked: AdapterInfo
    digest: bytes
    def __init__(self, id: _Optional[int] = ..., source: _Optional[_Union[AdapterSource, _Mapping]] = ..., checked: _Optional[_Union[AdapterInfo, _Mapping]] = ..., digest: _Optional[bytes] = ...) -> None: ...

class LoadAssetResponse(_message.Message):
    __slots__ = ("problem", "digest")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    digest: bytes
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., digest: _Optional[bytes] = ...) -> None: ...

class FetchImageRequest(_message.Message):
    __slots__ = ("url", "allow_private", "max_bytes", "is_video")
    URL_FIELD_NUMBER: _ClassVar[int]
    ALLOW_PRIVATE_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_VIDEO_FIELD_NUMBER: _ClassVar[int]
    url: str
    allow_private: bool
    max_bytes: int
    is_video: bool
    def __init__(self, url: _Optional[str] = ..., allow_private: _Optional[bool] = ..., max_bytes: _Optional[int] = ..., is_video: _Optional[bool] = ...) -> None: ...

class FetchedImage(_message.Message):
    __slots__ = ("problem", "data")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    data: bytes
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("data", "digest", "max_pixels", "video")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    VIDEO_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    digest: bytes
    max_pixels: int
    video: VideoLimits
    def __init__(self, data: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., max_pixels: _Optional[int] = ..., video: _Optional[_Union[VideoLimits, _Mapping]] = ...) -> None: ...

class VideoLimits(_message.Message):
    __slots__ = ("max_frames", "max_pixels")
    MAX_FRAMES_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    max_frames: int
    max_pixels: int
    def __init__(self, max_frames: _Optional[int] = ..., max_pixels: _Optional[int] = ...) -> None: ...

class ImageInfo(_message.Message):
    __slots__ = ("problem", "expansion", "spans", "bytes")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    EXPANSION_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    expansion: str
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    bytes: int
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., expansion: _Optional[str] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., bytes: _Optional[int] = ...) -> None: ...

class EncodeImageRequest(_message.Message):
    __slots__ = ("id", "image", "adapter")
    ID_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    id: int
    image: Image
    adapter: int
    def __init__(self, id: _Optional[int] = ..., image: _Optional[_Union[Image, _Mapping]] = ..., adapter: _Optional[int] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("length", "source", "limit")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    length: int
    source: str
    limit: int
    def __init__(self, length: _Optional[int] = ..., source: _Optional[str] = ..., limit: _Optional[int] = ...) -> None: ...

class RopeSwitch(_message.Message):
    __slots__ = ("length", "is_dynamic")
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    IS_DYNAMIC_FIELD_NUMBER: _ClassVar[int]
    length: int
    is_dynamic: bool
    def __init__(self, length: _Optional[int] = ..., is_dynamic: _Optional[bool] = ...) -> None: ...

class TokenizerConfig(_message.Message):
    __slots__ = ("tokenizer", "chat_templates", "chat_template_source", "special_tokens", "eos_ids", "end_of_turn_id", "response_template", "sampling_defaults")
    class ChatTemplatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATES_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_IDS_FIELD_NUMBER: _ClassVar[int]
    END_OF_TURN_ID_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    tokenizer: str
    chat_templates: _containers.ScalarMap[str, str]
    chat_template_source: str
    special_tokens: _containers.ScalarMap[str, str]
    eos_ids: _containers.RepeatedScalarFieldContainer[int]
    end_of_turn_id: int
    response_template: str
    sampling_defaults: SamplingDefaults
    def __init__(self, tokenizer: _Optional[str] = ..., chat_templates: _Optional[_Mapping[str, str]] = ..., chat_template_source: _Optional[str] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., eos_ids: _Optional[_Iterable[int]] = ..., end_of_turn_id: _Optional[int] = ..., response_template: _Optional[str] = ..., sampling_defaults: _Optional[_Union[SamplingDefaults, _Mapping]] = ...) -> None: ...

class SamplingDefaults(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ...) -> None: ...

class CacheLayout(_message.Message):
    __slots__ = ("page_tokens", "page_bytes", "groups", "spare_bytes", "state_bytes", "state_token_bytes")
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SPARE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    page_tokens: int
    page_bytes: int
    groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    spare_bytes: int
    state_bytes: int
    state_token_bytes: int
    def __init__(self, page_tokens: _Optional[int] = ..., page_bytes: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., spare_bytes: _Optional[int] = ..., state_bytes: _Optional[int] = ..., state_token_bytes: _Optional[int] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("window",)
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    window: int
    def __init__(self, window: _Optional[int] = ...) -> None: ...

class StepLimits(_message.Message):
    __slots__ = ("max_tokens", "max_rows", "max_length")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    max_rows: int
    max_length: int
    def __init__(self, max_tokens: _Optional[int] = ..., max_rows: _Optional[int] = ..., max_length: _Optional[int] = ...) -> None: ...

class WarmupRequest(_message.Message):
    __slots__ = ("pages", "state_slots")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    STATE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    pages: int
    state_slots: int
    def __init__(self, pages: _Optional[int] = ..., state_slots: _Optional[int] = ...) -> None: ...

class WarmupResponse(_message.Message):
    __slots__ = ("backend", "limitations")
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    LIMITATIONS_FIELD_NUMBER: _ClassVar[int]
    backend: str
    limitations: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, backend: _Optional[str] = ..., limitations: _Optional[_Iterable[str]] = ...) -> None: ...

class StepInput(_message.Message):
    __slots__ = ("step", "masks")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    step: Step
    masks: Masks
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., masks: _Optional[_Union[Masks, _Mapping]] = ...) -> None: ...

class Masks(_message.Message):
    __slots__ = ("sequences",)
    class SequencesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Mask
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Mask, _Mapping]] = ...) -> None: ...
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.MessageMap[int, Mask]
    def __init__(self, sequences: _Optional[_Mapping[int, Mask]] = ...) -> None: ...

class Mask(_message.Message):
    __slots__ = ("allowed",)
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    allowed: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, allowed: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("rows", "finished", "evicted_assets", "awaits_masks", "freed_states", "draft_cost")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_ASSETS_FIELD_NUMBER: _ClassVar[int]
    AWAITS_MASKS_FIELD_NUMBER: _ClassVar[int]
    FREED_STATES_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COST_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    finished: _containers.RepeatedScalarFieldContainer[int]
    evicted_assets: _containers.RepeatedScalarFieldContainer[int]
    awaits_masks: bool
    freed_states: _containers.RepeatedScalarFieldContainer[int]
    draft_cost: float
    def __init__(self, rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., finished: _Optional[_Iterable[int]] = ..., evicted_assets: _Optional[_Iterable[int]] = ..., awaits_masks: _Optional[bool] = ..., freed_states: _Optional[_Iterable[int]] = ..., draft_cost: _Optional[float] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("sequence", "new_sequence", "position", "tokens", "pages", "sample", "draft", "leaves_draft", "prompt_logprob_ids", "state_source", "state_saves")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NEW_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    LEAVES_DRAFT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROB_IDS_FIELD_NUMBER: _ClassVar[int]
    STATE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    STATE_SAVES_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    new_sequence: NewSequence
    position: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    pages: _containers.RepeatedCompositeFieldContainer[PageIds]
    sample: bool
    draft: _containers.RepeatedScalarFieldContainer[int]
    leaves_draft: bool
    prompt_logprob_ids: _containers.RepeatedScalarFieldContainer[int]
    state_source: int
    state_saves: _containers.RepeatedCompositeFieldContainer[StateSave]
    def __init__(self, sequence: _Optional[int] = ..., new_sequence: _Optional[_Union[NewSequence, _Mapping]] = ..., position: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., pages: _Optional[_Iterable[_Union[PageIds, _Mapping]]] = ..., sample: _Optional[bool] = ..., draft: _Optional[_Iterable[int]] = ..., leaves_draft: _Optional[bool] = ..., prompt_logprob_ids: _Optional[_Iterable[int]] = ..., state_source: _Optional[int] = ..., state_saves: _Optional[_Iterable[_Union[StateSave, _Mapping]]] = ...) -> None: ...

class StateSave(_message.Message):
    __slots__ = ("tokens", "slot")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    slot: int
    def __init__(self, tokens: _Optional[int] = ..., slot: _Optional[int] = ...) -> None: ...

class PageIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class NewSequence(_message.Message):
    __slots__ = ("sampling", "history", "prompt_length", "rope_length", "adapter", "images", "pooled")
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    ROPE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    sampling: SamplingParams
    history: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    rope_length: int
    adapter: int
    images: _containers.RepeatedCompositeFieldContainer[PlacedImage]
    pooled: PooledInput
    def __init__(self, sampling: _Optional[_Union[SamplingParams, _Mapping]] = ..., history: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., rope_length: _Optional[int] = ..., adapter: _Optional[int] = ..., images: _Optional[_Iterable[_Union[PlacedImage, _Mapping]]] = ..., pooled: _Optional[_Union[PooledInput, _Mapping]] = ...) -> None: ...

class PooledInput(_message.Message):
    __slots__ = ("token_types", "skipped_tokens")
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    token_types: _containers.RepeatedScalarFieldContainer[int]
    skipped_tokens: int
    def __init__(self, token_types: _Optional[_Iterable[int]] = ..., skipped_tokens: _Optional[int] = ...) -> None: ...

class PlacedImage(_message.Message):
    __slots__ = ("id", "spans")
    ID_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    id: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    def __init__(self, id: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "end")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class SamplingParams(_message.Message):
    __slots__ = ("watermark", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "min_tokens", "eos_ids", "temperature", "min_p", "top_k", "top_p", "typical_p", "seed", "top_n", "prompt_top_n", "ranks", "raw_logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EOS_IDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TOP_N_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_N_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RAW_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    watermark: Watermark
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    eos_ids: _containers.RepeatedScalarFieldContainer[int]
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    typical_p: float
    seed: int
    top_n: int
    prompt_top_n: int
    ranks: bool
    raw_logprobs: bool
    def __init__(self, watermark: _Optional[_Union[Watermark, _Mapping]] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., eos_ids: _Optional[_Iterable[int]] = ..., temperature: _Optional[float] = ..., min_p: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., seed: _Optional[int] = ..., top_n: _Optional[int] = ..., prompt_top_n: _Optional[int] = ..., ranks: _Optional[bool] = ..., raw_logprobs: _Optional[bool] = ...) -> None: ...

class Watermark(_message.Message):
    __slots__ = ("gamma", "delta")
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    gamma: float
    delta: float
    def __init__(self, gamma: _Optional[float] = ..., delta: _Optional[float] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("outputs", "forward_seconds", "sample_seconds", "draft_cost")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_COST_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    forward_seconds: float
    sample_seconds: float
    draft_cost: float
    def __init__(self, outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., forward_seconds: _Optional[float] = ..., sample_seconds: _Optional[float] = ..., draft_cost: _Optional[float] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("sequence", "tokens", "error", "prompt_logprobs", "pooled")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    error: str
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[Token]
    pooled: bytes
    def __init__(self, sequence: _Optional[int] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., error: _Optional[str] = ..., prompt_logprobs: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., pooled: _Optional[bytes] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "top", "rank")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top: _containers.RepeatedCompositeFieldContainer[TopToken]
    rank: int
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top: _Optional[_Iterable[_Union[TopToken, _Mapping]]] = ..., rank: _Optional[int] = ...) -> None: ...

class TopToken(_message.Message):
    __slots__ = ("id", "logprob")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ...) -> None: ...
