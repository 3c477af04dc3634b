"""Tiny vision models, seeded pictures, and transformers with its own processors as the reference."""

import base64
import io
import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps

from families import BASE, OURS, rope
from tiny_models import END, Reference, save, tokenizer_of

FIRST_ADDED = END + 1
ENCODER = {"hidden_size": 24, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 3}
QWEN = {"depth": 3, "hidden_size": 24, "intermediate_size": 19, "num_heads": 3, "out_hidden_size": 60}
QWEN3 = QWEN | {"patch_size": 4, "num_position_embeddings": 25}
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2560}}
GEMMA_TOKENS = {"image_token_id": "<image_soft_token>", "boi_token_id": "<boi>", "eoi_token_id": "<eoi>"}
GEMMA4 = ENCODER | {"num_key_value_heads": 3, "head_dim": 8, "position_embedding_size": 700, "patch_size": 2}
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


def mrope(*sections, **more):
    return rope("default", mrope_section=list(sections), **more)


def qwen(text, vision, processor, text_changes=None):
    return {
        "text": text,
        "text_changes": text_changes or {},
        "config": {"vision_config": vision},
        "tokens": QWEN_TOKENS,
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "pixels": ("Qwen2VLImageProcessorPil", QWEN_PIXELS),
        "processor": (processor, {}),
    }


def gemma4(vision, **text_changes):
    return {
        "type": "gemma4",
        "text": "gemma4",
        "text_changes": text_changes,
        "config": {"vision_config": vision},
        "tokens": GEMMA_TOKENS,
        "marker": "<image_soft_token>",
        "pixels": ("Gemma4ImageProcessorPil", {"patch_size": 2, "max_soft_tokens": 70}),
        "processor": ("Gemma4Processor", {"feature_extractor": None, "video_processor": None}),
    }


QWEN3_TEXT = {"head_dim": 12} | mrope(2, 2, 2, mrope_interleaved=True)
FAMILIES = {
    "idefics3": {
        "text": "llama-yarn",
        "config": {"vision_config": ENCODER | {"image_size": 16, "patch_size": 4}, "scale_factor": 2},
        "tokens": {"image_token_id": "<image>"},
        "more_tokens": ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *TILES],
        "marker": "<image>",
        "pixels": (
            "Idefics3ImageProcessorPil",
            {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        ),
        "processor": ("Idefics3Processor", {"image_seq_len": 4}),
    },
    "qwen2_5_vl": qwen(
        "qwen2",
        QWEN | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
        {"model_type": "qwen2_5_vl_text"} | mrope(1, 1, 1),
    ),
    "qwen3_vl": qwen(
        "qwen3",
        QWEN3 | {"deepstack_visual_indexes": [0, 1]},
        "Qwen3VLProcessor",
        QWEN3_TEXT | {"model_type": "qwen3_vl_text"},
    ),
    "qwen3_vl_moe": qwen(
        "qwen3_moe-normed",
        QWEN3 | {"deepstack_visual_indexes": [1]},
        "Qwen3VLProcessor",
        QWEN3_TEXT | {"model_type": "qwen3_vl_moe_text"},
    ),
    "qwen3_5": qwen(
        "qwen3_5", QWEN3, "Qwen3VLProcessor", {"head_dim": 24} | mrope(3, 2, 1, partial_rotary_factor=0.5)
    ),
    "gemma3": {
        "text": "gemma3",
        # The wrapper leaves the cap out.
        "text_changes": {"final_logit_softcapping": None},
        "config": {"vision_config": ENCODER | {"image_size": 40, "patch_size": 4}, "mm_tokens_per_image": 25},
        "tokens": {key.replace("_id", "_index"): token for key, token in GEMMA_TOKENS.items()},
        "marker": "<boi>",
        "pixels": ("Gemma3ImageProcessorPil", {"size": {"height": 40, "width": 40}}),
        "processor": ("Gemma3Processor", {"image_seq_length": 25}),
    },
    "gemma4": gemma4(GEMMA4 | {"use_clipped_linears": True}),
    "gemma4-two-way": gemma4(GEMMA4 | {"standardize": True}, use_bidirectional_attention="vision"),
    "gemma4_unified": gemma4(
        {"patch_size": 2, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 70},
        use_bidirectional_attention="vision",
        # In an image that is longer than the window, transformers' two masks for this model disagree.
        sliding_window=70,
    )
    | {"type": "gemma4_unified", "text": "gemma4-unified"},
    "mistral3": {
        "text": "mistral",
        "config": {
            "vision_config": ENCODER
            | {"model_type": "pixtral", "head_dim": 8, "patch_size": 4, "image_size": 48}
        },
        "tokens": {"image_token_index": "[IMG]"},
        "more_tokens": ["[IMG_BREAK]", "[IMG_END]"],
        "marker": "[IMG]",
        "pixels": ("PixtralImageProcessorPil", {"size": {"longest_edge": 48}, "patch_size": 4}),
        "processor": ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
    },
    "llava": {
        "text": "llama-yarn",
        "config": {
            "vision_config": ENCODER | {"model_type": "clip_vision_model", "image_size": 20, "patch_size": 4}
        },
        "tokens": {"image_token_index": "<image>"},
        "marker": "<image>",
        "pixels": ("CLIPImageProcessorPil", {"size": {"shortest_edge": 20}, "crop_size": 20}),
        "processor": (
            "LlavaProcessor",
            {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
    },
}
# Like most real ones, it takes parts only from the user.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] "
    "{% if message.content is string or message.role != 'user' %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)


def make(name, folder, dtype=torch.float32):
    family = FAMILIES[name]
    text_type, own = OURS[family["text"]]
    text = BASE | own | {"model_type": text_type, "vocab_size": 311, "max_position_embeddings": 1024}
    ids = {key: FIRST_ADDED + index for index, key in enumerate(family["tokens"])}
    values = family["config"] | ids | {"text_config": text | family.get("text_changes", {})}
    config = transformers.AutoConfig.for_model(family.get("type", name), **json.loads(json.dumps(values)))
    save(config, folder, dtype, "1GB", transformers.AutoModelForImageTextToText)
    tokenizer = tokenizer_of(folder)
    tokenizer.add_tokens([*family["tokens"].values(), *family.get("more_tokens", [])], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", family["marker"])
    tokenizer.save_pretrained(folder)
    kind, settings = family["pixels"]
    getattr(transformers, kind)(**settings).save_pretrained(folder)
    return folder


def tiny_processor(name, folder):
    family, tokenizer = FAMILIES[name], tokenizer_of(folder)
    if name.startswith("gemma"):
        for role, token in zip(("image", "boi", "eoi"), GEMMA_TOKENS.values(), strict=True):
            tokenizer.__dict__ |= {f"{role}_token": token, f"{role}_token_id": tokenizer.vocab[token]}
        tokenizer.__dict__ |= {f"{role}_token": f"<{role}>" for role in ("audio", "boa", "eoa")}
    pixels = getattr(transformers, family["pixels"][0]).from_pretrained(folder)
    kind, settings = family["processor"]
    if name == "gemma4_unified":
        pixels.__class__ = MergedPatches
    if name == "mistral3":
        kind = _pixtral_processor()
    # The processors of videos and sound need packages that no image does.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return (getattr(transformers, kind) if type(kind) is str else kind)(
            image_processor=pixels, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **settings
        )


def _pixtral_processor():
    """It imports one function from a module that needs torchvision, and Pillow's module has the same."""
    pillows = import_module("transformers.models.pixtral.image_processing_pil_pixtral")
    with mock.patch.dict(sys.modules, {"transformers.models.pixtral.image_processing_pixtral": pillows}):
        return import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor


class MergedPatches(transformers.Gemma4ImageProcessorPil):
    """Gemma 4's unified processor needs torchvision. This is the usual one with a patch for each token."""

    def preprocess(self, images, **_):
        usual = transformers.Gemma4ImageProcessorPil(
            patch_size=3 * self.patch_size, pooling_kernel_size=1, max_soft_tokens=70
        )
        return usual(images, return_tensors="pt")


class VisionReference(Reference):
    def __init__(self, model, processor, dtype=torch.float32):
        super().__init__(model, dtype, transformers.AutoModelForImageTextToText)
        self.processor = processor

    def inputs(self, parts):
        """The prompt for a user's message, whose parts are texts and image files."""
        content = [
            {"type": "text", "text": each} if type(each) is str else {"type": "image"} for each in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        images = [as_it_looks(each) for each in parts if type(each) is bytes]
        inputs = self.processor(
            text=[text], images=[images], add_special_tokens=False, padding=False, return_tensors="pt"
        )
        return inputs.to(self.model.dtype)

    @torch.inference_mode()
    def answer(self, parts, count):
        """Gives the prompt's length, and the greedy answer's tokens and their log-probabilities."""
        inputs = self.inputs(parts)
        settings = transformers.GenerationConfig(
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=10**9,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        output = self.model.generate(**inputs, generation_config=settings)
        logprobs = torch.cat(output.logits).float().log_softmax(1).max(1).values
        return inputs["input_ids"].shape[1], output.sequences[0, -count:].tolist(), logprobs


def as_it_looks(file):
    """Upright, and on a white page."""
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def picture(width, height, format="PNG", mode="RGB", seed=0, **options):
    """The file of a picture with a few shapes on a noisy ground."""
    random = np.random.default_rng([seed, width, height])
    ground = random.integers(256, size=3) + random.integers(-20, 20, (height, width, 3))
    image = Image.fromarray(ground.clip(0, 255).astype(np.uint8)).convert("RGBA")
    draw = ImageDraw.Draw(image)
    for shape in (draw.ellipse, draw.rectangle, draw.ellipse):
        corners = np.sort(random.random((2, 2)), axis=0) * (width, height)
        shape(corners.flatten().tolist(), fill=(*random.integers(256, size=3).tolist(), 128))
    image.convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(orientation):
    """The options with which a camera notes how it was held."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def user_message(parts):
    def part(each):
        if type(each) is str:
            return {"type": "text", "text": each}
        return {"type": "image_url", "image_url": {"url": data_url(each)}}

    return {"role": "user", "content": list(map(part, parts))}


def chat(parts, count, **fields):
    settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": True}
    return {"messages": [user_message(parts)], "max_tokens": count} | settings | fields


def logprobs_of(choice):
    return torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])


def assert_sees_as(server, reference, parts, count):
    reply = server.ok("/v1/chat/completions", chat(parts, count))
    prompt_tokens, ids, logprobs = reference.answer(parts, count)
    assert reply["usage"]["prompt_tokens"] == prompt_tokens
    assert reply["choices"][0]["token_ids"] == ids
    torch.testing.assert_close(logprobs_of(reply["choices"][0]), logprobs, atol=1e-3, rtol=0)


def photograph(name, size=None, format="JPEG", mode="RGB", **options):
    """One of the two that scikit-learn ships, `china` and `flower`, which have 640 by 427 pixels."""
    image = Image.open(Path(find_spec("sklearn").origin).parent / f"datasets/images/{name}.jpg")
    image.resize(size or image.size).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()
