"""A tiny model's library is built, installed and called. Without a GPU, its launches go to a log."""

import ctypes
import shutil
import struct
import threading
from pathlib import Path

import fakes
import own_kernels
import pytest
import torch
import toy
import toy_epilogue
from exports import run, schedule_of
from libraries import PlainMatrix, cmake, export_library, needs_cmake

import fp4tune
from fp4tune.codegen.target import Target
from fp4tune.db.store import Store
from fp4tune.families import get_family
from fp4tune.runtime.choice import store_path
from fp4tune.user_kernels.kernel import read_kernel

pytestmark = needs_cmake
LOG = Path(__file__).parents[1] / "support" / "mock_cuda" / "launch_log.cpp"
PARTS = ("codes", "scales")
INVALID_VALUE, STREAM, WORKSPACE = 1, 0x5700, 0x7000_0000
CONSUMER = {
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.21)
project(engine C CXX)
find_package(fp4_kernels REQUIRED)
add_executable(engine engine.c)
target_link_libraries(engine PRIVATE fp4::kernels)
""",
    "engine.c": r"""#include <fp4_kernels.h>
#include <stdio.h>

int main(void) {
  size_t count, functions;
  const fp4_layer* layers = fp4_layers(&count);
  for (const fp4_layer* layer = layers; layer < layers + count; ++layer) {
    const fp4_function* f = layer->function;
    if (fp4_find_layer(layer->name) != layer || !f->linear + !f->swiglu + !f->moe != 2) return 1;
    printf("%s %s %d %s %d %d %s %zu\n", layer->name, f->name, (int)layer->call, layer->operand, (int)layer->first_row,
           (int)layer->rows, layer->act_order ? "True" : "False", f->moe ? f->down_bytes() : f->packed_bytes());
  }
  return fp4_find_layer("absent") || fp4_find_layer(NULL) || !fp4_functions(&functions) || functions != 4;
}
""",
}


class Logged(ctypes.Structure):
    _fields_ = (
        *(("image", ctypes.c_void_p), ("name", ctypes.c_char_p), ("stream", ctypes.c_void_p)),
        *(("geometry", ctypes.c_uint64 * 6), ("boxes", ctypes.c_uint64 * 4), ("operands", ctypes.c_ubyte * 256)),
    )


class Built:
    """The library of a model with a dense layer and an expert layer, in a folder with a space in its name."""

    def __init__(self, folder):
        tiny_models = pytest.importorskip("tiny_models")
        model = tiny_models.tiny("qwen3_moe", num_hidden_layers=2, mlp_only_layers=[0])
        self.folder, (self.checkpoint, _) = folder, tiny_models.write_checkpoint(folder, model, "mxfp4")
        source, store = folder / "my kernels", folder / "absent.db"
        options = ("--arch", "sm_90a", "--tokens", "1,128", "--db", store, "--with-weights")
        self.manifest = export_library(source, self.checkpoint, *options)
        self.build = cmake(source, folder / "my build", "-DCMAKE_BUILD_TYPE=None")  # unoptimized, to save time
        cache = (self.build / "CMakeCache.txt").read_text()
        include = Path(cache.partition("CUDAToolkit_BIN_DIR:PATH=")[2].splitlines()[0]).parent / "include"
        archive = ["-Wl,--whole-archive", self.build / "libfp4_kernels.a", "-Wl,--no-whole-archive"]
        run(["g++", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{include}", LOG, *archive, "-o", folder / "logged.so"])

    def loaded(self, folder):
        """A copy in which no kernel has been loaded yet."""
        return ctypes.CDLL(shutil.copy(self.folder / "logged.so", folder))


class Caller:
    """Calls a function with made-up addresses."""

    def __init__(self, library, manifest, name):
        self.library, self.name, self.described = library, name, manifest["functions"][name]
        self.family = get_family(self.described["family"])
        self.signature = self.family.signature(self.problem(1))
        self.pointers = [place << 24 for place in range(1, len(self.signature.inputs) + 2)]
        self.target = Target(manifest["gpu"], manifest["arch"], manifest["sms"])

    def problem(self, tokens):
        return self.family.problem({"m": tokens} | self.described["shape"], **self.described["variant"])

    def schedule(self, bucket):
        config = next(each["config"] for each in self.described["kernels"] if each["tokens"] == bucket)
        return schedule_of(self.problem(bucket), self.target, config)

    def number(self, name):
        return ctypes.c_int.in_dll(self.library, name)

    def __call__(self, tokens, pointers=None, workspace=WORKSPACE):
        """The result, and the launches."""
        self.number("launches").value = 0
        self.number("operand_bytes").value = struct.calcsize(self.signature.struct_format)
        numbers = (ctypes.c_int64(tokens), *(ctypes.c_float(7) for _ in self.signature.factors))
        addresses, last = map(ctypes.c_void_p, pointers or self.pointers), map(ctypes.c_void_p, (workspace, STREAM))
        result = getattr(self.library, self.name)(*addresses, *numbers, *last)
        log = (Logged * 64).in_dll(self.library, "logged")[: self.number("launches").value]
        return result, [Logged.from_buffer_copy(each) for each in log]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Built(tmp_path_factory.mktemp("library"))


@pytest.fixture
def residual_family(tmp_path, monkeypatch):
    return toy_epilogue.registered(tmp_path, monkeypatch)


def test_a_tiny_models_library(built, tmp_path):
    """One test, so that several pytest workers do not each build the library."""
    assert [each["family"] for each in built.manifest["functions"].values()] == ["linear", "linear", "swiglu", "moe"]
    library = built.loaded(tmp_path)
    callers = [Caller(library, built.manifest, name) for name in built.manifest["functions"]]
    check_loading(callers[0])
    for caller in callers:
        check_launches(caller)
        check_refusals(caller)
    assert library.fp4_load() == 0 and callers[0].number("loads").value == 2 * len(callers)
    sizes = check_packing(library, built)
    check_weights(library, built)
    check_installing(built, sizes, tmp_path)
    listed = run(["ctest", "--test-dir", built.build, "--show-only"]).stdout
    assert all(f": {name}\n" in listed for name in ("fp4_example", *built.manifest["functions"]))


def check_loading(caller):
    """A failure is returned and not remembered, and a new thread can make the first call."""
    caller.number("load_error").value = 209
    assert caller(100) == (209, []) and caller.library.fp4_load() == 209
    caller.number("load_error").value, results = 0, []
    (thread := threading.Thread(target=lambda: results.append(caller(100)[0]))).start()
    thread.join()
    assert results == [0] and caller(100)[0] == 0 and caller.number("loads").value == 1


def check_launches(caller):
    signature, images = caller.signature, {}
    operands = [each.name for each in (*signature.inputs, signature.output)]
    k, top = caller.described["shape"]["k"], caller.described["shape"].get("top", 0)
    row_bytes = {
        "x": 2 * k,
        "out": 2 * signature.integers["out_stride_m"],
        "topk_ids": 4 * top,
        "topk_weights": 4 * top,
    }
    for rounds in ([], [1], [2], [128], [128, 1], [128, 128, 44]):
        result, log = caller(sum(rounds))
        assert result == 0
        for place, tokens in enumerate(rounds):
            bucket, done = 1 if tokens == 1 else 128, sum(rounds[:place])
            pointers = [at + done * row_bytes.get(name, 0) for name, at in zip(operands, caller.pointers, strict=True)]
            numbers = (*(signature.integers | {"tokens": tokens}).values(), *[7] * len(signature.factors))
            for launch in caller.schedule(bucket).launches:
                got = log.pop(0)
                assert (got.name.decode(), got.stream) == (launch.function, STREAM)
                assert list(got.geometry) == [*launch.grid, launch.threads, launch.shared_bytes, launch.overlap]
                assert struct.unpack_from(signature.struct_format, got.operands) == (*pointers, WORKSPACE, *numbers)
                tma = launch.boxes
                assert list(got.boxes) == ([pointers[0], tokens, tma.columns, tma.box_rows] if tma else [0] * 4)
                assert images.setdefault(bucket, got.image) == got.image
        assert not log
    assert images[1] != images[128]
    size = getattr(caller.library, f"{caller.name}_workspace_bytes")
    size.restype, needs = ctypes.c_size_t, [caller.schedule(bucket).workspace_bytes for bucket in (1, 128)]
    assert [size(ctypes.c_int64(tokens)) for tokens in (1, 2, 1 << 40)] == [needs[0], max(needs), max(needs)]


def check_refusals(caller):
    refused = (INVALID_VALUE, [])
    assert caller(-1) == refused
    for place, operand in enumerate((*caller.signature.inputs, caller.signature.output)):
        null, odd = ([*caller.pointers[:place], at, *caller.pointers[place + 1 :]] for at in (0, (1 << 24) + 1))
        assert caller(1, odd) == refused and (caller(1, null) == refused) != operand.optional
    needs_workspace = bool(caller.schedule(1).workspace_bytes)
    assert all((caller(1, workspace=at) == refused) == needs_workspace for at in (0, WORKSPACE + 16))


def check_packing(library, built):
    """Packing the model's plain tensors as the manifest says gives fp4tune's own bytes. Returns each layer's size."""
    state, sizes = fp4tune.load_model(built.checkpoint, device="cpu").state_dict(), {}

    def check(function, size, tensors):
        getattr(library, size).restype = ctypes.c_size_t
        packed = torch.full((getattr(library, size)(),), 0xAB, dtype=torch.uint8)
        pack, place = getattr(library, function), ctypes.c_void_p(packed.data_ptr())
        experts = len(tensors["codes"]) if tensors["codes"].dim() == 3 else 0
        for expert in [[ctypes.c_int64(each)] for each in range(experts)] or [[]]:
            own = (tensors[part][expert[0].value] if expert else tensors[part] for part in PARTS)
            plain = ctypes.byref(PlainMatrix(*(each.data_ptr() for each in own)))
            assert pack(None, *expert, place) == pack(plain, *expert, None) == INVALID_VALUE
            assert pack(plain, *expert, place) == 0
        assert not experts or pack(plain, ctypes.c_int64(experts), place) == INVALID_VALUE
        assert torch.equal(packed, fp4tune.QuantizedWeight.from_state_dict(tensors)._data)
        return len(packed)

    def rows_of(*names):
        return {part: torch.cat([state[f"{name}.{part}"].view(torch.uint8) for name in names]) for part in PARTS}

    layers = built.manifest["layers"]
    for name, layer in layers.items():
        function = layer["function"]
        if layer["operand"] == "experts":
            for stack, kind in (("gate", "up"), ("up", "up"), ("down", "down")):
                sizes[name] = check(f"{function}_pack_{kind}", f"{function}_{kind}_bytes", rows_of(f"{name}.{stack}"))
        else:
            group = [
                f"{key}.weight"
                for key, each in layers.items()
                if (each["call"], each["operand"]) == tuple(layer.values())[1:3]
            ]
            sizes[name] = check(f"{function}_pack", f"{function}_packed_bytes", rows_of(*group))
    return sizes


def check_weights(library, built):
    """The file serves from where it is mapped, and from the device."""
    name, path = "model.layers.0.mlp.down_proj", bytes(built.folder / "my kernels" / "weights.bin")
    packed = fp4tune.load_model(built.checkpoint).get_submodule(name).weight._data.numpy().tobytes()
    library.fp4_open_weights.restype, library.fp4_find_layer.restype = ctypes.c_char_p, ctypes.c_void_p
    library.fp4_operands_of.restype = ctypes.POINTER(ctypes.c_void_p)
    layer, weights = ctypes.c_void_p(library.fp4_find_layer(name.encode())), ctypes.c_void_p()
    for on_host in (0, 1):
        assert library.fp4_open_weights(path, on_host, ctypes.byref(weights)) is None
        weight, bias = library.fp4_operands_of(weights, layer)[:2]
        assert (ctypes.string_at(weight, len(packed)), weight % 256, bias) == (packed, 0, None)
        assert (path in Path("/proc/self/maps").read_bytes()) == on_host
        assert not library.fp4_operands_of(weights, None)
        library.fp4_close_weights(weights)
        assert path not in Path("/proc/self/maps").read_bytes()


def check_installing(built, sizes, folder):
    """A C program finds the installed package, also after it has been moved, and reads the manifest."""
    run(["cmake", "--install", built.build, "--prefix", folder / "installed"])
    prefix = (folder / "installed").rename(folder / "moved")
    for name, text in CONSUMER.items():
        (folder / name).write_text(text)
    printed = run([cmake(folder, folder / "engine", f"-DCMAKE_PREFIX_PATH={prefix}") / "engine"]).stdout
    layers = built.manifest["layers"].items()
    assert printed.splitlines() == [" ".join(map(str, [name, *each.values(), sizes[name]])) for name, each in layers]
    assert (prefix / "share/fp4_kernels/manifest.json").exists()


def test_a_users_kernel_and_families_from_another_package_build_into_a_shared_library(tmp_path, residual_family):
    problem = get_family("nvfp4-gemv").problem("128x2048")
    with Store(store_path()) as store:
        store.put_winner(fakes.winner(problem, own_kernels.config_of(read_kernel(own_kernels.EXAMPLE))))
    with toy.registered():
        shapes = ["128x2048", "toy 64", f"{residual_family.name} 4x24x160"]
        export_library(tmp_path / "kernels", "--prefix", "mine", "--tokens", "4", shapes=shapes)
    build = cmake(tmp_path / "kernels", tmp_path / "build", "-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=None")
    library = ctypes.CDLL(build / "libmine_kernels.so")
    assert library.mine_nvfp4_gemv_128x2048x1(*[None] * 8) == library.mine_toy_64(*[None] * 5) == INVALID_VALUE
    assert library.mine_residual_24x160(*[None] * 4, ctypes.c_int64(1), None, None) == INVALID_VALUE
    assert "gemv.cu" in (tmp_path / "kernels/src/mine_nvfp4_gemv_128x2048x1.cu").read_text()
