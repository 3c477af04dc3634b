from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ParentEvent(_message.Message):
    __slots__ = ("pid", "wait_status")
    PID_FIELD_NUMBER: _ClassVar[int]
    WAIT_STATUS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    wait_status: int
    def __init__(self, pid: _Optional[int] = ..., wait_status: _Optional[int] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("probe", "download", "shard", "identify", "look_up", "quantize", "pinned_files")
    class PinnedFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROBE_FIELD_NUMBER: _ClassVar[int]
    DOWNLOAD_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    IDENTIFY_FIELD_NUMBER: _ClassVar[int]
    LOOK_UP_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    PINNED_FILES_FIELD_NUMBER: _ClassVar[int]
    probe: Settings
    download: ModelSource
    shard: ShardJob
    identify: Deployment
    look_up: ModelSource
    quantize: QuantizeJob
    pinned_files: _containers.ScalarMap[str, str]
    def __init__(self, probe: _Optional[_Union[Settings, _Mapping]] = ..., download: _Optional[_Union[ModelSource, _Mapping]] = ..., shard: _Optional[_Union[ShardJob, _Mapping]] = ..., identify: _Optional[_Union[Deployment, _Mapping]] = ..., look_up: _Optional[_Union[ModelSource, _Mapping]] = ..., quantize: _Optional[_Union[QuantizeJob, _Mapping]] = ..., pinned_files: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ModelSource(_message.Message):
    __slots__ = ("model_id", "revision", "hub_cache", "fetches_code", "listing")
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HUB_CACHE_FIELD_NUMBER: _ClassVar[int]
    FETCHES_CODE_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    model_id: str
    revision: str
    hub_cache: str
    fetches_code: bool
    listing: HubListing
    def __init__(self, model_id: _Optional[str] = ..., revision: _Optional[str] = ..., hub_cache: _Optional[str] = ..., fetches_code: bool = ..., listing: _Optional[_Union[HubListing, _Mapping]] = ...) -> None: ...

class HubListing(_message.Message):
    __slots__ = ("commit", "names", "pipeline_tag", "offline", "problem", "gguf_files")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_TAG_FIELD_NUMBER: _ClassVar[int]
    OFFLINE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    GGUF_FILES_FIELD_NUMBER: _ClassVar[int]
    commit: str
    names: _containers.RepeatedScalarFieldContainer[str]
    pipeline_tag: str
    offline: str
    problem: Problem
    gguf_files: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, commit: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ..., pipeline_tag: _Optional[str] = ..., offline: _Optional[str] = ..., problem: _Optional[_Union[Problem, _Mapping]] = ..., gguf_files: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelOptions(_message.Message):
    __slots__ = ("quantize", "kv_cache_dtype", "rope_scaling", "rope_factor", "trust_remote_code", "ignore_adapter", "pooling", "language_model_only")
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROPE_SCALING_FIELD_NUMBER: _ClassVar[int]
    ROPE_FACTOR_FIELD_NUMBER: _ClassVar[int]
    TRUST_REMOTE_CODE_FIELD_NUMBER: _ClassVar[int]
    IGNORE_ADAPTER_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    LANGUAGE_MODEL_ONLY_FIELD_NUMBER: _ClassVar[int]
    quantize: str
    kv_cache_dtype: str
    rope_scaling: str
    rope_factor: float
    trust_remote_code: bool
    ignore_adapter: bool
    pooling: str
    language_model_only: bool
    def __init__(self, quantize: _Optional[str] = ..., kv_cache_dtype: _Optional[str] = ..., rope_scaling: _Optional[str] = ..., rope_factor: _Optional[float] = ..., trust_remote_code: bool = ..., ignore_adapter: bool = ..., pooling: _Optional[str] = ..., language_model_only: bool = ...) -> None: ...

class NamedAdapter(_message.Message):
    __slots__ = ("name", "source")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: ModelSource
    def __init__(self, name: _Optional[str] = ..., source: _Optional[_Union[ModelSource, _Mapping]] = ...) -> None: ...

class Settings(_message.Message):
    __slots__ = ("model", "model_options", "weights_folder", "tokenizer", "tokenizer_config", "chat_template", "device", "dtype", "kernels", "collective", "shards", "must_shard", "cores", "max_input_tokens", "max_total_tokens", "max_step_tokens", "max_cache_tokens", "max_sequences", "max_cpu_memory", "max_request_memory", "max_concurrent_requests", "max_gpu_memory", "cuda_memory_fraction", "plan_only", "input_flag", "cuda_graphs", "generation_config", "offload", "offload_dir", "hosts", "host", "adapters", "runtime_adapters", "max_adapter_rank", "max_adapters", "max_image_tokens", "max_image_pixels", "draft_tokens", "speculates_auto", "draft", "drafts_itself", "may_draft_itself", "runs_a_batch", "block_store", "shared_budget")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FOLDER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    MUST_SHARD_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    MAX_INPUT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MAX_CPU_MEMORY_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUEST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_GPU_MEMORY_FIELD_NUMBER: _ClassVar[int]
    CUDA_MEMORY_FRACTION_FIELD_NUMBER: _ClassVar[int]
    PLAN_ONLY_FIELD_NUMBER: _ClassVar[int]
    INPUT_FLAG_FIELD_NUMBER: _ClassVar[int]
    CUDA_GRAPHS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_CONFIG_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_DIR_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTER_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGE_PIXELS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPECULATES_AUTO_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_ITSELF_FIELD_NUMBER: _ClassVar[int]
    MAY_DRAFT_ITSELF_FIELD_NUMBER: _ClassVar[int]
    RUNS_A_BATCH_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STORE_FIELD_NUMBER: _ClassVar[int]
    SHARED_BUDGET_FIELD_NUMBER: _ClassVar[int]
    model: ModelSource
    model_options: ModelOptions
    weights_folder: str
    tokenizer: str
    tokenizer_config: str
    chat_template: str
    device: str
    dtype: str
    kernels: str
    collective: str
    shards: int
    must_shard: bool
    cores: int
    max_input_tokens: int
    max_total_tokens: int
    max_step_tokens: int
    max_cache_tokens: int
    max_sequences: int
    max_cpu_memory: int
    max_request_memory: int
    max_concurrent_requests: int
    max_gpu_memory: int
    cuda_memory_fraction: float
    plan_only: bool
    input_flag: str
    cuda_graphs: _containers.RepeatedScalarFieldContainer[int]
    generation_config: str
    offload: bool
    offload_dir: str
    hosts: int
    host: int
    adapters: _containers.RepeatedCompositeFieldContainer[NamedAdapter]
    runtime_adapters: bool
    max_adapter_rank: int
    max_adapters: int
    max_image_tokens: int
    max_image_pixels: int
    draft_tokens: int
    speculates_auto: bool
    draft: ModelSource
    drafts_itself: bool
    may_draft_itself: bool
    runs_a_batch: bool
    block_store: BlockStore
    shared_budget: SharedBudget
    def __init__(self, model: _Optional[_Union[ModelSource, _Mapping]] = ..., model_options: _Optional[_Union[ModelOptions, _Mapping]] = ..., weights_folder: _Optional[str] = ..., tokenizer: _Optional[str] = ..., tokenizer_config: _Optional[str] = ..., chat_template: _Optional[str] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kernels: _Optional[str] = ..., collective: _Optional[str] = ..., shards: _Optional[int] = ..., must_shard: bool = ..., cores: _Optional[int] = ..., max_input_tokens: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., max_step_tokens: _Optional[int] = ..., max_cache_tokens: _Optional[int] = ..., max_sequences: _Optional[int] = ..., max_cpu_memory: _Optional[int] = ..., max_request_memory: _Optional[int] = ..., max_concurrent_requests: _Optional[int] = ..., max_gpu_memory: _Optional[int] = ..., cuda_memory_fraction: _Optional[float] = ..., plan_only: bool = ..., input_flag: _Optional[str] = ..., cuda_graphs: _Optional[_Iterable[int]] = ..., generation_config: _Optional[str] = ..., offload: bool = ..., offload_dir: _Optional[str] = ..., hosts: _Optional[int] = ..., host: _Optional[int] = ..., adapters: _Optional[_Iterable[_Union[NamedAdapter, _Mapping]]] = ..., runtime_adapters: bool = ..., max_adapter_rank: _Optional[int] = ..., max_adapters: _Optional[int] = ..., max_image_tokens: _Optional[int] = ..., max_image_pixels: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., speculates_auto: bool = ..., draft: _Optional[_Union[ModelSource, _Mapping]] = ..., drafts_itself: bool = ..., may_draft_itself: bool = ..., runs_a_batch: bool = ..., block_store: _Optional[_Union[BlockStore, _Mapping]] = ..., shared_budget: _Optional[_Union[SharedBudget, _Mapping]] = ...) -> None: ...

class BlockStore(_message.Message):
    __slots__ = ("folder", "max_bytes", "model_key")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODEL_KEY_FIELD_NUMBER: _ClassVar[int]
    folder: str
    max_bytes: int
    model_key: bytes
    def __init__(self, folder: _Optional[str] = ..., max_bytes: _Optional[int] = ..., model_key: _Optional[bytes] = ...) -> None: ...

class SharedBudget(_message.Message):
    __slots__ = ("models", "ram_bytes", "gpu_bytes", "resting_bytes", "request_bytes")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESTING_BYTES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    models: int
    ram_bytes: int
    gpu_bytes: int
    resting_bytes: int
    request_bytes: int
    def __init__(self, models: _Optional[int] = ..., ram_bytes: _Optional[int] = ..., gpu_bytes: _Optional[int] = ..., resting_bytes: _Optional[int] = ..., request_bytes: _Optional[int] = ...) -> None: ...

class Speculation(_message.Message):
    __slots__ = ("proposer", "max_tokens", "is_adaptive", "cost", "draft")
    class Proposer(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NGRAMS: _ClassVar[Speculation.Proposer]
        DRAFT_MODEL: _ClassVar[Speculation.Proposer]
        MTP: _ClassVar[Speculation.Proposer]
        ASSISTANT: _ClassVar[Speculation.Proposer]
        SELF: _ClassVar[Speculation.Proposer]
    NGRAMS: Speculation.Proposer
    DRAFT_MODEL: Speculation.Proposer
    MTP: Speculation.Proposer
    ASSISTANT: Speculation.Proposer
    SELF: Speculation.Proposer
    PROPOSER_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_ADAPTIVE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    proposer: Speculation.Proposer
    max_tokens: int
    is_adaptive: bool
    cost: float
    draft: Deployment
    def __init__(self, proposer: _Optional[_Union[Speculation.Proposer, str]] = ..., max_tokens: _Optional[int] = ..., is_adaptive: bool = ..., cost: _Optional[float] = ..., draft: _Optional[_Union[Deployment, _Mapping]] = ...) -> None: ...

class AdapterPool(_message.Message):
    __slots__ = ("slots", "elements", "parts", "rank", "targets", "added_tokens", "listed", "takes_more", "tokens_digest", "template_digest")
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    ADDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    TAKES_MORE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    slots: int
    elements: int
    parts: int
    rank: int
    targets: _containers.RepeatedScalarFieldContainer[str]
    added_tokens: int
    listed: _containers.RepeatedCompositeFieldContainer[ListedAdapter]
    takes_more: bool
    tokens_digest: bytes
    template_digest: bytes
    def __init__(self, slots: _Optional[int] = ..., elements: _Optional[int] = ..., parts: _Optional[int] = ..., rank: _Optional[int] = ..., targets: _Optional[_Iterable[str]] = ..., added_tokens: _Optional[int] = ..., listed: _Optional[_Iterable[_Union[ListedAdapter, _Mapping]]] = ..., takes_more: bool = ..., tokens_digest: _Optional[bytes] = ..., template_digest: _Optional[bytes] = ...) -> None: ...

class ListedAdapter(_message.Message):
    __slots__ = ("name", "config_path", "weights_path", "digest", "vocabulary", "text")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_PATH_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    config_path: str
    weights_path: str
    digest: bytes
    vocabulary: int
    text: int
    def __init__(self, name: _Optional[str] = ..., config_path: _Optional[str] = ..., weights_path: _Optional[str] = ..., digest: _Optional[bytes] = ..., vocabulary: _Optional[int] = ..., text: _Optional[int] = ...) -> None: ...

class Images(_message.Message):
    __slots__ = ("max_tokens", "max_pixels", "token_id", "marker", "placeholder", "two_way", "spellings", "largest_image")
    class SpellingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    MARKER_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDER_FIELD_NUMBER: _ClassVar[int]
    TWO_WAY_FIELD_NUMBER: _ClassVar[int]
    SPELLINGS_FIELD_NUMBER: _ClassVar[int]
    LARGEST_IMAGE_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    max_pixels: int
    token_id: int
    marker: str
    placeholder: str
    two_way: bool
    spellings: _containers.ScalarMap[int, str]
    largest_image: int
    def __init__(self, max_tokens: _Optional[int] = ..., max_pixels: _Optional[int] = ..., token_id: _Optional[int] = ..., marker: _Optional[str] = ..., placeholder: _Optional[str] = ..., two_way: bool = ..., spellings: _Optional[_Mapping[int, str]] = ..., largest_image: _Optional[int] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("reranks", "dimensions", "normalizes", "takes_sigmoid", "two_way", "skips_prefixes", "prompts", "default_prompt", "leaves_prompt_out", "lowers_case", "uses_template", "method")
    class PromptsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RERANKS_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZES_FIELD_NUMBER: _ClassVar[int]
    TAKES_SIGMOID_FIELD_NUMBER: _ClassVar[int]
    TWO_WAY_FIELD_NUMBER: _ClassVar[int]
    SKIPS_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PROMPT_FIELD_NUMBER: _ClassVar[int]
    LEAVES_PROMPT_OUT_FIELD_NUMBER: _ClassVar[int]
    LOWERS_CASE_FIELD_NUMBER: _ClassVar[int]
    USES_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    reranks: bool
    dimensions: int
    normalizes: bool
    takes_sigmoid: bool
    two_way: bool
    skips_prefixes: bool
    prompts: _containers.ScalarMap[str, str]
    default_prompt: str
    leaves_prompt_out: bool
    lowers_case: bool
    uses_template: bool
    method: str
    def __init__(self, reranks: bool = ..., dimensions: _Optional[int] = ..., normalizes: bool = ..., takes_sigmoid: bool = ..., two_way: bool = ..., skips_prefixes: bool = ..., prompts: _Optional[_Mapping[str, str]] = ..., default_prompt: _Optional[str] = ..., leaves_prompt_out: bool = ..., lowers_case: bool = ..., uses_template: bool = ..., method: _Optional[str] = ...) -> None: ...

class Deployment(_message.Message):
    __slots__ = ("config_folder", "weights_path", "is_gguf", "listed_files", "model_options", "device", "dtype", "kernels", "collective", "shards", "cores", "max_total_tokens", "min_total_tokens", "max_step_tokens", "max_sequences", "max_concurrent_requests", "max_outputs", "cache_blocks", "gpus", "kernels_named", "multi_step_decoding", "keeps_own_cache", "graph_batches", "gpu_budget_bytes", "warnings", "crashed_trials", "has_served", "offloaded", "expert_cache_bytes", "offload_dir", "hosts", "host", "adapters", "images", "tower_left_out", "answer_ids", "speculation", "block_store")
    class CrashedTrialsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class OffloadedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CONFIG_FOLDER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    IS_GGUF_FIELD_NUMBER: _ClassVar[int]
    LISTED_FILES_FIELD_NUMBER: _ClassVar[int]
    MODEL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    CACHE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    KERNELS_NAMED_FIELD_NUMBER: _ClassVar[int]
    MULTI_STEP_DECODING_FIELD_NUMBER: _ClassVar[int]
    KEEPS_OWN_CACHE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_BATCHES_FIELD_NUMBER: _ClassVar[int]
    GPU_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    CRASHED_TRIALS_FIELD_NUMBER: _ClassVar[int]
    HAS_SERVED_FIELD_NUMBER: _ClassVar[int]
    OFFLOADED_FIELD_NUMBER: _ClassVar[int]
    EXPERT_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFLOAD_DIR_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    TOWER_LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ANSWER_IDS_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STORE_FIELD_NUMBER: _ClassVar[int]
    config_folder: str
    weights_path: str
    is_gguf: bool
    listed_files: _containers.RepeatedScalarFieldContainer[str]
    model_options: ModelOptions
    device: str
    dtype: str
    kernels: str
    collective: str
    shards: int
    cores: int
    max_total_tokens: int
    min_total_tokens: int
    max_step_tokens: int
    max_sequences: int
    max_concurrent_requests: int
    max_outputs: int
    cache_blocks: int
    gpus: int
    kernels_named: bool
    multi_step_decoding: bool
    keeps_own_cache: bool
    graph_batches: _containers.RepeatedScalarFieldContainer[int]
    gpu_budget_bytes: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    crashed_trials: _containers.ScalarMap[str, str]
    has_served: bool
    offloaded: _containers.ScalarMap[str, str]
    expert_cache_bytes: int
    offload_dir: str
    hosts: int
    host: int
    adapters: AdapterPool
    images: Images
    tower_left_out: str
    answer_ids: _containers.RepeatedScalarFieldContainer[int]
    speculation: Speculation
    block_store: BlockStore
    def __init__(self, config_folder: _Optional[str] = ..., weights_path: _Optional[str] = ..., is_gguf: bool = ..., listed_files: _Optional[_Iterable[str]] = ..., model_options: _Optional[_Union[ModelOptions, _Mapping]] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kernels: _Optional[str] = ..., collective: _Optional[str] = ..., shards: _Optional[int] = ..., cores: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., min_total_tokens: _Optional[int] = ..., max_step_tokens: _Optional[int] = ..., max_sequences: _Optional[int] = ..., max_concurrent_requests: _Optional[int] = ..., max_outputs: _Optional[int] = ..., cache_blocks: _Optional[int] = ..., gpus: _Optional[int] = ..., kernels_named: bool = ..., multi_step_decoding: bool = ..., keeps_own_cache: bool = ..., graph_batches: _Optional[_Iterable[int]] = ..., gpu_budget_bytes: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., crashed_trials: _Optional[_Mapping[str, str]] = ..., has_served: bool = ..., offloaded: _Optional[_Mapping[str, str]] = ..., expert_cache_bytes: _Optional[int] = ..., offload_dir: _Optional[str] = ..., hosts: _Optional[int] = ..., host: _Optional[int] = ..., adapters: _Optional[_Union[AdapterPool, _Mapping]] = ..., images: _Optional[_Union[Images, _Mapping]] = ..., tower_left_out: _Optional[str] = ..., answer_ids: _Optional[_Iterable[int]] = ..., speculation: _Optional[_Union[Speculation, _Mapping]] = ..., block_store: _Optional[_Union[BlockStore, _Mapping]] = ...) -> None: ...

class Findings(_message.Message):
    __slots__ = ("problems", "deployment", "plan", "text", "vocabulary", "listing", "needs_download", "files", "file_stamps", "page_cache_bytes", "rotary_limit", "generation_rules", "identity", "variants", "from_config", "adapter_texts", "adapter_base", "pooling", "draft_download", "draft_files", "quantization", "shared_budget", "cache_key")
    class FileStampsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: FileStamp
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[FileStamp, _Mapping]] = ...) -> None: ...
    class IdentityEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    NEEDS_DOWNLOAD_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    FILE_STAMPS_FIELD_NUMBER: _ClassVar[int]
    PAGE_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROTARY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_RULES_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    VARIANTS_FIELD_NUMBER: _ClassVar[int]
    FROM_CONFIG_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_TEXTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_BASE_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DOWNLOAD_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FILES_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    SHARED_BUDGET_FIELD_NUMBER: _ClassVar[int]
    CACHE_KEY_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    deployment: Deployment
    plan: MemoryPlan
    text: TextFiles
    vocabulary: int
    listing: HubListing
    needs_download: bool
    files: _containers.RepeatedScalarFieldContainer[str]
    file_stamps: _containers.MessageMap[str, FileStamp]
    page_cache_bytes: int
    rotary_limit: RotaryLimit
    generation_rules: GenerationRules
    identity: _containers.ScalarMap[str, str]
    variants: _containers.RepeatedCompositeFieldContainer[Variant]
    from_config: bool
    adapter_texts: _containers.RepeatedCompositeFieldContainer[TextFiles]
    adapter_base: ModelSource
    pooling: Pooling
    draft_download: ModelSource
    draft_files: _containers.RepeatedScalarFieldContainer[str]
    quantization: str
    shared_budget: SharedBudget
    cache_key: bytes
    def __init__(self, problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ..., deployment: _Optional[_Union[Deployment, _Mapping]] = ..., plan: _Optional[_Union[MemoryPlan, _Mapping]] = ..., text: _Optional[_Union[TextFiles, _Mapping]] = ..., vocabulary: _Optional[int] = ..., listing: _Optional[_Union[HubListing, _Mapping]] = ..., needs_download: bool = ..., files: _Optional[_Iterable[str]] = ..., file_stamps: _Optional[_Mapping[str, FileStamp]] = ..., page_cache_bytes: _Optional[int] = ..., rotary_limit: _Optional[_Union[RotaryLimit, _Mapping]] = ..., generation_rules: _Optional[_Union[GenerationRules, _Mapping]] = ..., identity: _Optional[_Mapping[str, str]] = ..., variants: _Optional[_Iterable[_Union[Variant, _Mapping]]] = ..., from_config: bool = ..., adapter_texts: _Optional[_Iterable[_Union[TextFiles, _Mapping]]] = ..., adapter_base: _Optional[_Union[ModelSource, _Mapping]] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., draft_download: _Optional[_Union[ModelSource, _Mapping]] = ..., draft_files: _Optional[_Iterable[str]] = ..., quantization: _Optional[str] = ..., shared_budget: _Optional[_Union[SharedBudget, _Mapping]] = ..., cache_key: _Optional[bytes] = ...) -> None: ...

class Variant(_message.Message):
    __slots__ = ("name", "files", "file_bytes", "needed_bytes", "fits", "chosen", "problem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    files: _containers.RepeatedScalarFieldContainer[str]
    file_bytes: int
    needed_bytes: int
    fits: bool
    chosen: bool
    problem: str
    def __init__(self, name: _Optional[str] = ..., files: _Optional[_Iterable[str]] = ..., file_bytes: _Optional[int] = ..., needed_bytes: _Optional[int] = ..., fits: bool = ..., chosen: bool = ..., problem: _Optional[str] = ...) -> None: ...

class FileStamp(_message.Message):
    __slots__ = ("bytes", "modified_ns", "changed_ns")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_NS_FIELD_NUMBER: _ClassVar[int]
    CHANGED_NS_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    modified_ns: int
    changed_ns: int
    def __init__(self, bytes: _Optional[int] = ..., modified_ns: _Optional[int] = ..., changed_ns: _Optional[int] = ...) -> None: ...

class RotaryLimit(_message.Message):
    __slots__ = ("tokens", "recomputes")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTES_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    recomputes: bool
    def __init__(self, tokens: _Optional[int] = ..., recomputes: bool = ...) -> None: ...

class GenerationRules(_message.Message):
    __slots__ = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_new_tokens", "min_length", "no_repeat_ngram_size", "stop_strings")
    class Word(_message.Message):
        __slots__ = ("ids",)
        IDS_FIELD_NUMBER: _ClassVar[int]
        ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...
    SUPPRESS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_SUPPRESS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    suppress_tokens: _containers.RepeatedScalarFieldContainer[int]
    begin_suppress_tokens: _containers.RepeatedScalarFieldContainer[int]
    bad_words_ids: _containers.RepeatedCompositeFieldContainer[GenerationRules.Word]
    min_new_tokens: int
    min_length: int
    no_repeat_ngram_size: int
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, suppress_tokens: _Optional[_Iterable[int]] = ..., begin_suppress_tokens: _Optional[_Iterable[int]] = ..., bad_words_ids: _Optional[_Iterable[_Union[GenerationRules.Word, _Mapping]]] = ..., min_new_tokens: _Optional[int] = ..., min_length: _Optional[int] = ..., no_repeat_ngram_size: _Optional[int] = ..., stop_strings: _Optional[_Iterable[str]] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("kind", "subject", "message", "hint")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    kind: str
    subject: str
    message: str
    hint: str
    def __init__(self, kind: _Optional[str] = ..., subject: _Optional[str] = ..., message: _Optional[str] = ..., hint: _Optional[str] = ...) -> None: ...

class MemoryPlan(_message.Message):
    __slots__ = ("ranks", "budget_bytes", "shared_bytes", "cache_tokens", "placement", "seconds_a_step", "request_bytes", "spare_request_bytes", "full_requests", "disk_rate", "memory_rate", "own_ram_bytes", "own_gpu_bytes")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_A_STEP_FIELD_NUMBER: _ClassVar[int]
    REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPARE_REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
    FULL_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DISK_RATE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_RATE_FIELD_NUMBER: _ClassVar[int]
    OWN_RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    OWN_GPU_BYTES_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedCompositeFieldContainer[RankPlan]
    budget_bytes: int
    shared_bytes: int
    cache_tokens: int
    placement: _containers.RepeatedCompositeFieldContainer[Placed]
    seconds_a_step: float
    request_bytes: int
    spare_request_bytes: int
    full_requests: int
    disk_rate: float
    memory_rate: float
    own_ram_bytes: int
    own_gpu_bytes: int
    def __init__(self, ranks: _Optional[_Iterable[_Union[RankPlan, _Mapping]]] = ..., budget_bytes: _Optional[int] = ..., shared_bytes: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., placement: _Optional[_Iterable[_Union[Placed, _Mapping]]] = ..., seconds_a_step: _Optional[float] = ..., request_bytes: _Optional[int] = ..., spare_request_bytes: _Optional[int] = ..., full_requests: _Optional[int] = ..., disk_rate: _Optional[float] = ..., memory_rate: _Optional[float] = ..., own_ram_bytes: _Optional[int] = ..., own_gpu_bytes: _Optional[int] = ...) -> None: ...

class Placed(_message.Message):
    __slots__ = ("weights", "tier", "bytes")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    weights: str
    tier: str
    bytes: int
    def __init__(self, weights: _Optional[str] = ..., tier: _Optional[str] = ..., bytes: _Optional[int] = ...) -> None: ...

class RankPlan(_message.Message):
    __slots__ = ("weight_bytes", "cache_bytes", "workspace_bytes", "runtime_bytes")
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_BYTES_FIELD_NUMBER: _ClassVar[int]
    weight_bytes: int
    cache_bytes: int
    workspace_bytes: int
    runtime_bytes: int
    def __init__(self, weight_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., workspace_bytes: _Optional[int] = ..., runtime_bytes: _Optional[int] = ...) -> None: ...

class TextFiles(_message.Message):
    __slots__ = ("tokenizer_path", "tokenizer_json", "chat_template_path", "chat_template", "special_tokens", "end_ids", "tool_template", "sampling_defaults", "response_template")
    class SpecialTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SamplingDefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    TOKENIZER_PATH_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_PATH_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    END_IDS_FIELD_NUMBER: _ClassVar[int]
    TOOL_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    tokenizer_path: str
    tokenizer_json: str
    chat_template_path: str
    chat_template: str
    special_tokens: _containers.ScalarMap[str, str]
    end_ids: _containers.RepeatedScalarFieldContainer[int]
    tool_template: str
    sampling_defaults: _containers.ScalarMap[str, float]
    response_template: str
    def __init__(self, tokenizer_path: _Optional[str] = ..., tokenizer_json: _Optional[str] = ..., chat_template_path: _Optional[str] = ..., chat_template: _Optional[str] = ..., special_tokens: _Optional[_Mapping[str, str]] = ..., end_ids: _Optional[_Iterable[int]] = ..., tool_template: _Optional[str] = ..., sampling_defaults: _Optional[_Mapping[str, float]] = ..., response_template: _Optional[str] = ...) -> None: ...

class QuantizeJob(_message.Message):
    __slots__ = ("model", "model_options", "out", "method", "bits", "group_size", "act_order", "asymmetric", "percdamp", "calibration", "samples", "seq_len", "device", "max_cpu_memory", "tokenizer")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    ACT_ORDER_FIELD_NUMBER: _ClassVar[int]
    ASYMMETRIC_FIELD_NUMBER: _ClassVar[int]
    PERCDAMP_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MAX_CPU_MEMORY_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    model: ModelSource
    model_options: ModelOptions
    out: str
    method: str
    bits: int
    group_size: int
    act_order: bool
    asymmetric: bool
    percdamp: float
    calibration: str
    samples: int
    seq_len: int
    device: str
    max_cpu_memory: int
    tokenizer: str
    def __init__(self, model: _Optional[_Union[ModelSource, _Mapping]] = ..., model_options: _Optional[_Union[ModelOptions, _Mapping]] = ..., out: _Optional[str] = ..., method: _Optional[str] = ..., bits: _Optional[int] = ..., group_size: _Optional[int] = ..., act_order: bool = ..., asymmetric: bool = ..., percdamp: _Optional[float] = ..., calibration: _Optional[str] = ..., samples: _Optional[int] = ..., seq_len: _Optional[int] = ..., device: _Optional[str] = ..., max_cpu_memory: _Optional[int] = ..., tokenizer: _Optional[str] = ...) -> None: ...

class ShardJob(_message.Message):
    __slots__ = ("deployment", "rank", "generation", "socket_path", "rendezvous_path", "heartbeat_seconds", "gpu", "network")
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SOCKET_PATH_FIELD_NUMBER: _ClassVar[int]
    RENDEZVOUS_PATH_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    deployment: Deployment
    rank: int
    generation: int
    socket_path: str
    rendezvous_path: str
    heartbeat_seconds: float
    gpu: int
    network: Network
    def __init__(self, deployment: _Optional[_Union[Deployment, _Mapping]] = ..., rank: _Optional[int] = ..., generation: _Optional[int] = ..., socket_path: _Optional[str] = ..., rendezvous_path: _Optional[str] = ..., heartbeat_seconds: _Optional[float] = ..., gpu: _Optional[int] = ..., network: _Optional[_Union[Network, _Mapping]] = ...) -> None: ...

class Network(_message.Message):
    __slots__ = ("interface", "store_path")
    INTERFACE_FIELD_NUMBER: _ClassVar[int]
    STORE_PATH_FIELD_NUMBER: _ClassVar[int]
    interface: str
    store_path: str
    def __init__(self, interface: _Optional[str] = ..., store_path: _Optional[str] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("operation", "keys", "values", "amount", "seconds")
    class Operation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SET: _ClassVar[StoreRequest.Operation]
        GET: _ClassVar[StoreRequest.Operation]
        ADD: _ClassVar[StoreRequest.Operation]
        COMPARE_SET: _ClassVar[StoreRequest.Operation]
        CHECK: _ClassVar[StoreRequest.Operation]
        WAIT: _ClassVar[StoreRequest.Operation]
        DELETE_KEY: _ClassVar[StoreRequest.Operation]
        NUM_KEYS: _ClassVar[StoreRequest.Operation]
    SET: StoreRequest.Operation
    GET: StoreRequest.Operation
    ADD: StoreRequest.Operation
    COMPARE_SET: StoreRequest.Operation
    CHECK: StoreRequest.Operation
    WAIT: StoreRequest.Operation
    DELETE_KEY: StoreRequest.Operation
    NUM_KEYS: StoreRequest.Operation
    OPERATION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    operation: StoreRequest.Operation
    keys: _containers.RepeatedScalarFieldContainer[str]
    values: _containers.RepeatedScalarFieldContainer[bytes]
    amount: int
    seconds: float
    def __init__(self, operation: _Optional[_Union[StoreRequest.Operation, str]] = ..., keys: _Optional[_Iterable[str]] = ..., values: _Optional[_Iterable[bytes]] = ..., amount: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class StoreReply(_message.Message):
    __slots__ = ("value", "number", "error")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    value: bytes
    number: int
    error: str
    def __init__(self, value: _Optional[bytes] = ..., number: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("log", "phase", "heartbeat", "transfer", "findings", "fault", "listening", "result_line", "count", "trial")
    LOG_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    LISTENING_FIELD_NUMBER: _ClassVar[int]
    RESULT_LINE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    log: Log
    phase: str
    heartbeat: Heartbeat
    transfer: Transfer
    findings: Findings
    fault: Fault
    listening: bool
    result_line: str
    count: Count
    trial: str
    def __init__(self, log: _Optional[_Union[Log, _Mapping]] = ..., phase: _Optional[str] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., transfer: _Optional[_Union[Transfer, _Mapping]] = ..., findings: _Optional[_Union[Findings, _Mapping]] = ..., fault: _Optional[_Union[Fault, _Mapping]] = ..., listening: bool = ..., result_line: _Optional[str] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., trial: _Optional[str] = ...) -> None: ...

class Log(_message.Message):
    __slots__ = ("level", "message")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    level: int
    message: str
    def __init__(self, level: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("progress", "in_collective")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    IN_COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    progress: int
    in_collective: bool
    def __init__(self, progress: _Optional[int] = ..., in_collective: bool = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("label", "done_bytes", "total_bytes")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    label: str
    done_bytes: int
    total_bytes: int
    def __init__(self, label: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class Count(_message.Message):
    __slots__ = ("label", "done", "total")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    label: str
    done: int
    total: int
    def __init__(self, label: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("cause", "hint", "traceback", "knock_on", "permanent", "kind", "details")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    KNOCK_ON_FIELD_NUMBER: _ClassVar[int]
    PERMANENT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    cause: str
    hint: str
    traceback: str
    knock_on: bool
    permanent: bool
    kind: str
    details: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, cause: _Optional[str] = ..., hint: _Optional[str] = ..., traceback: _Optional[str] = ..., knock_on: bool = ..., permanent: bool = ..., kind: _Optional[str] = ..., details: _Optional[_Iterable[str]] = ...) -> None: ...
