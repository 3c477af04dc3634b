"""Makes one source of all the weight files' headers."""

import io
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from loguru import logger

from shardline.problems import Problem, Problems, unreadable
from shardline.weights.sources import metaseq, pickles, safetensors, wrappers
from shardline.weights.sources.files import (
    CONFIG_FILE,
    GGUF_MAGIC,
    HEADERS_AT_ONCE,
    INDEX_FILES,
    WEIGHTS_KEY,
    Files,
    check_start,
    configured_weights,
    weight_files,
)
from shardline.weights.sources.gguf.model import open_gguf
from shardline.weights.sources.source import Header, Source


def open_source(files: Files, problems: Problems, config_folder: Path | None = None) -> Source:
    """The headers are the truth; an index only says which files to look at."""
    chosen = weight_files(files, config_folder)
    names = chosen.names
    if chosen.is_gguf:
        return open_gguf(files, names, problems)
    index = chosen.index
    places = chosen.weight_map
    source = Source(paths=[files.folder / name for name in names])
    headers = {}
    with ThreadPoolExecutor(HEADERS_AT_ONCE) as pool:
        reads = {name: pool.submit(read_header, files, name) for name in names}
    for name, read in reads.items():
        try:
            headers[name] = read.result()
        except Problem as problem:
            is_absent = name not in files.names() and not os.path.lexists(files.folder / name)
            if is_absent and index:
                problem.message += f", though `{index}` lists it"
            elif is_absent and name == configured_weights(config_folder or files.folder):
                problem.message += f", though `{WEIGHTS_KEY}` in `{CONFIG_FILE}` names it"
            problems.add(problem)
            expected = {tensor for tensor, place in places.items() if place == name}
            source.lost = source.lost | expected if index and source.lost is not None else None
            continue
        for damage in headers[name].damage:
            problems.add(damage)
    if metaseq.are_parts(names, headers):
        metaseq.merge(names, headers, source, problems)
        return source

    for name, header in headers.items():
        for tensor in header.tensors:
            if (other := source.tensors.get(tensor.name)) and not index:
                message = f"`{other.path.name}` and `{name}` hold the same tensors, and no index chooses"
                problems.add(Problem("file", name, message, "Move the file that is not wanted away"))
            if not other or places.get(tensor.name) == name:
                source.tensors[tensor.name] = tensor
    if index:
        _compare_with_index(index, places, source)
    else:
        if (unused := f"{names[0]}.index.json") in INDEX_FILES and unused in files.names():
            logger.warning(f"`{unused}` is taken to be stale, since there is a `{names[0]}`")
        _check_numbering(files, names, source, problems)
    wrappers.unwrap(source, problems)
    return source


def read_header(files: Files, name: str) -> Header:
    path = files.folder / name
    with files.open(name) as file:
        if check_start(file, path).startswith(GGUF_MAGIC):
            message = f"`{path.name}` is a GGUF file under another format's name"
            raise Problem("file", path.name, message, "Name the file itself as `--model-id`")
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        read = safetensors.read_header if path.suffix == ".safetensors" else pickles.read_header
        return read(file, size, path)


def _compare_with_index(index: str, places: dict[str, str], source: Source) -> None:
    source.promised = {
        name: f"`{place}`, where `{index}` puts it"
        for name, place in places.items()
        if name not in source.tensors
    }
    file_names = {place: Path(place).name for place in set(places.values())}
    moved = [
        name
        for name, tensor in source.tensors.items()
        if name in places and file_names[places[name]] != tensor.path.name
    ]
    if moved:
        logger.warning(f"`{index}` is stale: {len(moved)} tensors are in other files, such as `{moved[0]}`")


def _check_numbering(files: Files, names: list[str], source: Source, problems: Problems) -> None:
    """Without an index, `-00001-of-00003` still says which files there should be."""
    for name in names:
        if numbered := re.fullmatch(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.\w+)", name):
            for number in range(1, int(numbered[4]) + 1):
                sibling = f"{numbered[1]}{number:0{len(numbered[2])}}{numbered[3]}"
                if sibling not in names and len(names) < int(numbered[4]):
                    problems.add(unreadable(files.folder / sibling, "file", FileNotFoundError()))
                    source.lost = None
            return
