"""One shard: how it starts, and the gRPC service that it runs steps for."""
