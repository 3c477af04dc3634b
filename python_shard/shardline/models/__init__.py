"""Model families. Building one reads no weights: it yields layers over handles, and a list of problems."""

from collections.abc import Callable
from pathlib import Path

from shardline.models import gpt2, llama
from shardline.models.config import FILE, Config
from shardline.models.decoder import Decoder
from shardline.problems import Problem, read_json
from shardline.weights.checkpoint import Checkpoint

FAMILIES: dict[str, Callable[[Config, Checkpoint], Decoder]] = {"llama": llama.build, "gpt2": gpt2.build}


def build_model(folder: Path, checkpoint: Checkpoint) -> Decoder:
    """Adds every problem to the checkpoint's, and raises one that leaves no model to speak of."""
    config = Config(read_json(folder / FILE, "config"))
    try:
        family = config.choice("model_type", None, FAMILIES)
        if settings := config.section("quantization_config").values:
            method = settings.get("quant_method", "an unnamed method")
            message = (
                f"`quantization_config` in `{FILE}` asks for {method}, and only dense weights are supported"
            )
            raise Problem("config", "quantization_config", message)
        config.finish()
        model = family(config, checkpoint)
    finally:
        for problem in config.problems:
            checkpoint.problems.add(problem)
    # Rank 0 asks for every tensor; the others skip the biases that are added only once.
    if checkpoint.plan.rank == 0:
        checkpoint.report_missing_and_unused()
    return model
