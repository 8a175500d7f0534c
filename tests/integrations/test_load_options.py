"""What load_model passes on to transformers, the files that it takes, and the memory that it needs."""

import json
import shutil
import weakref

import pytest
import torch
from golden import DATA, edited_model, read, shard
from torch.utils._python_dispatch import TorchDispatchMode

import fp4tune

transformers = pytest.importorskip("transformers")
from tiny_models import IDS, tiny, write_checkpoint  # noqa: E402

NAME = "tiny_ct_w4a16"


@pytest.fixture(scope="module")
def wanted():
    return fp4tune.load_model(DATA / NAME)(IDS).logits


def test_options_reach_the_model_and_its_config():
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5, "torch_dtype": "float16", "device_map": "cpu"}
    model, report = fp4tune.load_model(DATA, subfolder=NAME, output_loading_info=True, **options)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    assert model.dtype == torch.float16 and not any(report.values())
    assert model.hf_quantizer.quantization_config.quant_method == "fp4tune"


def test_a_revision_is_taken_from_the_hubs_cache(tmp_path, wanted):
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, name in (("main", "a" * 40, "tiny_modelopt_nvfp4"), ("int4", "b" * 40, NAME)):
        shutil.copytree(DATA / name, repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    model = fp4tune.load_model("someone/tiny", revision="int4", cache_dir=tmp_path, local_files_only=True, token=False)
    assert torch.equal(model(IDS).logits, wanted) and model.name_or_path == "someone/tiny"


@pytest.mark.parametrize("files", ["renamed", "no index", "one file", "variant", "pickle"])
def test_files_that_transformers_would_not_find_by_itself(tmp_path, wanted, files):
    path, options = edited_model(tmp_path, NAME), {}
    (path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 7}))
    if files == "no index":
        (shard(path) / "model.safetensors.index.json").unlink()
    elif files == "pickle":
        torch.save(read(path / "model.safetensors")[0], path / "pytorch_model.bin")
        (path / "model.safetensors").unlink()
        with pytest.raises(ValueError, match="safetensors"):
            fp4tune.load_model(path)
        options = {"use_safetensors": False}
    else:
        file = (path / "model.safetensors").rename(path / "model.small.safetensors")
        if files != "renamed":
            shutil.copy(DATA / "tiny_modelopt_nvfp4/model.safetensors", path)
            path, options = (file, {}) if files == "one file" else (path, {"variant": "small"})
    model = fp4tune.load_model(path, **options)
    assert torch.equal(model(IDS).logits, wanted) and model.generation_config.max_new_tokens == 7


def test_a_checkpoints_own_code_runs_only_if_asked_for(tmp_path, monkeypatch, wanted):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    path = edited_model(tmp_path, NAME, model_type="own", auto_map=classes)
    (path / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        fp4tune.load_model(path)
    model = fp4tune.load_model(path, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel" and torch.equal(model(IDS).logits, wanted)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu")])
def test_loading_under_a_callers_modes(tmp_path, mode):
    folder, reference = write_checkpoint(tmp_path, tiny("qwen3_moe"), "int4")
    with mode():
        model = fp4tune.load_model(folder)
    with torch.no_grad():
        torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, rtol=0, atol=2e-4)


def test_a_device_map_counts_packed_bytes(tmp_path):
    pytest.importorskip("accelerate")
    folder, reference = write_checkpoint(tmp_path, tiny("mixtral", num_hidden_layers=4), "int4")
    room = sum(each.nbytes for each in reference.parameters()) // 3
    model = fp4tune.load_model(folder, device_map="sequential", max_memory={"cpu": room}, dtype=torch.float16)
    torch.testing.assert_close(model.float()(IDS).logits, reference(IDS).logits, rtol=0, atol=0.05)
    with pytest.raises(ValueError, match="must fit"):
        fp4tune.load_model(folder, device_map="sequential", max_memory={"cpu": room // 4})


class Place(str):
    """A device's name that is equal only to itself, so that accelerate takes two of them for two devices."""

    __eq__, __ne__, __hash__ = (lambda a, b: a is b), (lambda a, b: a is not b), object.__hash__


def test_a_model_spread_over_devices_keeps_its_hooks_and_its_fusing(tmp_path, device):
    pytest.importorskip("accelerate")
    folder, reference = write_checkpoint(tmp_path, tiny("llama", num_hidden_layers=2), "int4", "(_proj|lm_head)")
    first, second = (Place("cpu"), Place("cpu")) if device == "cpu" else (0, f"cuda:{torch.cuda.device_count() - 1}")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], first)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], second)
    model = fp4tune.load_model(folder, device_map=places, dtype=torch.float16, precompile_tokens=0)
    assert isinstance(model.lm_head, fp4tune.nn.Linear) and hasattr(model.lm_head, "_hf_hook")
    assert all(layer.mlp._fused_weights() for layer in model.model.layers)
    torch.testing.assert_close(model(IDS).logits.float().cpu(), reference(IDS).logits, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device": "meta"}, "CUDA device or the CPU"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"quantization_config": {}}, "leave that argument out"),
        ({"precompile_tokens": -1}, "precompile_tokens"),
        ({"variant": "other"}, "no model.other.safetensors"),
    ],
)
def test_bad_options(options, reason):
    with pytest.raises(ValueError, match=reason):
        fp4tune.load_model(DATA / NAME, **options)


class Memory(TorchDispatchMode):
    """Follows the bytes of the live tensors that operators have allocated."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            storage = result.untyped_storage()
            if storage.resizable() and (address := storage.data_ptr()) not in self.live:  # a mapped file is not
                self.live.add(address)
                self.now += storage.nbytes()
                self.peak = max(self.peak, self.now)
                weakref.finalize(storage, self.free, address, storage.nbytes())
        return result

    def free(self, address, nbytes):
        self.live.discard(address)
        self.now -= nbytes


@pytest.mark.parametrize(("kind", "writer"), [("llama", "gptq"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "openai")])
def test_the_peak_is_the_packed_model_and_at_most_one_layer(tmp_path, kind, writer):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"hidden_size": 512, "intermediate_size": 1024} if kind == "llama" else {}
    folder, _ = write_checkpoint(tmp_path, tiny(kind, **sizes), writer)
    with Memory() as memory:
        model = fp4tune.load_model(folder, dtype=torch.bfloat16)
    layer = sum(each.nbytes for each in model.model.layers[0].state_dict().values())
    assert 2 * layer <= memory.now <= 1.1 * sum(each.nbytes for each in model.state_dict().values())
    assert memory.peak <= memory.now + layer
