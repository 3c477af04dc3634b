"""The requests' share of RAM, from which the launcher reads, tokenizes and answers them."""

from dataclasses import dataclass

# This is enough to tokenize, to compile a usual grammar, and for some dozens of answers.
BASE_BYTES = 16 << 20
# These match the launcher's `api/connections.rs`. More connections than these get only spare memory.
CONNECTION_BYTES = 64 << 10
SPARE_CONNECTIONS = 64
MAX_ASSURED_CONNECTIONS = 1024
# These size the process that grammars are forked from, with its smallest tables.
GRAMMAR_PARENT_BYTES, GRAMMAR_TABLE_BYTES_PER_ID = 7 << 20, 180
# With this for each token of the context, a request that fills the context fits the share.
TOKEN_BYTES = 600
# Left to itself, the share grows to this where the budget allows.
MAX_DEFAULT_BYTES = 2 << 30


@dataclass(frozen=True)
class RequestShare:
    # This is `--max-request-memory`, or 0 on a host that takes no requests.
    given: int | None
    concurrent_requests: int
    vocabulary: int

    def needed_bytes(self, context: int) -> int:
        if self.given is not None:
            return self.given
        connections = min(self.concurrent_requests + SPARE_CONNECTIONS, MAX_ASSURED_CONNECTIONS)
        grammars = GRAMMAR_PARENT_BYTES + self.vocabulary * GRAMMAR_TABLE_BYTES_PER_ID
        return BASE_BYTES + grammars + connections * CONNECTION_BYTES + context * TOKEN_BYTES

    def spare_bytes(self, context: int, unused: int) -> int:
        """Gives what the share takes beyond its needs, of the `unused` bytes that the budget has left."""
        if self.given is not None:
            return 0
        return max(0, min(unused, MAX_DEFAULT_BYTES - self.needed_bytes(context)))
