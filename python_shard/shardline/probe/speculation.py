"""Chooses the proposer of speculative decoding, and plans the model again with it."""

from collections.abc import Callable

from shardline.memory import placement, speeds
from shardline.memory import plan as memory
from shardline.models.assembly import Drafting
from shardline.models.drafts.draft import Proposer
from shardline.models.loader import ModelLoader, ServedModel
from shardline.offload.pieces import DISK, EMBEDDING
from shardline.probe import drafts
from shardline.problems import Problem
from shardline.proto import control_pb2 as control

Planned = tuple[list[memory.Rank], memory.Plan]
# The plan makes a model its own draft if it expects so many times the speed. It reckons with runs of so many
# draft tokens, each of which is accepted with this chance.
MIN_SELF_GAIN, SELF_RUN, SELF_ACCEPTANCE = 1.5, 12, 0.9
# For that it gives up no more than three quarters of the context, and keeps at least so many tokens.
MIN_CONTEXT = 1024
# A draft's small matrices and its sampling make it slower than its bytes suggest.
DRAFT_OVERHEAD = 1.3


class Chooser:
    def __init__(
        self,
        settings: control.Settings,
        planned: memory.PlanSettings,
        plan_with: Callable[[Drafting | None], Planned],
        rates: Callable[[], speeds.Rates],
    ) -> None:
        self._settings, self._planned, self._replan, self._rates = settings, planned, plan_with, rates
        self._has_replanned = False

    def _plan_with(self, drafting: Drafting | None) -> Planned:
        self._has_replanned = True
        return self._replan(drafting)

    def choose(
        self,
        loader: ModelLoader,
        model: ServedModel,
        draft: ModelLoader | None,
        findings: control.Findings,
        without: Planned,
    ) -> Planned:
        """Gives the plan to serve by, which need not fit, and records any proposer. `without` has none."""
        settings, deployment = self._settings, findings.deployment
        graph = without[0][0].graph
        is_named = settings.drafts_itself or draft is not None
        if loader.pooling or graph.own_cache:
            if is_named:
                reason = "generates no text" if loader.pooling else "keeps a cache that cannot undo a token"
                raise Problem("arguments", "--draft-model", f"this model {reason}, so it takes no draft")
            return without
        if settings.drafts_itself and not self._may_quantize:
            message = "`--draft-model self` makes a 4-bit copy, and this model is quantized already"
            raise Problem("arguments", "--draft-model", message, "Name a smaller model of the same family")
        if not is_named and (planned := self._with_self_if_it_pays(loader, without)):
            if (kept := planned[1].capacity.positions) < (whole := without[1].capacity.positions):
                deployment.warnings.append(
                    f"The model is its own draft, which is faster and leaves requests {kept} tokens. "
                    f"With `--speculate 0` they may have {whole}"
                )
            return self._record(planned, deployment)

        for drafting in drafts.asked_for(settings, model, draft):
            try:
                if draft:
                    drafts.check_tokens(draft, findings.text)
                planned = self._plan_with(drafting)
            except Problem as problem:
                if is_named:
                    raise drafts.of_draft(problem) from None
                deployment.warnings.append(f"N-grams draft in place of the MTP head: {problem.message}")
                continue
            if drafting.proposer == Proposer.MTP and not planned[1].fits:
                continue
            return self._record(planned, deployment)
        return self._plan_with(None) if self._has_replanned else without

    @property
    def _may_quantize(self) -> bool:
        return self._planned.may_quantize and self._planned.quantize in ("", "int8")

    def _with_self_if_it_pays(self, loader: ModelLoader, without: Planned) -> Planned | None:
        settings, (ranks, plan) = self._settings, without
        # Hosts measure their own disks, and might choose differently.
        may_choose = (
            settings.may_draft_itself
            and settings.hosts <= 1
            and self._may_quantize
            and not settings.runs_a_batch
        )
        is_on_disk = any(tier == DISK for group, tier in plan.offloaded.items() if group != EMBEDDING)
        # The rows of a mixture choose different experts, so a run of them is no cheaper than its tokens.
        if not (may_choose and loader.is_built_in and is_on_disk) or placement.chosen_share(ranks[0].graph):
            return None
        try:
            planned = self._plan_with(drafts.drafting_of(settings, Proposer.SELF))
        except Problem:
            return None
        context = plan.capacity.positions
        if not planned[1].fits or planned[1].capacity.positions < min(
            context, max(MIN_CONTEXT, context // 4)
        ):
            return None
        tokens = sum(SELF_ACCEPTANCE**each for each in range(SELF_RUN + 1))
        seconds = self._seconds_a_step(planned) * (1 + SELF_RUN * self._cost(planned))
        return planned if tokens / seconds >= MIN_SELF_GAIN / self._seconds_a_step(without) else None

    def _seconds_a_step(self, planned: Planned) -> float:
        return placement.seconds_a_step(self._planned, *planned, self._rates())

    def _cost(self, planned: Planned) -> float:
        """Gives what a draft token is expected to take, as a share of a plain step."""
        (rank, *others), plan = planned
        if not (draft := rank.assembly.draft):
            return 0
        read = DRAFT_OVERHEAD * placement.bytes_a_token(draft.graph, self._planned.dtype)
        if not plan.offloaded:
            return read / placement.bytes_a_token(rank.graph, self._planned.dtype)
        rate = self._rates().memory / (1 + len(others))
        return (
            read
            / (rate if self._planned.devices.kind == "cpu" else placement.GPU_RATE)
            / self._seconds_a_step(planned)
        )

    def _record(self, planned: Planned, deployment: control.Deployment) -> Planned:
        assembly, speculation = planned[0][0].assembly, deployment.speculation
        speculation.proposer = assembly.draft.proposer if assembly.draft else Proposer.NGRAMS
        speculation.max_tokens = assembly.max_draft_tokens
        speculation.is_adaptive = not self._settings.draft_tokens
        speculation.cost = self._cost(planned)
        return planned
