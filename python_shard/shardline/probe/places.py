"""Opens what a flag names: a folder, a file, or a repository on the hub."""

from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from shardline.problems import Problem
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import Folder, is_hub_id, open_local, split_quant

if TYPE_CHECKING:
    from shardline.weights.sources.hub import HubModel


def open_place(source: control.ModelSource, needs_weights: bool = True) -> "Folder | HubModel":
    if is_hub_id(source.model_id):
        # Only a hub model needs an HTTP client, which is slow to import.
        from shardline.weights.sources.hub import HubModel

        return HubModel(source, needs_weights)
    place, quant = split_quant(source.model_id)
    path = Path(place).expanduser()
    if not path.exists():
        kind = "file" if path.suffix in (".json", ".gguf") else "folder"
        raise Problem("file", str(path), f"the {kind} `{path}` does not exist")
    if source.revision:
        logger.warning(f"`--revision` has no effect, since `{path}` is not on the hub")
    return open_local(path, quant)
