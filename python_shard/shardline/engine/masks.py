"""Grammar masks that the caller works out while a step runs."""

from collections.abc import Mapping, Sequence


class Masks:
    """Those that follow one step, each by slot. This base class has none."""

    def for_next_tokens(self) -> Mapping[int, bytes]:
        """Waits for the masks of the entries with `mask_follows`. A late one is left out."""
        return {}

    def ask_after(self, drafts: Mapping[int, Sequence[int]]) -> None:
        """Tells the caller the draft tokens of the entries that have a mask, and does not wait."""

    def after_drafts(self) -> Mapping[int, Sequence[bytes]]:
        """Waits for the reply: the masks after each entry's first so many draft tokens."""
        return {}


NO_MASKS = Masks()
