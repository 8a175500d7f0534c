"""Golden checkpoints, and edited copies of them."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

DATA = Path(__file__).parents[1] / "data"
LAYER = "model.layers.0.mlp.down_proj"


def read(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


def golden(name):
    return DATA / f"{name}_a.safetensors"


def expected(name):
    return read(golden(name))[0]["expected.weight"]


def _edit(tensors, changes, prefix=""):
    """A change is a tensor, a function of the old one, or None to remove it."""
    for name, change in changes.items():
        old = tensors.pop(prefix + name, None)
        if change is not None:
            tensors[prefix + name] = (change(old) if callable(change) else change).contiguous()


def edited_layer(folder, name, parts=None, weights=None, **settings):
    tensors, metadata = read(golden(name))
    _edit(tensors, parts or {}, f"{LAYER}.")
    config = (json.loads(metadata["quantization_config"]) or {}) | settings
    if weights:
        config["config_groups"]["group_0"]["weights"] |= weights
    save_file(tensors, path := folder / "layer.safetensors", metadata | {"quantization_config": json.dumps(config)})
    return path


def edited_model(folder, name, changes=None, **settings):
    path = shutil.copytree(DATA / name, folder / name)
    tensors, metadata = read(path / "model.safetensors")
    _edit(tensors, changes or {})
    save_file(tensors, path / "model.safetensors", metadata)
    (path / "config.json").write_text(json.dumps(json.loads((path / "config.json").read_text()) | settings))
    return path


def shard(path):
    """Deal a folder's tensors to two files, so that layers straddle them."""
    tensors, metadata = read(path / "model.safetensors")
    (path / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, path / file, metadata)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return path
