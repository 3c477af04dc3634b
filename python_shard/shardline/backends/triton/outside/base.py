"""What the outside kernels for an op have in common."""

from typing import ClassVar

from shardline.backends.triton.card import Card
from shardline.backends.triton.node_kernels import TritonKernels
from shardline.backends.triton.store import Store
from shardline.graph.nodes import Node


class OutsideKernels(TritonKernels):
    """Takes over one op in large steps, and leaves all else to our kernels.

    Large steps are no CUDA graphs. So a call that is queued in one may read the step's spans on the host when
    it runs, and allocate. It must still never wait for the card.
    """

    # Its name in `/status`, and the op that it takes over.
    name: ClassVar[str]
    op: ClassVar[str]

    @staticmethod
    def is_available(card: Card) -> bool:
        """Tests for the features that it needs, of the card and of the installed libraries."""
        raise NotImplementedError

    @staticmethod
    def serves(node: Node, store: Store) -> bool:
        """Says whether it can compute this node of its op."""
        raise NotImplementedError

    def is_large(self, rows: int) -> bool:
        return rows > self.queue.card.max_graph_tokens
