"""Checkpoints as trainers leave them: wrapped, with adapters and stray tensors, and in subfolders."""

import json
import os
import shutil
import stat

import pytest
import torch
import transformers
from in_process import PROMPT, assert_close, logits_of, problems_of
from safetensors.torch import load_file, save_file
from test_quantizer import quantize, quick  # noqa: F401
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tiny_models
from shardline.probe.findings import examine
from shardline.proto import control_pb2 as control
from shardline.quantize.job import Refused
from tiny_models import Reference, edit_json, edit_tensors

WEIGHTS, INDEX, NORM = "model.safetensors", "model.safetensors.index.json", "model.norm.weight"
V_PROJ = "model.layers.0.self_attn.v_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tiny_models.llama(tmp_path_factory.mktemp("original"))
    return folder, logits_of(folder)


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def rename(model, change):
    edit_tensors(model / WEIGHTS, lambda all: all.update({change(name): all.pop(name) for name in list(all)}))


def add_raw_tensor(model, name, dtype, shape, size):
    content = (model / WEIGHTS).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    end = len(content) - start
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
    header = json.dumps(json.loads(content[8:start]) | {name: entry}).encode()
    (model / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + content[start:] + b"\1" * size)


def check(model, **settings):
    """The messages of `shardline check`."""
    usual = {"device": "cpu", "cores": 1, "max_sequences": 1, "cuda_memory_fraction": 1}
    settings = control.Settings(model=control.ModelSource(model_id=str(model)), **usual, **settings)
    return [problem.message for problem in examine(settings, 0).problems]


def test_the_names_that_torchs_own_wrappers_leave(model, original, warnings):
    inner = transformers.AutoModelForCausalLM.from_pretrained(model)
    inner.model.layers[0] = checkpoint_wrapper(inner.model.layers[0])
    inner.model.layers[1].mlp = torch.nn.DataParallel(inner.model.layers[1].mlp)
    tensors = {name: each.detach() for name, each in torch.nn.DataParallel(inner).named_parameters()}
    save_file(tensors, model / WEIGHTS)
    assert "module.model.layers.0._checkpoint_wrapped_module.mlp.up_proj.weight" in tensors
    assert torch.equal(logits_of(model), original[1])
    assert not warnings


@pytest.mark.parametrize(
    ("prefix", "in_layer", "in_projection"),
    [
        ("_orig_mod.module.", "_orig_mod.", ""),
        ("_fsdp_wrapped_module.", "_fsdp_wrapped_module._checkpoint_wrapped_module.", ""),
        ("module.base_model.model.", "", "base_layer."),
        ("_forward_module.model.", "", ""),
        ("model.base_model.model.", "", "base_layer."),
        ("pretrained_model.base_model.model._orig_mod.", "_orig_module._fpw_module.", "base_layer."),
    ],
)
def test_wrappers_at_any_depth(model, original, warnings, prefix, in_layer, in_projection):
    rename(
        model,
        lambda name: (
            prefix + name.replace(".1.", f".1.{in_layer}").replace("_proj.", f"_proj.{in_projection}")
        ),
    )
    assert torch.equal(logits_of(model), original[1])
    assert not check(model)
    assert not warnings


def test_a_learnt_prompt_is_an_adapter_too(model):
    rename(model, lambda name: f"base_model.{name}")
    add_raw_tensor(model, "prompt_encoder.default.embedding.weight", "F32", [1, 54], 216)
    assert "prompt_encoder" in check(model)[0]
    assert not check(model, model_options={"ignore_adapter": True})


def test_two_tensors_for_one_name_are_refused(model):
    edit_tensors(model / WEIGHTS, lambda all: all.update({f"module.{NORM}": all[NORM] + 1}))
    assert "both stand for" in problems_of(model)[NORM].message


def test_a_lost_file_of_wrapped_tensors_is_the_only_problem(model):
    rename(model, lambda name: f"_orig_mod.{name}")
    tensors = load_file(model / WEIGHTS)
    (model / WEIGHTS).unlink()
    weight_map = dict.fromkeys(tensors, "a.safetensors") | {f"_orig_mod.{NORM}": "b.safetensors"}
    del tensors[f"_orig_mod.{NORM}"]
    save_file(tensors, model / "a.safetensors")
    (model / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert list(problems_of(model)) == ["b.safetensors"]


TYPES = {"U64": 64, "C64": 64, "F8_E4M3FNUZ": 8, "F4": 4, "F6_E2M3": 6, "OF_TOMORROW": 3}


def test_a_tensor_of_any_type_may_lie_unused(model, original, tmp_path, warnings):
    for dtype, bits in TYPES.items():
        add_raw_tensor(model, f"trainer.{dtype}", dtype, [2, 4], bits)
    assert torch.equal(logits_of(model), original[1])
    assert f"{len(TYPES)} tensors of the checkpoint are not used" in warnings[0]
    assert quantize(model, tmp_path / "out", method="rtn")["complete"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", [NORM, f"{V_PROJ}.weight", f"{V_PROJ}.bias", f"{V_PROJ}.weight_scale"])
def test_a_tensor_of_such_a_type_is_refused_where_it_counts(model, dtype, name):
    edit_tensors(model / WEIGHTS, lambda all: all.pop(name, None))
    add_raw_tensor(model, name, dtype, [8], TYPES[dtype])
    assert name in problems_of(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_may_hold_unused_tensors_of_any_type(model, original, zipped):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / WEIGHTS).items()}
    tensors |= {"freqs_cis": torch.ones(4, dtype=torch.complex64), "seed": torch.ones(1, dtype=torch.uint64)}
    torch.save(
        {"model_state_dict": tensors}, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    (model / WEIGHTS).unlink()
    assert torch.equal(logits_of(model), original[1])


def move_into_subfolders(model, index):
    """Both files have the same name."""
    tensors, weight_map = load_file(model / WEIGHTS), {}
    for number, subfolder in enumerate(["a", "b/c"]):
        (model / subfolder).mkdir(parents=True)
        names = list(tensors)[number::2]
        save_file({name: tensors[name] for name in names}, model / subfolder / WEIGHTS, {"format": "pt"})
        weight_map |= dict.fromkeys(names, f"{subfolder}/{WEIGHTS}")
    (model / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def test_an_index_may_name_subfolders(model, original, warnings):
    move_into_subfolders(model, INDEX)
    (model / WEIGHTS).unlink()
    assert torch.equal(logits_of(model), original[1])
    assert not warnings


@pytest.mark.parametrize("name", ["../out.safetensors", "a/../../out.safetensors", "{outside}", "", "\0", 7])
def test_no_file_outside_the_folder_is_read(model, tmp_path, name):
    outside = (model / WEIGHTS).rename(tmp_path / "out.safetensors")
    name = name.format(outside=outside) if isinstance(name, str) else name
    (model / INDEX).write_text(json.dumps({"weight_map": {NORM: name}}))
    assert "no file in its folder" in problems_of(model)[INDEX].message
    edit_json(model / "config.json", transformers_weights=name)
    assert "inside the model's folder" in problems_of(model)["transformers_weights"].message


@pytest.mark.parametrize("name", ["ema.safetensors", "a/ema.safetensors.index.json"])
def test_the_config_chooses_the_weights_as_in_transformers(model, original, tmp_path, name):
    if name.endswith(".json"):
        move_into_subfolders(model, name)
    else:
        shutil.copy(model / WEIGHTS, model / name)
    edit_tensors(model / WEIGHTS, lambda all: all[NORM].neg_())
    edit_json(model / "config.json", transformers_weights=name)
    assert torch.equal(logits_of(model), original[1])
    assert_close(original[1], Reference(model).distributions(PROMPT))
    quantize(model, tmp_path / "out", method="rtn", bits=8)
    assert_close(logits_of(tmp_path / "out"), original[1], tolerance=0.5)


def test_the_config_chooses_among_weights_that_lie_elsewhere(model, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (model / WEIGHTS).rename(elsewhere / WEIGHTS)
    edit_json(model / "config.json", transformers_weights="ema.safetensors")
    (message,) = check(model, weights_folder=str(elsewhere))
    assert "`ema.safetensors` is missing" in message and "`transformers_weights`" in message


@pytest.mark.parametrize(
    "stray", [None, "lora_A.default.weight", "hada_w1_a.default", "modules_to_save.default.weight"]
)
def test_an_adapter_with_the_weights_is_refused_until_a_flag_settles_it(model, original, tmp_path, stray):
    if stray:
        base = "original_module" if stray.startswith("modules_to_save") else "base_layer"
        edit_tensors(model / WEIGHTS, lambda all: all.update({f"{V_PROJ}.{stray}": torch.ones(4, 54)}))
        rename(model, lambda name: "base_model.model." + name.replace("v_proj.w", f"v_proj.{base}.w"))
    else:
        (model / "adapter_config.json").write_text("{}")
        save_file({"lora": torch.ones(1)}, model / "adapter_model.safetensors")
    (message,) = check(model)
    assert (stray or "adapter_config.json") in message and "`--ignore-adapter`" in message
    assert not check(model, model_options={"ignore_adapter": True})
    assert torch.equal(logits_of(model), original[1])
    with pytest.raises(Refused):
        quantize(model, tmp_path / "out", method="rtn")
    quantize(model, tmp_path / "out", method="rtn", model_options={"ignore_adapter": True})
    assert not check(tmp_path / "out")


def test_a_folder_with_only_an_adapter_says_so_whatever_the_flags(model):
    (model / WEIGHTS).rename(model / "adapter_model.safetensors")
    (model / "config.json").unlink()
    (model / "adapter_config.json").write_text('{"base_model_name_or_path": "a/b"}')
    for ignore_adapter in (False, True):
        assert (
            "only an adapter for `a/b`" in check(model, model_options={"ignore_adapter": ignore_adapter})[0]
        )


def test_quantize_copies_the_models_own_files_and_no_other(model, tmp_path):
    own = {
        "LICENSE": "",
        "LICENSE-2.0.txt": "",
        "MODEL_LICENSE": "",
        "USE_POLICY.md": "",
        "README.md": "---\nlicense: mit\n---",
        "preprocessor_config.json": '{"auto_map": {"AutoImageProcessor": "org/repo--pictures.Processor"}}',
        "pictures.py": "",
        "network.py": "from .layers import attention\nfrom . import rotary\nimport train",
        "rotary.py": "",
        "layers/__init__.py": "",
        "layers/attention.py": "from ..masks import causal\nfrom ...outside import secret",
        "masks.py": "",
        "tokenization_mine.py": "VOCAB_FILES_NAMES = {'vocab_file': 'words.dat', 'other': '../outside.py'}",
        "words.dat": "",
    }
    others = "customer_chats.jsonl notes.md train.py trainer_state.json license_keys.csv id_rsa .env"
    others += " layers/unused.py checkpoint-5/tokenizer.json checkpoint-5/modeling_x.py ../outside.py"
    before = {path.name for path in model.iterdir()} - {WEIGHTS}
    for name, content in (own | dict.fromkeys(others.split(), "")).items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(content)
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "network.Model"})
    quantize(model, out := tmp_path / "out", method="rtn")
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    written = {INDEX, "quantize_config.json", "shardline_quantize.json"}
    assert {name for name in found if not name.endswith(".safetensors")} == before | own.keys() | written


def test_quantize_widens_no_permission(model, tmp_path):
    modes = {".": 0o750, WEIGHTS: 0o640, "config.json": 0o604, "tokenizer.json": 0o600}
    modes |= {"generation_config.json": 0o666, "tokenizer_config.json": 0o444}
    for name, mode in modes.items():
        (model / name).chmod(mode)
    umask = os.umask(0o022)
    try:
        quantize(model, out := tmp_path / "out", method="rtn")
    finally:
        os.umask(umask)
    del modes[WEIGHTS]
    modes |= {"generation_config.json": 0o644, "model-00001-of-00003.safetensors": 0o640, INDEX: 0o640}
    assert {name: stat.S_IMODE((out / name).stat().st_mode) for name in modes} == modes
