from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("rank", "generation", "weight_bytes", "kernels", "block_tokens", "caches", "warnings", "next_step", "max_short_tokens", "max_total_tokens", "max_adapters")
    class KernelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    NEXT_STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_SHORT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    generation: int
    weight_bytes: int
    kernels: _containers.ScalarMap[str, str]
    block_tokens: int
    caches: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    next_step: int
    max_short_tokens: int
    max_total_tokens: int
    max_adapters: int
    def __init__(self, rank: _Optional[int] = ..., generation: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., kernels: _Optional[_Mapping[str, str]] = ..., block_tokens: _Optional[int] = ..., caches: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., next_step: _Optional[int] = ..., max_short_tokens: _Optional[int] = ..., max_total_tokens: _Optional[int] = ..., max_adapters: _Optional[int] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "window", "blocks")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FULL: _ClassVar[CacheGroup.Kind]
        WINDOWED: _ClassVar[CacheGroup.Kind]
        RECURRENT: _ClassVar[CacheGroup.Kind]
    FULL: CacheGroup.Kind
    WINDOWED: CacheGroup.Kind
    RECURRENT: CacheGroup.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    kind: CacheGroup.Kind
    window: int
    blocks: int
    def __init__(self, kind: _Optional[_Union[CacheGroup.Kind, str]] = ..., window: _Optional[int] = ..., blocks: _Optional[int] = ...) -> None: ...

class WarmupRequest(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, blocks: _Optional[_Iterable[int]] = ...) -> None: ...

class WarmupResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Step(_message.Message):
    __slots__ = ("generation", "number", "entries", "masks", "freed_slots", "draft_masks", "timed")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    FREED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MASKS_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    generation: int
    number: int
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    masks: Masks
    freed_slots: _containers.RepeatedScalarFieldContainer[int]
    draft_masks: DraftMasks
    timed: bool
    def __init__(self, generation: _Optional[int] = ..., number: _Optional[int] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., masks: _Optional[_Union[Masks, _Mapping]] = ..., freed_slots: _Optional[_Iterable[int]] = ..., draft_masks: _Optional[_Union[DraftMasks, _Mapping]] = ..., timed: bool = ...) -> None: ...

class Masks(_message.Message):
    __slots__ = ("allowed",)
    class AllowedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    allowed: _containers.ScalarMap[int, bytes]
    def __init__(self, allowed: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class DraftMasks(_message.Message):
    __slots__ = ("runs",)
    class Run(_message.Message):
        __slots__ = ("allowed",)
        ALLOWED_FIELD_NUMBER: _ClassVar[int]
        allowed: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, allowed: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class RunsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: DraftMasks.Run
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[DraftMasks.Run, _Mapping]] = ...) -> None: ...
    RUNS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.MessageMap[int, DraftMasks.Run]
    def __init__(self, runs: _Optional[_Mapping[int, DraftMasks.Run]] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("slot", "admission", "new_blocks", "start", "count", "sample", "allowed", "guesses", "restore_state", "save_state", "further", "mask_follows", "propose")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    GUESSES_FIELD_NUMBER: _ClassVar[int]
    RESTORE_STATE_FIELD_NUMBER: _ClassVar[int]
    SAVE_STATE_FIELD_NUMBER: _ClassVar[int]
    FURTHER_FIELD_NUMBER: _ClassVar[int]
    MASK_FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    PROPOSE_FIELD_NUMBER: _ClassVar[int]
    slot: int
    admission: Admission
    new_blocks: _containers.RepeatedCompositeFieldContainer[Blocks]
    start: int
    count: int
    sample: bool
    allowed: bytes
    guesses: _containers.RepeatedScalarFieldContainer[int]
    restore_state: int
    save_state: int
    further: int
    mask_follows: bool
    propose: int
    def __init__(self, slot: _Optional[int] = ..., admission: _Optional[_Union[Admission, _Mapping]] = ..., new_blocks: _Optional[_Iterable[_Union[Blocks, _Mapping]]] = ..., start: _Optional[int] = ..., count: _Optional[int] = ..., sample: bool = ..., allowed: _Optional[bytes] = ..., guesses: _Optional[_Iterable[int]] = ..., restore_state: _Optional[int] = ..., save_state: _Optional[int] = ..., further: _Optional[int] = ..., mask_follows: bool = ..., propose: _Optional[int] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class BlockKeys(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StoredBlocks(_message.Message):
    __slots__ = ("blocks",)
    class Block(_message.Message):
        __slots__ = ("group", "id", "key", "index")
        GROUP_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        KEY_FIELD_NUMBER: _ClassVar[int]
        INDEX_FIELD_NUMBER: _ClassVar[int]
        group: int
        id: int
        key: bytes
        index: int
        def __init__(self, group: _Optional[int] = ..., id: _Optional[int] = ..., key: _Optional[bytes] = ..., index: _Optional[int] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedCompositeFieldContainer[StoredBlocks.Block]
    def __init__(self, blocks: _Optional[_Iterable[_Union[StoredBlocks.Block, _Mapping]]] = ...) -> None: ...

class BlockVerdicts(_message.Message):
    __slots__ = ("done",)
    DONE_FIELD_NUMBER: _ClassVar[int]
    done: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, done: _Optional[_Iterable[bool]] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("tokens", "sampling", "score_from", "score_until", "rotary_length", "adapter", "images", "pool_from", "second_from")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SCORE_FROM_FIELD_NUMBER: _ClassVar[int]
    SCORE_UNTIL_FIELD_NUMBER: _ClassVar[int]
    ROTARY_LENGTH_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    POOL_FROM_FIELD_NUMBER: _ClassVar[int]
    SECOND_FROM_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    score_from: int
    score_until: int
    rotary_length: int
    adapter: Adapter
    images: _containers.RepeatedCompositeFieldContainer[Image]
    pool_from: int
    second_from: int
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., score_from: _Optional[int] = ..., score_until: _Optional[int] = ..., rotary_length: _Optional[int] = ..., adapter: _Optional[_Union[Adapter, _Mapping]] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., pool_from: _Optional[int] = ..., second_from: _Optional[int] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "config_path", "weights_path", "digest", "folder")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONFIG_PATH_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    name: str
    config_path: str
    weights_path: str
    digest: bytes
    folder: str
    def __init__(self, name: _Optional[str] = ..., config_path: _Optional[str] = ..., weights_path: _Optional[str] = ..., digest: _Optional[bytes] = ..., folder: _Optional[str] = ...) -> None: ...

class AdapterVerdict(_message.Message):
    __slots__ = ("digest", "problem")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    problem: str
    def __init__(self, digest: _Optional[bytes] = ..., problem: _Optional[str] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("key", "data", "width", "height", "position")
    KEY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    data: bytes
    width: int
    height: int
    position: int
    def __init__(self, key: _Optional[bytes] = ..., data: _Optional[bytes] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class ImageLayout(_message.Message):
    __slots__ = ("problem", "width", "height", "text", "image_tokens")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    problem: str
    width: int
    height: int
    text: str
    image_tokens: int
    def __init__(self, problem: _Optional[str] = ..., width: _Optional[int] = ..., height: _Optional[int] = ..., text: _Optional[str] = ..., image_tokens: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "count_from", "logit_bias", "seed", "logprobs", "top_n", "min_p", "bans", "no_repeat_ngram_size", "allowed")
    class Logprobs(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NONE: _ClassVar[Sampling.Logprobs]
        RAW: _ClassVar[Sampling.Logprobs]
        PROCESSED: _ClassVar[Sampling.Logprobs]
    NONE: Sampling.Logprobs
    RAW: Sampling.Logprobs
    PROCESSED: Sampling.Logprobs
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    COUNT_FROM_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_N_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    BANS_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    count_from: int
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    logprobs: Sampling.Logprobs
    top_n: int
    min_p: float
    bans: _containers.RepeatedCompositeFieldContainer[Ban]
    no_repeat_ngram_size: int
    allowed: bytes
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., count_from: _Optional[int] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., logprobs: _Optional[_Union[Sampling.Logprobs, str]] = ..., top_n: _Optional[int] = ..., min_p: _Optional[float] = ..., bans: _Optional[_Iterable[_Union[Ban, _Mapping]]] = ..., no_repeat_ngram_size: _Optional[int] = ..., allowed: _Optional[bytes] = ...) -> None: ...

class Ban(_message.Message):
    __slots__ = ("ids", "after", "until")
    IDS_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    after: _containers.RepeatedScalarFieldContainer[int]
    until: int
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., after: _Optional[_Iterable[int]] = ..., until: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("generation", "number", "outcomes", "drafts", "timing")
    class DraftsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Drafts
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Drafts, _Mapping]] = ...) -> None: ...
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    generation: int
    number: int
    outcomes: _containers.RepeatedCompositeFieldContainer[Outcome]
    drafts: _containers.MessageMap[int, Drafts]
    timing: Timing
    def __init__(self, generation: _Optional[int] = ..., number: _Optional[int] = ..., outcomes: _Optional[_Iterable[_Union[Outcome, _Mapping]]] = ..., drafts: _Optional[_Mapping[int, Drafts]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ...) -> None: ...

class Drafts(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("began", "ended")
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    began: int
    ended: int
    def __init__(self, began: _Optional[int] = ..., ended: _Optional[int] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("scored", "tokens", "error", "pooled", "proposed", "accepted", "rejected")
    SCORED_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    REJECTED_FIELD_NUMBER: _ClassVar[int]
    scored: _containers.RepeatedCompositeFieldContainer[Token]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    error: str
    pooled: _containers.RepeatedScalarFieldContainer[float]
    proposed: int
    accepted: int
    rejected: bool
    def __init__(self, scored: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., error: _Optional[str] = ..., pooled: _Optional[_Iterable[float]] = ..., proposed: _Optional[int] = ..., accepted: _Optional[int] = ..., rejected: bool = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "top_ids", "top_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
