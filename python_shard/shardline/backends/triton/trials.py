"""A trial runs one candidate for one op. This makes its outcome the same on all ranks, and remembers it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from loguru import logger

from shardline.backends.triton.queue import Queue
from shardline.backends.triton.verdicts import Verdict, Verdicts
from shardline.distributed.collectives import Collective
from shardline.graph.backend import TrialSetup


def trial_name(op: str, candidate: str) -> str:
    return f"{op}/{candidate}"


class Trials:
    def __init__(self, queue: Queue, collective: Collective, setup: TrialSetup, verdicts: Verdicts) -> None:
        self._queue = queue
        self._collective = collective
        self._announce = setup.announce
        self.verdicts = verdicts
        self.warnings: list[str] = []
        for trial, cause in setup.crashed.items():
            verdicts.keep(trial, Verdict("failed", cause))

    @contextmanager
    def running(self, trial: str) -> Iterator[None]:
        """If the shard dies or hangs meanwhile, the launcher blames this trial, and starts it again."""
        self._announce(trial)
        try:
            yield
            self._queue.mark()()
        except torch.OutOfMemoryError:
            self._announce("")
            raise
        self._announce("")

    def fault_of(self, trial: str, test: Callable[[], str]) -> str:
        """A kernel that does not compile or launch has failed too. The test must use no collective."""
        with self.running(trial):
            try:
                return test()
            except torch.OutOfMemoryError:
                raise
            except OSError:
                # A full disk, say, is not the kernel's fault.
                self._announce("")
                raise
            except Exception as error:
                # After a fault on the card nothing works any more, and this raises.
                self._queue.mark()()
                return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"

    def known_fault(self, trial: str) -> str:
        verdict = self.verdicts.of(trial)
        if verdict is None or verdict.outcome != "failed":
            return ""
        hint = f" (delete `{self.verdicts.path}` to try it again)" if self.verdicts.path else ""
        return f"at an earlier start, {verdict.reason}{hint}"

    def agree(self, names: Sequence[str], faults: Mapping[str, str]) -> dict[str, str]:
        """Gives those that have a fault on any rank. All ranks call this with the same `names`."""
        counts = self.sum_over_ranks([bool(faults.get(name)) for name in names])
        failed = (name for name, count in zip(names, counts, strict=True) if count)
        return {name: faults.get(name) or "it failed on another rank" for name in failed}

    def agree_on(self, fault: str) -> str:
        return self.agree([""], {"": fault}).get("", "")

    def sum_over_ranks(self, numbers: Sequence[float]) -> list[float]:
        local = torch.tensor([numbers], dtype=torch.float32, device=self._queue.device)
        sums: list[float] = self._collective.all_reduce(local).cpu().tolist()[0]
        return sums

    def log(self, message: str) -> None:
        if self._collective.plan.rank == 0:
            logger.info(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        if self._collective.plan.rank == 0:
            logger.warning(message)
