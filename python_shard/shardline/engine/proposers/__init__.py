"""The shard's proposers of draft tokens. Whatever they propose, no answer changes.

`runner.py` runs a draft's graph, and `base.py` draws its tokens. `draft_model.py` keeps a KV cache of its
own, and those in `beside.py` work in the model's blocks.
"""

from collections.abc import Mapping

from shardline.engine.proposers.base import Proposer
from shardline.engine.proposers.beside import AssistantProposer, MtpProposer, SelfProposer
from shardline.engine.proposers.draft_model import DraftModelProposer
from shardline.engine.proposers.runner import DraftRunner
from shardline.graph.backend import Backend, Runner
from shardline.graph.cache import CacheGroup
from shardline.models.drafts import draft as drafts

PROPOSERS: dict[drafts.Proposer, type[Proposer]] = {
    drafts.Proposer.DRAFT_MODEL: DraftModelProposer,
    drafts.Proposer.SELF: SelfProposer,
    drafts.Proposer.MTP: MtpProposer,
    drafts.Proposer.ASSISTANT: AssistantProposer,
}


def start_proposer(
    backend: Backend, draft: drafts.Draft, model: Runner, blocks: Mapping[CacheGroup, int], vocabulary: int
) -> Proposer:
    """`backend` has chosen its kernels for the draft's graph. `blocks` and `vocabulary` are the model's."""
    return PROPOSERS[draft.proposer](draft, DraftRunner(backend, draft, model, blocks), model, vocabulary)
