"""Clients of `shardline.v1.Inference`, the service on `--grpc-port`. Importing them imports no torch."""

import json
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NotRequired, Self, TypedDict, Unpack

import grpc

from shardline.proto import inference_pb2 as protocol
from shardline.proto.inference_pb2 import FinishReason, GenerateResponse, InfoResponse, TokenizeResponse
from shardline.proto.inference_pb2_grpc import InferenceStub

__all__ = [
    "AsyncClient",
    "Client",
    "FinishReason",
    "GenerateResponse",
    "InfoResponse",
    "Message",
    "Options",
    "Prompt",
    "ShardlineError",
    "TokenizeResponse",
]

# A long answer with log-probabilities can pass gRPC's 4 MB.
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1),)


class Message(TypedDict):
    role: str
    content: str
    # The bytes of PNG, JPEG, WebP or GIF files, which come before the text.
    images: NotRequired[Sequence[bytes]]


# A text to continue, the same as token ids, or a conversation to answer.
Prompt = str | Sequence[int] | Sequence[Message]


class Options(TypedDict, total=False):
    """`GenerateRequest` in `proto/inference.proto` explains each."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    seed: int
    stop: str | Sequence[str]
    ignore_eos: bool
    logprobs: bool
    top_logprobs: int
    json_schema: str | Mapping[str, Any]
    regex: str
    cache_salt: str
    model: str


class ShardlineError(Exception):
    """A call that was refused, failed or timed out."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class _Calls:
    def __init__(self, channel: grpc.Channel | grpc.aio.Channel, api_key: str | None) -> None:
        self._stub = InferenceStub(channel)
        self._metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()

    @contextmanager
    def _call(self, name: str, request: object, timeout: float | None) -> Iterator[Any]:
        try:
            yield getattr(self._stub, name)(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise ShardlineError(error.code(), error.details() or "") from error


class Client(_Calls):
    """`target` reads like `127.0.0.1:50051`. A `timeout` is in seconds, and covers a whole stream."""

    def __init__(
        self, target: str, api_key: str | None = None, credentials: grpc.ChannelCredentials | None = None
    ) -> None:
        self._channel = (
            grpc.secure_channel(target, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.insecure_channel(target, CHANNEL_OPTIONS)
        )
        super().__init__(self._channel, api_key)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        with self._call("Generate", _request(prompt, options), timeout) as call:
            response: GenerateResponse = call
            return response

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[GenerateResponse, None, None]:
        """One response for each token. Closing the generator cancels the answer."""
        with self._call("GenerateStream", _request(prompt, options), timeout) as call:
            try:
                yield from call
            finally:
                call.cancel()

    def tokenize(
        self, text: str, *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> TokenizeResponse:
        request = protocol.TokenizeRequest(text=text, skip_special_tokens=skip_special_tokens)
        with self._call("Tokenize", request, timeout) as call:
            response: TokenizeResponse = call
            return response

    def info(self, *, timeout: float | None = None) -> InfoResponse:
        with self._call("Info", protocol.InfoRequest(), timeout) as call:
            response: InfoResponse = call
            return response

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Calls):
    """Like `Client`. Make it inside the event loop that will use it. Cancelling a task cancels its call."""

    def __init__(
        self, target: str, api_key: str | None = None, credentials: grpc.ChannelCredentials | None = None
    ) -> None:
        self._channel = (
            grpc.aio.secure_channel(target, credentials, CHANNEL_OPTIONS)
            if credentials
            else grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        )
        super().__init__(self._channel, api_key)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> GenerateResponse:
        with self._call("Generate", _request(prompt, options), timeout) as call:
            response: GenerateResponse = await call
            return response

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[GenerateResponse, None]:
        with self._call("GenerateStream", _request(prompt, options), timeout) as call:
            try:
                async for response in call:
                    yield response
            finally:
                call.cancel()

    async def tokenize(
        self, text: str, *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> TokenizeResponse:
        request = protocol.TokenizeRequest(text=text, skip_special_tokens=skip_special_tokens)
        with self._call("Tokenize", request, timeout) as call:
            response: TokenizeResponse = await call
            return response

    async def info(self, *, timeout: float | None = None) -> InfoResponse:
        with self._call("Info", protocol.InfoRequest(), timeout) as call:
            response: InfoResponse = await call
            return response

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _request(prompt: Prompt, options: Options) -> protocol.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    if "json_schema" in fields and "regex" in fields:
        raise ValueError("give `json_schema` or `regex`, not both")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(fields.get("json_schema"), Mapping):
        fields["json_schema"] = json.dumps(dict(fields["json_schema"]))
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    else:
        fields["messages" if any(isinstance(item, Mapping) for item in prompt) else "prompt_ids"] = prompt
    return protocol.GenerateRequest(**fields)
