import json
import sys
import types

import pytest
import torch
from golden import DATA, LAYER, edited_layer, edited_model, expected, golden, read, shard
from safetensors.torch import save_file

import fp4tune
from fp4tune.checkpoints import layer
from fp4tune.checkpoints.checkpoint import Checkpoint
from fp4tune.checkpoints.plan import plan_checkpoint

READABLE = (
    *("modelopt_nvfp4", "modelopt_nvfp4_w4a16", "ct_nvfp4", "ct_nvfp4a16", "torchao_nvfp4_plain"),
    *("torchao_nvfp4_swizzled", "ct_int4_sym", "ct_int4_asym", "ct_int4_gidx", "awq_gemm", "gptq_v2_asym"),
    *("gptq_v1_sym", "gptq_v1_ragged", "gptq_v1_asym_actorder", "gptq_v1_zero_wrap", "ct_mxfp4"),
)


def values(path, config=None):
    return {name: weight.dequantize() for name, weight in fp4tune.read_weights(path, config).items()}


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=2**-22, atol=0)


@pytest.mark.parametrize("chunk", [1 << 24, 24 * 256])
@pytest.mark.parametrize("name", READABLE)
def test_a_golden_layer_reads_as_its_library_decodes_it(name, chunk, monkeypatch):
    monkeypatch.setattr(layer, "_CHUNK_ELEMENTS", chunk)
    assert_same(values(golden(name)), {LAYER: expected(name)})


@pytest.mark.gpu
@pytest.mark.parametrize("name", READABLE)
def test_a_golden_layer_converts_on_the_gpu(name):
    found = plan_checkpoint(Checkpoint(golden(name))).layers[LAYER]
    assert_same(found.load(torch.device("cuda")).dequantize().cpu(), expected(name))


@pytest.mark.parametrize("name", READABLE)
def test_a_modules_state_dict_is_a_checkpoint(name, tmp_path):
    module = fp4tune.nn.Linear(fp4tune.read_weights(golden(name))[LAYER])
    save_file(module.state_dict(prefix="layer."), tmp_path / "own.safetensors")
    assert_same(values(tmp_path / "own.safetensors"), {"layer": expected(name)})


def test_symmetric_gptq_carries_no_zero_points_or_permutation():
    state = fp4tune.read_weights(golden("gptq_v1_sym"))[LAYER].state_dict()
    assert set(state) == {"codes", "scales", "group_size"}


@pytest.mark.parametrize(("column", "is_lost"), [(0, True), (3, True), (6, True), (7, False)])
def test_zero_points_that_auto_gptq_overwrote_are_refused(tmp_path, column, is_lost):
    zeros = torch.full((2, 8, 8), 7)
    zeros[1, 2, column] = 0
    words = torch.zeros(2, 8, dtype=torch.int64)
    for index in range(8):  # as AutoGPTQ packs them: the sign bits of -1 cover the rest of the word
        words |= (zeros[..., index] - 1) << 4 * index
    path = edited_layer(tmp_path, "gptq_v1_zero_wrap", {"qzeros": words.int()})
    if is_lost:
        with pytest.raises(ValueError, match="AutoGPTQ overwrote"):
            values(path)
    else:
        assert torch.equal(fp4tune.read_weights(path)[LAYER].state_dict()["zero_points"], zeros.flatten(1).T.byte())


@pytest.mark.parametrize("size", [32, 96, 192, 256, 512, -1])
def test_other_group_sizes(tmp_path, size):
    tensors, _ = read(golden("ct_int4_sym"))
    levels = expected("ct_int4_sym") / tensors[f"{LAYER}.weight_scale"].float().repeat_interleave(128, 1)
    group = torch.arange(256) // (256 if size < 0 else size)
    scales = torch.rand(64, int(group[-1]) + 1, generator=torch.Generator().manual_seed(0)).half()
    scheme = {"strategy": "channel", "group_size": None} if size < 0 else {"group_size": size}
    path = edited_layer(tmp_path, "ct_int4_sym", {"weight_scale": scales}, scheme)
    assert_same(values(path)[LAYER], levels.round() * scales[:, group].float())


def test_settings_of_one_layer_outrank_the_general_ones(tmp_path):
    dynamic = {r"-:.*up_proj": {}, r"+:.*\.down_proj": {"bits": 4, "group_size": 128}}
    path = edited_layer(tmp_path, "gptq_v2_asym", bits=8, group_size=32, dynamic=dynamic)
    assert_same(values(path)[LAYER], expected("gptq_v2_asym"))
    groups = json.loads(read(golden("ct_int4_sym"))[1]["quantization_config"])["config_groups"]
    groups["group_0"]["targets"] = ["re:.*down_proj$"]
    groups = {"wide": {"targets": ["Linear"], "weights": {"num_bits": 8}}} | groups
    assert_same(values(edited_layer(tmp_path, "ct_int4_sym", config_groups=groups))[LAYER], expected("ct_int4_sym"))


@pytest.mark.parametrize(
    ("name", "file", "config"),
    [
        ("gptq_v1_sym", "quantize_config.json", {"bits": 4, "group_size": 128}),
        ("gptq_v2_asym", "quantize_config.json", {"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2"}),
        ("awq_gemm", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        ("awq_gemm", "config.json", {"quantization_config": {"quant_method": "AWQ", "bits": 4, "group_size": 128}}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_may_lie_beside_the_file_or_be_passed(tmp_path, name, file, config, encoding):
    save_file(read(golden(name))[0], path := tmp_path / "4bit.safetensors")
    with pytest.raises(ValueError, match=f"{LAYER}.*ambiguous"):
        values(path)
    assert_same(values(path, json.loads(read(golden(name))[1]["quantization_config"]))[LAYER], expected(name))
    (tmp_path / file).write_text(json.dumps(config), encoding)
    assert_same(values(path)[LAYER], expected(name))
    assert_same(values(tmp_path)[LAYER], expected(name))


ONES = torch.ones(256)


@pytest.mark.parametrize(
    ("name", "edits", "reason"),
    [
        ("torchao_int4_unpacked", {}, "IntxUnpackedToInt8Tensor"),
        ("ct_int4_sym", {"weights": {"num_bits": 8}}, "8-bit"),
        ("gptq_v1_sym", {"bits": 3}, "3-bit"),
        ("gptq_v1_sym", {"dynamic": {".*": {"bits": 2}}}, "2-bit"),
        ("gptq_v1_sym", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq_v1_sym", {"is_marlin_format": True}, "marlin"),
        ("gptq_v1_sym", {"parts": {"qweight": None, "B": torch.ones(16, 128).int()}}, "marlin"),
        ("ct_int4_sym", {"config_groups": {"a": {"targets": ["Linear"], "weights": {"type": "float"}}}}, "of float"),
        ("awq_gemm", {"version": "gemv"}, "gemv"),
        ("gptq_v2_asym", {"sym": True}, "zero points are not 8"),
        ("gptq_v2_asym", {"format": "gptq"}, "both"),
        ("gptq_v1_sym", {"quant_method": "awq"}, "shapes disagree"),
        ("awq_gemm", {"quant_method": "gptq"}, "shapes disagree"),
        ("gptq_v1_sym", {"quant_method": "other"}, "quant_method is other"),
        ("gptq_v1_sym", {"group_size": 64}, "shapes disagree"),
        ("gptq_v1_sym", {"group_size": "128"}, "group_size"),
        ("gptq_v1_sym", {"dynamic": [1]}, "malformed"),
        ("gptq_v1_sym", {"parts": {"g_idx": torch.zeros_like}}, "g_idx does not divide"),
        ("gptq_v1_asym_actorder", {"parts": {"g_idx": None}}, "g_idx is missing"),
        ("ct_int4_gidx", {"parts": {"weight_g_idx": None}}, "g_idx is missing"),
        ("ct_int4_asym", {"parts": {"weight_zero_point": None}}, "zero_point is missing"),
        ("ct_int4_sym", {"parts": {"weight_shape": torch.tensor([64, 128])}}, "shapes disagree"),
        ("ct_int4_sym", {"parts": {"weight_scale": torch.ones(64, 16)}, "weights": {"group_size": 16}}, "have 16"),
        ("ct_int4_sym", {"parts": {"weight_packed": None, "weight": torch.ones(64, 256)}}, "weight of F32"),
        ("ct_nvfp4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct_nvfp4", {"parts": {"weight_global_scale": None}}, "global_scale is missing"),
        ("ct_nvfp4", {"parts": {"weight_global_scale": torch.zeros(1)}}, "positive"),
        ("ct_nvfp4", {"parts": {"weight_packed": lambda codes: codes[None]}}, "experts"),
        ("modelopt_nvfp4", {"parts": {"weight_scale": lambda scales: scales[:32]}}, "shapes disagree"),
        ("modelopt_nvfp4", {"parts": {"pre_quant_scale": ONES}}, "pre_quant_scale"),
        ("modelopt_nvfp4", {"parts": {"input_quantizer._pre_quant_scale": ONES}}, "pre_quant_scale"),
        ("modelopt_nvfp4", {"parts": {"svdquant_lora_a": ONES[None]}}, "svdquant_lora_a"),
        ("modelopt_nvfp4", {"parts": {"bias": ONES}}, "shapes disagree"),
        ("modelopt_nvfp4", {"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ("modelopt_nvfp4", {"parts": {"weight": lambda codes: codes.view(torch.float8_e4m3fn)}}, "F8_E4M3"),
        ("torchao_nvfp4_plain", {"parts": {"_weight_per_tensor_scale": None}}, "per_tensor_scale is missing"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_layer_and_reason(tmp_path, name, edits, reason):
    with pytest.raises(ValueError, match=rf"cannot read model\.layers\.0\.mlp\.\w+ of \S+: .*{reason}"):
        fp4tune.read_weights(edited_layer(tmp_path, name, **edits))


def test_torchao_without_its_metadata_is_refused(tmp_path):
    save_file(read(golden("torchao_nvfp4_swizzled"))[0], tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="swizzled"):
        values(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_shards(tmp_path, indexed):
    path = shard(edited_model(tmp_path, "tiny_ct_w4a16"))
    if not indexed:
        (path / "model.safetensors.index.json").unlink()
    whole = values(DATA / "tiny_ct_w4a16")
    assert len(whole) == 7
    assert_same(values(path), whole)
    (path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model-00002-of-00002\.safetensors is missing"):
        values(path)


def beside_old_shards(folder):
    """A folder with the shards of one model, and the single file of a newer one, whose scales are twice as large."""
    path = shard(edited_model(folder, "tiny_ct_w4a16"))
    newer = edited_model(folder / "new", "tiny_ct_w4a16", {f"{LAYER}.weight_scale": lambda scales: 2 * scales})
    (newer / "model.safetensors").rename(path / "model.safetensors")
    return path, values(DATA / "tiny_ct_w4a16")[LAYER]


def test_a_folder_with_two_models_is_refused(tmp_path):
    path, old = beside_old_shards(tmp_path)
    with pytest.raises(ValueError, match="holds two models"):
        values(path)
    assert_same(values(path / "model.safetensors")[LAYER], 2 * old)
    config = json.loads((path / "config.json").read_text())
    for chosen, factor in (("model.safetensors", 2), ("model.safetensors.index.json", 1)):
        (path / "config.json").write_text(json.dumps(config | {"transformers_weights": chosen}))
        assert_same(values(path)[LAYER], factor * old)


@pytest.mark.parametrize("lost", ["model.safetensors.index.json", "model-00001-of-00002.safetensors"])
def test_the_remains_of_old_shards_are_passed_over(tmp_path, lost):
    path, old = beside_old_shards(tmp_path)
    (path / lost).unlink()
    assert_same(values(path)[LAYER], 2 * old)


def test_an_id_with_two_models_gives_the_one_that_transformers_reads(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (remote, old), local = beside_old_shards(tmp_path), tmp_path / "local"
    local.mkdir()

    def snapshot_download(_, **patterns):
        for file in hub.utils.filter_repo_objects([each.name for each in remote.iterdir()], **patterns):
            (local / file).write_bytes((remote / file).read_bytes())
        return local

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    assert_same(values("someone/tiny")[LAYER], 2 * old)


def test_shards_whose_headers_disagree_are_refused(tmp_path):
    for size, file in zip((64, 128), shard(edited_model(tmp_path, "tiny_ct_w4a16")).glob("*.safetensors"), strict=True):
        save_file(read(file)[0], file, {"quantization_config": json.dumps({"group_size": size})})
    with pytest.raises(ValueError, match="not one model"):
        values(file.parent)


@pytest.mark.parametrize(
    ("file", "damage", "reason"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, damage, reason):
    path = edited_model(tmp_path, "tiny_ct_w4a16") / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{file} .*{reason}"):
        values(path.parent)


def test_pickles_and_16_bit_models_are_refused(tmp_path):
    torch.save({}, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(ValueError, match="safetensors"):
            values(path)
    save_file({"layer.weight": torch.ones(8, 16)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="no 4-bit layers"):
        values(tmp_path)


def test_an_id_fetches_only_json_and_safetensors_and_a_path_fetches_nothing(tmp_path, monkeypatch):
    path, asked = shard(edited_model(tmp_path, "tiny_ct_w4a16")), []

    def snapshot_download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return {"someone/tiny": path}[name]

    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(snapshot_download=snapshot_download))
    for missing in ("./model", "model", "folder/model.safetensors", ""):
        with pytest.raises(FileNotFoundError):
            values(missing)
    assert not asked and len(values("someone/tiny")) == 7
    assert {each.rpartition(".")[2] for each in asked} == {"json", "safetensors"}
    with pytest.raises(fp4tune.Fp4tuneError, match="someone/else is no folder"):
        values("someone/else")


def test_an_id_with_a_subfolder_and_a_stale_index_is_downloaded(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    remote, local = tmp_path / "remote", tmp_path / "local"
    index = edited_model(remote, "tiny_ct_w4a16") / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "model-00001-of-00001.safetensors"}}))
    edited_model(remote, "tiny_modelopt_nvfp4")

    def snapshot_download(name, *, revision, **patterns):
        assert (name, revision) == ("someone/tiny", "v2")
        names = [path.relative_to(remote).as_posix() for path in remote.glob("*/*")]
        for file in hub.utils.filter_repo_objects(names, **patterns):
            (local / file).parent.mkdir(parents=True, exist_ok=True)
            (local / file).write_bytes((remote / file).read_bytes())
        return local

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    checkpoint = Checkpoint("someone/tiny", revision="v2", subfolder="tiny_ct_w4a16")
    assert len(plan_checkpoint(checkpoint).layers) == 7 and [path.name for path in local.iterdir()] == ["tiny_ct_w4a16"]
