"""What the command line asks for. `launcher/src/cli/quantize.rs` has parsed and checked it."""

from dataclasses import dataclass

from shardline.proto import control_pb2 as control


@dataclass(frozen=True)
class Options:
    model: str
    out: str
    method: str = "gptq"
    bits: int = 4
    group_size: int | None = None
    act_order: bool = False
    asymmetric: bool = False
    percdamp: float | None = None
    calibration: str | None = None
    samples: int | None = None
    seq_len: int | None = None
    device: str = "auto"
    max_cpu_memory: int | None = None
    tokenizer: str | None = None
    ignore_adapter: bool = False
    revision: str | None = None
    huggingface_hub_cache: str | None = None
    trust_remote_code: bool = False
    json_output: bool = False
    logger_level: str = "INFO"

    def source(self) -> control.ModelSource:
        return control.ModelSource(
            model_id=self.model,
            revision=self.revision,
            hub_cache=self.huggingface_hub_cache,
            trust_remote_code=self.trust_remote_code,
        )
