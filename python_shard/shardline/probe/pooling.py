"""Tells the launcher and the shards what an embedding model or a reranker gives."""

import json

from shardline.models.pooling import FLAG_HINT, Pooling
from shardline.problems import Problem
from shardline.proto import control_pb2 as control

ANSWERS = ("yes", "no")


def describe(pooling: Pooling, width: int, findings: control.Findings) -> None:
    """`width` is that of the graph's result."""
    dimensions = width * len(pooling.modes)
    if pooling.reads_logits:
        answers = pooling.answer_ids or _answer_ids(findings.text)
        if max(answers) >= width:
            raise Problem(
                "config", "true_token_id", f"the reranker's answers are not among its {width} tokens"
            )
        findings.deployment.answer_ids.extend(answers)
        dimensions = 1
    for layer in pooling.layers:
        outputs, inputs = layer.weight.shape
        if inputs != dimensions:
            message = f"a dense layer takes {inputs} dimensions, and follows one that gives {dimensions}"
            raise Problem("tensor", layer.weight.name, message, FLAG_HINT)
        dimensions = outputs
    if pooling.message.reranks and dimensions != 1:
        raise Problem(
            "config", "model_type", f"this reranker gives {dimensions} scores, and only one can be served"
        )
    findings.pooling.CopyFrom(pooling.message)
    findings.pooling.dimensions = dimensions


def _answer_ids(text: control.TextFiles) -> list[int]:
    vocabulary = json.loads(text.tokenizer_json or "{}").get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict) or not all(type(vocabulary.get(word)) is int for word in ANSWERS):
        message = "`--pooling yes-no` needs `yes` and `no` to be one token each, and they are not"
        raise Problem("tokenizer", "--pooling", message)
    return [vocabulary[word] for word in ANSWERS]
