"""Answers the questions that come before a request or an adapter is taken on. They run beside the steps."""

from dataclasses import dataclass
from pathlib import Path

from shardline import pinned
from shardline.adapters.files import digest_of, read_adapter
from shardline.adapters.sites import Sites
from shardline.engine.image_encoder import ImageEncoder
from shardline.probe.adapters import check_text_of_unlisted
from shardline.problems import Problem, sendable
from shardline.proto import shard_pb2 as protocol


@dataclass(frozen=True)
class Checks:
    image_encoder: ImageEncoder | None = None
    sites: Sites | None = None

    def describe_image(self, image: protocol.Image) -> protocol.ImageLayout:
        if not self.image_encoder:
            return protocol.ImageLayout(problem="cannot be used, since this model takes no images")
        return self.image_encoder.describe(image)

    def check_adapter(self, given: protocol.Adapter) -> protocol.AdapterVerdict:
        if not self.sites or not self.sites.sizes.takes_more:
            return protocol.AdapterVerdict(problem="this server takes no adapters at run time")
        paths = (Path(given.config_path), Path(given.weights_path))
        try:
            with pinned.lifted():
                digest, adapter = digest_of(*paths), read_adapter(given.name, *paths)
                self.sites.cut_to_fit(adapter)
                if given.folder:
                    check_text_of_unlisted(adapter, Path(given.folder), self.sites.sizes)
        except Problem as problem:
            return protocol.AdapterVerdict(
                problem=sendable(". ".join(filter(None, [problem.message, problem.hint])))
            )
        return protocol.AdapterVerdict(digest=digest)
