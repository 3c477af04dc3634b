"""What the descendants of Llama share: their config's keys, their tensors' names and their layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.attention import Attention, AttentionShape, Gated, Projections
from shardline.layers.embedding import embedding_and_head
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.mlp import Mlp
from shardline.layers.moe import USUAL_NAMES
from shardline.layers.norm import RmsNorm
from shardline.models.config import ACTIVATIONS, MAX_LAYERS, Config
from shardline.models.decoder import Decoder, MtpLayers, Residual, WithSideInput, in_turn
from shardline.weights.checkpoint import Checkpoint

IS_WINDOWED = {"full_attention": False, "sliding_attention": True}
# Multimodal checkpoints keep their text model under these. Some versions of transformers saved the first.
TEXT_ROOTS = (
    "model." + 3 * "language_model.",
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
)


class Stack:
    """Making one reads the common keys. `decoder` ends the reading of keys, and asks for the tensors."""

    def __init__(self, config: Config, checkpoint: Checkpoint, norm_offset: float = 0.0) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self._norm_offset = norm_offset
        self.hidden = config.count("hidden_size")
        self.inner = config.count("intermediate_size")
        self.heads = config.count("num_attention_heads")
        self.layers = config.count("num_hidden_layers", maximum=MAX_LAYERS)
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", max(1, self.hidden // self.heads), maximum=1 << 16)
        if not config.problems and self.heads % self.kv_heads:
            config.refuse("num_key_value_heads", f"a divisor of `num_attention_heads` ({self.heads})")
        self.vocabulary = config.count("vocab_size")
        self._tied = config.flag("tie_word_embeddings", False)
        self._context = config.count("max_position_embeddings", 2048)
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.root = _find_root(checkpoint)
        self.activation = config.choice("hidden_act", "silu", ACTIVATIONS)
        self.attention_stored_as = StoredAs(bias=config.flag("attention_bias", False))
        self._mlp_stored_as = StoredAs(bias=config.flag("mlp_bias", False))

    def windows(
        self, window: int | None, usually: Callable[[int], bool] = lambda _: True
    ) -> list[int | None]:
        """Gives each layer's sliding window.

        `layer_types` says which layers have one, or else `usually` does.
        """
        usual = ["sliding_attention" if usually(index) else "full_attention" for index in range(self.layers)]
        return [
            window if windowed else None
            for windowed in self.config.choices("layer_types", usual, IS_WINDOWED)
        ]

    def norm(self, module: str, size: int | None = None) -> RmsNorm:
        return RmsNorm(self.checkpoint, module, size or self.hidden, self.epsilon, self._norm_offset)

    def attention(
        self,
        at: str,
        fused: bool = False,
        normed_heads: bool = False,
        gated: bool = False,
        name: str = "self_attn",
        output: str = "o_proj",
        **options: Any,
    ) -> Attention:
        """The options are `Attention`'s."""
        at = f"{at}.{name}"
        modules = (f"{at}.q_proj", f"{at}.k_proj", f"{at}.v_proj")
        qkv: Projections = modules
        if fused:
            qkv = f"{at}.qkv_proj"
        elif gated:
            qkv = Gated(modules)
        if normed_heads:
            options["head_norms"] = tuple(self.norm(f"{at}.{role}_norm", self.head_dim) for role in "qk")
        shape = AttentionShape(self.hidden, self.heads, self.kv_heads, self.head_dim)
        return Attention(self.checkpoint, qkv, f"{at}.{output}", shape, self.attention_stored_as, **options)

    def mlp(self, at: str, inner: int | None = None, names: Sequence[str] = USUAL_NAMES) -> Mlp:
        """The last of the `names` is the down projection. One that is given twice is fused."""
        *ups, down = (f"{at}.{name}" for name in names)
        sizes = (self.hidden, inner or self.inner)
        return Mlp(self.checkpoint, ups, down, *sizes, self.activation, self._mlp_stored_as)

    def pre_norm_layer(self, at: str, attention: Layer, mlp: Layer) -> list[Residual]:
        return [
            Residual(self.norm(f"{at}.input_layernorm"), attention),
            Residual(self.norm(f"{at}.post_attention_layernorm"), mlp),
        ]

    def mtp(
        self, at: str, names: Sequence[str], decoder_layer: Callable[[], Sequence[Layer]]
    ) -> Callable[[], MtpLayers] | None:
        """`names` are those of its two first norms, its projection and its last norm. Exports may drop it."""
        embedding_norm, hidden_norm, projection, last_norm = (f"{at}.{name}" for name in names)
        if f"{hidden_norm}.weight" not in self.checkpoint.tensor_index.tensors:
            return None

        def read() -> MtpLayers:
            of_embedding, of_state = self.norm(embedding_norm), self.norm(hidden_norm)
            project = ColumnParallelLinear.whole(
                self.checkpoint, projection, self.hidden, 2 * self.hidden, StoredAs()
            )

            def join(ops: Ops, embedded: Value, state: Value) -> Value:
                return project(ops, ops.concatenate([of_embedding(ops, embedded), of_state(ops, state)]))

            return MtpLayers(self.hidden, join, in_turn(*decoder_layer(), self.norm(last_norm)))

        return read

    def decoder(
        self,
        decoder_layer: Callable[[int, str], Sequence[Layer | WithSideInput]],
        embedding: str = "embed_tokens",
        head: str = "",
        finish: Callable[[], Sequence[Layer]] | None = None,
        **changes: Any,
    ) -> Decoder:
        """`decoder_layer` is given a layer's number and its tensors' prefix.

        `finish` replaces the last norm.
        """
        self.config.finish()
        root = self.root
        head = head or ("language_model.lm_head" if root.startswith("language_model.") else "lm_head")
        layers = [
            layer for index in range(self.layers) for layer in decoder_layer(index, f"{root}layers.{index}")
        ]
        tokens, logits = embedding_and_head(
            self.checkpoint, f"{root}{embedding}", head, self.vocabulary, self.hidden, self._tied
        )
        last = finish() if finish else [self.norm(f"{root}norm")]
        return replace(Decoder(tokens, layers, last, logits, self._context), **changes)


def _find_root(checkpoint: Checkpoint) -> str:
    """What lies outside the text model, such as a vision tower, is never read."""
    names = checkpoint.tensor_index.tensors
    root = next((root for root in TEXT_ROOTS if names and checkpoint.prefix(root)), None)
    if root:
        checkpoint.tensor_index.excuse(
            name for name in names if not name.startswith(root) and "lm_head" not in name
        )
    # Qwen2-VL keeps its text model in the usual place.
    # The tensors for multi-token prediction are read only to draft tokens, which changes no answer.
    checkpoint.excuse_under("visual.", "mtp.", "model.mtp.")
    return root or checkpoint.prefix("model.")
