"""One run, from checking the source to scoring the result."""

import copy
import gc
import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from shardline.backends.calibration import Matmuls
from shardline.graph.cache import LayerCache
from shardline.graph.nodes import TensorSpec
from shardline.memory import host
from shardline.probe.findings import examine
from shardline.problems import Problem, Problems, size_text
from shardline.proto import control_pb2 as control
from shardline.quantize import model_card
from shardline.quantize.calibration import HELD_OUT_SAMPLES, Samples, Vocabulary, read_samples
from shardline.quantize.calibration_pass import Carried, Chunks, embeddings, pass_through
from shardline.quantize.companions import MODEL_CARD, ModelFiles, companions_of
from shardline.quantize.evaluator import Evaluator
from shardline.quantize.folder import Folder, digest_of
from shardline.quantize.gptq import USUAL_DAMPING
from shardline.quantize.layer_writer import LayerWriter, Tools
from shardline.quantize.manifest import Manifest, Shard
from shardline.quantize.report import (
    Reporter,
    describe_errors,
    describe_settings,
    log_layers,
    summarise,
    time_left,
)
from shardline.quantize.resources import Needs
from shardline.quantize.spill import Spill, held
from shardline.quantize.tensor_file import Entry, TensorFile
from shardline.shard import start as shard

# Samples and their length. Writing text takes a pass over the weights for each position, so there is less.
USUAL_READ, USUAL_WRITTEN = (128, 512), (32, 256)
SAMPLES = "samples"
HINTS = {"memory": "Lower `--seq-len`, or allow more memory", "disk": "Choose another place for the output"}


class Refused(Exception):
    """`check` found these."""

    def __init__(self, problems: list[control.Problem]) -> None:
        self.problems = problems


def _digest(samples: Samples) -> str:
    return hashlib.sha256(torch.cat([samples.calibration, samples.held_out]).numpy().tobytes()).hexdigest()


class Job:
    def __init__(self, options: control.QuantizeJob, reporter: Reporter, other_bytes: int) -> None:
        """`other_bytes` is what the launcher and the fork parent hold, which counts against the budget."""
        self._options = options
        self._reporter = reporter
        self._source = copy.copy(options.model)
        self._other_bytes = other_bytes
        self._budget = options.max_cpu_memory or host.free_bytes() + other_bytes + host.resident_bytes()
        self._cores = host.cores()
        self._folder = Folder(Path(options.out).expanduser().absolute())

    def run(self) -> list[str]:
        """Returns the lines of the command's result."""
        torch.set_num_threads(self._cores)
        options, folder = self._options, self._folder
        findings = self._check(self._source, options.tokenizer)
        self._device = torch.device(findings.deployment.device)
        vocabulary = Vocabulary(findings.text, findings.vocabulary)
        companions = self._fetch(findings)
        logger.disable("shardline.weights")
        manifest = Manifest(shard.open_loader(findings.deployment, Problems()), options)
        usual = USUAL_READ if options.calibration else USUAL_WRITTEN
        count = 0 if options.method == "rtn" else options.samples or usual[0]
        length = options.seq_len or usual[1]
        if length > manifest.model.context:
            if options.seq_len:
                logger.warning(
                    f"Samples have {manifest.model.context} tokens, since the model has no more positions"
                )
            length = manifest.model.context
        samples = None
        if options.calibration:
            samples = self._read_samples(Path(options.calibration), findings, vocabulary, count, length)
            count, length = samples.calibration.shape
        needs = Needs.of(manifest, options.method, count, length, self._device)
        folder.drop_leftovers()
        if not folder.state.get("complete"):
            needs.check(manifest, folder, self._budget, self._other_bytes, self._device)
            # Only the first run loads the whole source.
            if not folder.has(SAMPLES):
                self._check(self._source, options.tokenizer, length)
        with folder.claimed(self._inputs(manifest, samples, count, length), manifest.loader.source.paths):
            if folder.state.get("complete"):
                logger.info(f"`{folder.path}` is complete already")
            else:
                logger.info(f"Settings: {describe_settings(folder.state['inputs'])}, on {self._device.type}")
                samples = self._prepare(vocabulary, samples, count, length)
                self._quantize(manifest, samples, needs)
                self._finish(manifest, samples, companions)
        return summarise(folder, manifest.bytes())

    def _check(
        self, source: control.ModelSource, tokenizer: str | None, length: int | None = None
    ) -> control.Findings:
        """As `shardline check` does, for one shard in this process. With a length, as it would be loaded."""
        host.return_free_memory()
        settings = control.Settings(
            model=source,
            tokenizer=tokenizer,
            model_options=self._options.model_options,
            device=self._options.device or None,
            generation_config="none",
            shards=1,
            cores=self._cores,
            max_total_tokens=length or 2,
            max_sequences=64,
            max_cpu_memory=self._budget if length else None,
            cuda_memory_fraction=1,
            cuda_graphs=[0],
            offload=True,
            offload_dir=str(self._folder.scratch),
        )
        # Perplexity is measured on text, whatever else the checkpoint can do.
        settings.model_options.MergeFrom(control.ModelOptions(pooling="none", language_model_only=True))
        findings = examine(settings, self._other_bytes + host.resident_bytes())
        if any(each.subject == "--pooling" for each in findings.problems):
            message = f"`{source.model_id}` is an encoder, and only decoders can be quantized"
            raise Problem("config", "model_type", message, "Serve it with `--quantize int8`")
        if findings.deployment.is_gguf:
            message = f"`{source.model_id}` is in GGUF, from which no quantized checkpoint can be written"
            raise Problem("file", source.model_id, message, "Quantize the checkpoint that it was made from")
        problems = [each for each in findings.problems if length or each.kind != "disk"]
        for problem in problems:
            # The usual hints name flags that only `serve` has.
            problem.hint = HINTS.get(problem.kind, problem.hint)
        if problems:
            raise Refused(problems)
        return findings

    def _fetch(self, findings: control.Findings) -> dict[str, Path]:
        """Downloads what a hub model lacks, and returns the files that go into the output as they are."""
        files = ModelFiles.of_folder(Path(findings.deployment.config_folder))
        if findings.HasField("listing"):
            from shardline.weights.sources import download, hub

            # From here on the hub is not asked again, so a branch that moves changes nothing.
            self._source.listing.CopyFrom(findings.listing)
            model = hub.HubModel(self._source)
            files = ModelFiles(model.names(), set(model.names()).__contains__, model.fetch)
            if findings.needs_download:
                download.fetch_weights(self._source, self._reporter.transfer)
        return companions_of(files, Path(findings.text.tokenizer_path) if self._options.tokenizer else None)

    def _read_samples(
        self, path: Path, findings: control.Findings, vocabulary: Vocabulary, count: int, length: int
    ) -> Samples:
        """A run of an earlier release took `tokenizer.json` as it is stored, and goes on with those ids."""
        samples = read_samples(path.expanduser(), vocabulary, count, length)
        begun = self._folder.state.get("inputs", {}).get("calibration text")
        stored = Path(findings.text.tokenizer_path)
        if begun in (None, _digest(samples)) or stored.suffix != ".json" or not stored.is_file():
            return samples
        text = copy.copy(findings.text)
        text.tokenizer_json = stored.read_text(encoding="utf-8-sig")
        earlier = read_samples(path.expanduser(), Vocabulary(text, findings.vocabulary), count, length)
        return earlier if _digest(earlier) == begun else samples

    def _inputs(self, manifest: Manifest, samples: Samples | None, count: int, length: int) -> dict[str, Any]:
        """By content, so that a run can continue on another machine or from another path."""
        options = self._options
        scheme = manifest.form.scheme
        weights = hashlib.sha256()
        paths = manifest.loader.source.paths
        advance = self._reporter.transfer("Reading the source", sum(path.stat().st_size for path in paths))
        for path in paths:
            weights.update(digest_of(path).encode())
            advance(path.stat().st_size)
        return {
            "method": options.method,
            "bits": scheme.bits,
            "group size": scheme.group_size,
            "symmetry": scheme.symmetric,
            "act-order": options.act_order,
            "damping": self._damping(),
            "sample length": length,
            "sample count": count,
            "calibration text": _digest(samples) if samples else "the model's own",
            "source config": hashlib.sha256(
                json.dumps(manifest.loader.config, sort_keys=True).encode()
            ).hexdigest(),
            "source weights": weights.hexdigest(),
        }

    def _damping(self) -> float:
        return self._options.percdamp if self._options.HasField("percdamp") else USUAL_DAMPING

    @contextmanager
    def _evaluator(
        self, source: control.ModelSource, tokenizer: str | None, length: int
    ) -> Iterator[Evaluator]:
        logger.disable("shardline.shard")
        evaluator = Evaluator(self._check(source, tokenizer, length).deployment, self._reporter)
        yield evaluator
        # The caller's name for it outlives this `with`.
        vars(evaluator).clear()
        gc.collect()
        host.return_free_memory()
        self._folder.clear_scratch()

    def _prepare(self, vocabulary: Vocabulary, read: Samples | None, count: int, length: int) -> Samples:
        """Has the model write what text is lacking, and scores it before anything is quantized."""
        options, folder = self._options, self._folder
        if folder.has(SAMPLES):
            return Samples(*(tokens() for tokens in folder.kept(SAMPLES, torch.device("cpu"))))
        with self._evaluator(self._source, options.tokenizer, length) as evaluator:
            if read is None:
                purpose = f"{count} samples of {length} tokens to calibrate on, and " * bool(count)
                logger.info(
                    f"With no `--calibration`, the model writes its own text: {purpose}some to score it on"
                )
                written = evaluator.write(vocabulary, range(count + HELD_OUT_SAMPLES), length)
                samples = Samples(written[:count], written[count:])
            elif not len(read.held_out):
                logger.info("The file has no text to spare, so the model writes its own to be scored on")
                held_out = evaluator.write(vocabulary, range(HELD_OUT_SAMPLES), min(length, USUAL_WRITTEN[1]))
                samples = Samples(read.calibration, held_out)
            else:
                samples = read
            before = evaluator.perplexity(samples.held_out)
        both = (samples.calibration, samples.held_out)
        folder.keep(
            SAMPLES, [held(each) for each in both], [Entry(torch.int64, tuple(each.shape)) for each in both]
        )
        text = "held out from the file" if samples is read else "written by the model"
        folder.save(perplexity={"text": text, "tokens": samples.held_out.numel(), "before": round(before, 4)})
        return samples

    def _quantize(self, manifest: Manifest, samples: Samples, needs: Needs) -> None:
        folder = self._folder
        first = self._folder.state["blocks_done"]
        count = len(manifest.layers)
        torch.set_num_threads(self._cores)
        spill_limit = self._budget - self._other_bytes - needs.working_bytes
        spill = Spill(folder.scratch, spill_limit, self._device)
        matmuls = Matmuls(self._device, self._cores)
        tools = Tools(self._options.method, manifest.form, self._damping(), matmuls, spill)
        if first:
            logger.info(f"Resuming after block {first} of {count}")
        started, x = time.monotonic(), Chunks([])
        lenders = _lenders(manifest)
        carried = Carried(Chunks([]), {each: [] for each in lenders}, samples.calibration)
        if len(samples.calibration) and first < count:
            embedded, carried.side = embeddings(manifest.model, tools, samples.calibration)
            saved = first and folder.kept(f"after-{first}", self._device)
            x = Chunks(saved or [spill.keep(part()) for part in embedded.parts])
            for lent, names in lenders.items():
                carried.shared[lent] = [
                    Chunks(folder.kept(name, self._device)) for name in names if folder.has(name)
                ]
        for index, layer in list(enumerate(manifest.layers))[first:]:
            file = self._start(manifest.shards[index])
            writer = LayerWriter(tools, layer, manifest.sites[index], file)
            if x.parts:
                x = pass_through(layer, writer, tools, x, carried)
            else:
                writer.quantize_all()
            folder.add(file, manifest.shards[index].name)
            if x.parts and index + 1 < count:
                self._keep(f"after-{index + 1}", x)
                written = {*layer.caches(written=True), *layer.tensors()}
                for lent in (each for each in lenders if each in written):
                    for name, chunks in zip(lenders[lent], carried.shared[lent], strict=True):
                        self._keep(name, chunks)
            modules = folder.state["layers"] | writer.facts
            folder.save_without([f"after-{index}"], blocks_done=index + 1, layers=modules)
            log_layers(writer.facts)
            left = time_left(started, index + 1 - first, count - first)
            logger.info(f"Block {index + 1} of {count} is saved, {left}: {describe_errors(writer.facts)}")
        if spill.written_bytes:
            logger.info(f"{size_text(spill.written_bytes)} of activations passed through the disk")

    def _keep(self, name: str, chunks: Chunks) -> None:
        entry = Entry(torch.float32, tuple(chunks.parts[0]().shape))
        self._folder.keep(name, chunks.parts, [entry] * len(chunks.parts))

    def _start(self, shard: Shard) -> TensorFile:
        file = self._folder.draft(shard.entries)
        for name, tensor in shard.copied.items():
            file.copy(name, tensor)
        return file

    def _finish(self, manifest: Manifest, samples: Samples, companions: dict[str, Path]) -> None:
        folder = self._folder
        folder.add(self._start(manifest.rest), manifest.rest.name)
        manifest.describe(folder, companions)
        result = control.ModelSource(model_id=str(folder.path))
        with self._evaluator(result, None, samples.held_out.shape[1]) as evaluator:
            logger.info(f"`check` passes on `{folder.path}`")
            after = evaluator.perplexity(samples.held_out)
        perplexity = folder.state["perplexity"] | {"after": round(after, 4)}
        source, original = self._source, companions.get(MODEL_CARD)
        name = source.model_id if source.HasField("listing") else Path(source.model_id).absolute().name
        folder.write(
            MODEL_CARD,
            model_card.compose(name, folder.state | {"perplexity": perplexity}, original),
            original,
        )
        folder.save_without(
            [SAMPLES, *chain(*_lenders(manifest).values())], perplexity=perplexity, complete=True
        )


def _lenders(manifest: Manifest) -> dict[LayerCache | TensorSpec, list[str]]:
    """The caches and tensors that later layers read, and the names that their contents are kept under."""
    read = {each for layer in manifest.layers for each in (*layer.caches(written=False), *layer.borrowed())}
    lenders: dict[LayerCache | TensorSpec, list[str]] = {}
    for layer in manifest.layers:
        for cache in filter(read.__contains__, layer.caches(written=True)):
            lenders[cache] = [f"keys-{layer.number}", f"values-{layer.number}"]
        for tensor in filter(read.__contains__, layer.tensors()):
            lenders[tensor] = [f"selected-{layer.number}"]
    return lenders
