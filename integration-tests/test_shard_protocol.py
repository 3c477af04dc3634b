"""The shards' gRPC service, seen from outside."""

from queue import SimpleQueue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import Server, injecting, model_flags, run
from shardline.proto import shard_pb2, shard_pb2_grpc

SERVICE = "shardline.shard.v1.Shard"


def test_a_prefix_is_held_before_any_shard_listens(llama, tmp_path):
    flags = ["--shard-uds-path", tmp_path / "s"]
    with Server(llama, *flags, env=injecting(load_waits_while=tmp_path), ready=False) as server:
        server.wait_for_phase("loading")
        assert run(*model_flags(llama, *flags)).last_line.endswith("/s` is in use by another server")


def test_each_rank_offers_the_service_on_its_socket(llama, tmp_path):
    with Server(llama, "--num-shard", 2, "--shard-uds-path", tmp_path / "s") as server:
        for rank in range(2):
            with grpc.insecure_channel(f"unix:{tmp_path}/s-{rank}") as channel:
                described = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(SERVICE)
                assert {"Prefill", "Decode"} <= {method.name for method in described.service[0].method}
                health = health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(service=SERVICE)
                )
                assert health.status == health_pb2.HealthCheckResponse.SERVING
                shard = shard_pb2_grpc.ShardStub(channel)
                assert shard.Info(shard_pb2.InfoRequest()).rank == rank
                with pytest.raises(grpc.RpcError, match="generation 9"):
                    list(shard.Decode(iter([shard_pb2.Step(generation=9, number=1)])))

        second = run(*model_flags(llama, "--shard-uds-path", tmp_path / "s"))
        assert second.last_line.endswith("s-0` is in use by another server")
        assert len(server.complete("Hello", 3)["token_ids"]) == 3
        assert server.status()["restarts"] == 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kernels", ["native", pytest.param("triton", marks=pytest.mark.slow)])
def test_masks_follow_their_step_and_a_stream_that_ends_leaves_no_step_waiting(llama, tmp_path, kernels):
    def send(number, **fields):
        for outbox in outboxes:
            outbox.put(shard_pb2.Step(generation=generation, number=number, **fields))

    def tokens():
        (first,), (second,) = (next(stream).outcomes for stream in streams)
        assert (first, first.error) == (second, "")
        return [token.id for token in first.tokens]

    flags = ["--shards-only", "--num-shard", 2, "--kernels", kernels, "--shard-uds-path", tmp_path / "s"]
    with (
        Server(llama, *flags),
        grpc.insecure_channel(f"unix:{tmp_path}/s-0") as one,
        grpc.insecure_channel(f"unix:{tmp_path}/s-1") as other,
    ):
        shards = [shard_pb2_grpc.ShardStub(channel) for channel in (one, other)]
        generation = shards[0].Info(shard_pb2.InfoRequest()).generation
        outboxes = [SimpleQueue() for _ in shards]
        streams = [
            shard.Prefill(iter(outbox.get, None)) for shard, outbox in zip(shards, outboxes, strict=True)
        ]
        admission = {"admission": {"tokens": [5, 6]}, "new_blocks": [{"ids": [0]}]}
        send(1, entries=[{"count": 2, "sample": True, "allowed": b"\x02", **admission}])
        send(2, entries=[{"start": 2, "count": 1, "sample": True, "mask_follows": True}])
        assert tokens() == [1]
        send(2, masks={"allowed": {0: b"\x08"}})
        assert tokens() == [3]

        send(3, entries=[{"start": 3, "count": 1, "sample": True, "mask_follows": True}])
        send(3, masks={})
        assert tokens() == []
        send(4, entries=[{"start": 4, "sample": True, "allowed": b"\x20"}])
        assert tokens() == [5]

        def drafts():
            first, second = (next(stream) for stream in streams)
            assert first == second and not first.outcomes
            return first.drafts[0].tokens

        send(5, entries=[{"start": 4, "count": 1, "sample": True, "allowed": b"\x02", "guesses": [1, 2, 3]}])
        assert drafts() == [1, 2, 3]
        # The launcher sends the next step this early if the request has been cancelled.
        send(6, entries=[{"start": 7, "count": 1, "sample": True, "mask_follows": True, "guesses": [1]}])
        send(5, draft_masks={"runs": {0: {"allowed": [b"\x04", b"\x08"]}}})
        assert tokens() == [1, 2, 3]

        assert drafts() == [1]
        for outbox in outboxes:
            outbox.put(None)
        assert tokens() == []
        with pytest.raises(grpc.RpcError, match="no step 5 of this stream waits for masks"):
            list(shards[0].Decode(iter([shard_pb2.Step(generation=generation, number=5, masks={})])))
