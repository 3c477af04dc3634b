"""The shards' gRPC service, seen from outside."""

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
