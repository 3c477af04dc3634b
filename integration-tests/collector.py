"""An OpenTelemetry collector that keeps what it is sent."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass
class Span:
    name: str
    service: str
    trace: str
    id: str
    parent: str
    attributes: dict
    nanoseconds: range
    error: str


def plain(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for batch in request.resource_spans:
            service = plain(batch.resource.attributes)["service.name"]
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
                time = range(span.start_time_unix_nano, span.end_time_unix_nano)
                self.spans.append(
                    Span(span.name, service, *ids, plain(span.attributes), time, span.status.message)
                )
        return trace_service_pb2.ExportTraceServiceResponse()

    def under(self, parent):
        return [span for span in self.spans if span.parent == parent]


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield collector, f"127.0.0.1:{port}"
    finally:
        server.stop(None)
