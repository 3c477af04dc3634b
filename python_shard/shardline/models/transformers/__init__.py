"""The transformers back end: another family's own code, on our matmuls and tensor parallelism.

`skeleton` makes the model without weights, and `proxies` puts stand-ins where its matrices were. `rehearsal`
then finds out by experiment how `forward` may run it, and `weights` connects it to the checkpoint.
"""

import json
import warnings
from contextlib import suppress
from pathlib import Path

import transformers

from shardline import pinned
from shardline.models.config import FILE, MAX_LAYERS, Config
from shardline.models.transformers.model import TransformersModel
from shardline.models.transformers.rehearsal import Verdict, rehearse
from shardline.models.transformers.skeleton import Skeletons
from shardline.problems import Problem, read_file
from shardline.weights.checkpoint import Checkpoint

HINT = "`docs/models.md` lists what can be served"
# The memory plan builds a model for each rank, so a verdict is kept, by folder and config.
_VERDICTS: dict[tuple[Path, str, bool], Verdict] = {}


def build(folder: Path, config: Config, checkpoint: Checkpoint, trust_remote_code: bool) -> TransformersModel:
    family = config.values["model_type"]
    config.count("num_hidden_layers", 1, MAX_LAYERS)
    config.finish()

    def refusal(reason: str, hint: str = HINT) -> Problem:
        return Problem("config", "model_type", f'`model_type` in `{FILE}` is "{family[:80]}", {reason}', hint)

    if family not in transformers.CONFIG_MAPPING and not (
        trust_remote_code and config.values.get("auto_map")
    ):
        if config.values.get("auto_map"):
            hint = "If you have read and trust that code, pass `--trust-remote-code`"
            raise refusal("which needs the repository's own code, and `--trust-remote-code` is not set", hint)
        raise refusal(f"which neither we nor transformers {transformers.__version__} know")
    transformers.logging.set_verbosity_error()
    _refuse_replaced_files(folder)
    key = (folder, json.dumps(config.values), trust_remote_code)
    try:
        with warnings.catch_warnings(action="ignore"):
            skeletons = Skeletons(
                folder / config.file if checkpoint.tensor_index.source.imagined else folder, trust_remote_code
            )
            if key not in _VERDICTS:
                _VERDICTS[key] = rehearse(skeletons)
            model = TransformersModel(skeletons, _VERDICTS[key], checkpoint)
    except Problem:
        raise
    except Exception as error:
        # This is code that we know nothing of, so it can raise anything.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if not isinstance(error, NotImplementedError):
            cause = f"its own code fails on this config, with text as its only input ({cause})"
        raise refusal(f"which cannot be served through transformers: {cause}") from error
    _refuse_replaced_files(folder)
    return model


def _refuse_replaced_files(folder: Path) -> None:
    """transformers opens the config and the model's own code by their paths, so pins do not hold for it."""
    for path in pinned.files_in(folder) if pinned.are_in_use() else ():
        if path.name == FILE or path.suffix == ".py":
            with suppress(FileNotFoundError):
                if path.read_bytes() == read_file(path, "file"):
                    continue
            message = f"`{path}` has changed since the server started"
            raise Problem(
                "file", path.name, message, "Start the server again to serve the files as they are now"
            )
