"""`--with-weights`: the file, the library's checks of it, and the C program that calls a model's layers."""

import hashlib
import os
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from exports import run
from libraries import export_library, needs_cmake, snapshot

import fp4tune
from fp4tune import cli
from fp4tune.families.moe.activations import LIMITS

tiny_models = pytest.importorskip("tiny_models")
DATA, MOCK = Path(__file__).parents[1] / "data", Path(__file__).parents[1] / "support" / "mock_cuda"
OPTIONS = ("--with-weights", "--tokens", "1,16")
TOKENS = 3


def act_order(weight):
    return tiny_models.gptq(weight, torch.arange(weight.shape[1]).roll(5))


def checkpoint(kind, folder):
    """Between them they have every kind of operand. OPT has k before q, and biases."""
    if kind == "ct_nvfp4":
        return DATA / "tiny_ct_nvfp4a16"
    if kind == "gpt_oss":
        return tiny_models.write_checkpoint(folder, tiny_models.tiny(kind, swiglu_limit=7.0), "mxfp4")[0]
    model = tiny_models.tiny(kind, ffn_dim=128, word_embed_proj_dim=64)
    return tiny_models.write_checkpoint(folder, model, "gptq", r".*(_proj|fc[12])", act_order)[0]


def as_bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().tobytes()


def calls_of(source, manifest, device="cpu"):
    """For each call: a layer's name, the program's input, and the arguments of fp4tune's operation.

    The weights are put together from each layer's own plain tensors, in the order that the manifest gives.
    """
    model, generator = fp4tune.load_model(source, dtype="bfloat16"), torch.Generator().manual_seed(0)
    for number in sorted({layer["call"] for layer in manifest["layers"].values()}):
        layers = {name: layer for name, layer in manifest["layers"].items() if layer["call"] == number}
        names = sorted(layers, key=lambda name: layers[name]["first_row"])
        first, *others = modules = [model.get_submodule(name) for name in names]
        function = manifest["functions"][layers[names[0]]["function"]]
        inputs = {"x": torch.randn(TOKENS, function["shape"]["k"], generator=generator).bfloat16()}
        if function["family"] == "moe":
            shares, ids = torch.rand(TOKENS, 4, generator=generator).topk(function["shape"]["top"])
            inputs |= {"topk_ids": ids.int(), "topk_weights": shares}
            constants = {name: getattr(first, name) for name in ("up", "gate", "down")} | first._biases()
            constants |= {"activation": first.activation, "limit": first.limit}
        elif function["family"] == "swiglu":
            constants = {"gate": first.weight, "up": others[0].weight}
        else:
            states = [each.weight.state_dict() for each in modules]
            rows = {part: torch.cat([each[part] for each in states]) for part in ("codes", "scales")}
            constants = {"weight": fp4tune.QuantizedWeight.from_state_dict(states[0] | rows)}
            constants |= {} if first.bias is None else {"bias": torch.cat([each.bias for each in modules])}
        arguments = {
            name: each.to(device) if hasattr(each, "to") else each for name, each in (inputs | constants).items()
        }
        yield names[-1], b"".join(map(as_bytes, inputs.values())), getattr(fp4tune, function["family"]), arguments


def call_layers(program, weights, calls, **options):
    command = [program, weights, str(TOKENS), *(name for name, *_ in calls)]
    return subprocess.run(
        command, input=b"".join(each[1] for each in calls), capture_output=True, timeout=60, **options
    )


@pytest.mark.gpu
@needs_cmake
@pytest.mark.parametrize("kind", ["ct_nvfp4", "gpt_oss", "opt"])
def test_the_program_gives_the_dispatchers_bits(kind, tmp_path):
    source, library = checkpoint(kind, tmp_path), tmp_path / "kernels"
    manifest = export_library(library, source, "--with-weights", "--tokens", TOKENS, "--dtype", "bf16")
    run(["cmake", "-S", library, "-B", build := tmp_path / "build"])
    run(["cmake", "--build", build, "--target", "fp4_call_layers", "-j", str(os.cpu_count())])
    calls = list(calls_of(source, manifest, "cuda"))
    done = call_layers(build / "fp4_call_layers", library / "weights.bin", calls)
    assert done.returncode == 0, done.stderr
    assert done.stdout == b"".join(as_bytes(operation(**arguments)) for _, _, operation, arguments in calls)


def echoing(name, described):
    """A function of the library that computes nothing, and writes its operands to standard error."""
    shape, family = described["shape"], described["family"]
    sizes = {"x": f"2 * tokens * {shape['k']}"}
    if family == "moe":
        sizes |= {"up": f"{name}_up_bytes()", "gate": f"{name}_up_bytes()", "down": f"{name}_down_bytes()"}
        sizes |= dict.fromkeys(("topk_ids", "topk_weights"), f"4 * tokens * {shape['top']}")
        sizes |= {f"{role}_bias": 2 * shape["experts"] * shape[side] for role, side in (("gate", "n"), ("up", "n"))}
        sizes |= {"down_bias": 2 * shape["experts"] * shape["k"]}
    else:
        sizes |= dict.fromkeys(("weight",) if family == "linear" else ("gate", "up"), f"{name}_packed_bytes()")
        sizes |= {"bias": 2 * shape["n"]} if family == "linear" else {}
    parameters = [*(f"const void* {each}" for each in sizes), "void* out", "int64_t tokens"]
    parameters += ["float limit"] * (family == "moe")
    body = "".join(f"if ({each}) fwrite({each}, {size}, 1, stderr);" for each, size in sizes.items())
    body += "fwrite(&limit, 4, 1, stderr);" * (family == "moe")
    body += f"memset(out, 7, 2 * tokens * {shape['k' if family == 'moe' else 'n']});"
    return f"cudaError_t {name}({', '.join(parameters)}, void*, cudaStream_t) {{ {body} return cudaSuccess; }}\n"


def echoed(arguments):
    weight = arguments.get("weight") or arguments["up"]
    x = arguments["x"] if weight._permutation is None else arguments["x"][:, weight._permutation]
    order = (
        "up gate down topk_ids topk_weights gate_bias up_bias down_bias"
        if "down" in arguments
        else "weight bias gate up"
    )
    tensors = [
        x,
        *(getattr(each, "_data", each) for name in order.split() if (each := arguments.get(name)) is not None),
    ]
    limit = (
        struct.pack("f", arguments["limit"] or LIMITS.get(arguments["activation"], 0)) if "down" in arguments else b""
    )
    return b"".join(map(as_bytes, tensors)) + limit


class Echo:
    """An export's own program, manifest and loader, around functions that only echo."""

    def __init__(self, kind, folder):
        self.source, self.library = checkpoint(kind, folder), folder / "kernels"
        self.manifest = export_library(self.library, self.source, *OPTIONS, "--arch", "sm_80", "--dtype", "bf16")
        text = "#include <stdio.h>\n"
        text += "".join(f'#include "{path}"\n' for path in ("src/manifest.cpp", "src/weights.cpp", MOCK / "memory.cpp"))
        for name, described in self.manifest["functions"].items():
            launcher = (self.library / "src" / name / "launch.cpp").read_text()
            text += "".join(line + "\n" for line in _size_functions(launcher))
            text += echoing(name, described) + f"size_t {name}_workspace_bytes(int64_t) {{ return 256; }}\n"
        (self.library / "echo.cpp").write_text(text)
        include = Path(run(["nvcc", "--dryrun", "-E", "echo.cu"]).stderr.partition('INCLUDES="-I')[2].partition('"')[0])
        flags = ["-Iinclude", "-isystem", include, "-Wall", "-Wextra", "-Werror", "-fPIC", "-fsanitize=undefined", "-c"]
        run(["g++", "-std=c++17", *flags, "echo.cpp"], cwd=self.library)
        run(["gcc", "-std=c99", "-Wpedantic", *flags, "call_layers.c"], cwd=self.library)
        link = ["-no-pie", "-fsanitize=undefined", "-Wl,--unresolved-symbols=ignore-all"]  # the functions that pack
        run(["g++", *link, "echo.o", "call_layers.o", "-o", "echo"], cwd=self.library)
        self.program, self.weights = self.library / "echo", self.library / "weights.bin"
        self.calls = list(calls_of(self.source, self.manifest))


def _size_functions(launcher):
    lines = launcher.splitlines()
    return [" ".join(lines[at : at + 3]) for at, line in enumerate(lines) if line.startswith('extern "C" size_t')]


@needs_cmake
@pytest.mark.parametrize("kind", ["gpt_oss", "opt"])
def test_the_program_passes_the_dispatchers_operands(kind, tmp_path):
    echo = Echo(kind, tmp_path)
    done = call_layers(echo.program, echo.weights, echo.calls)
    assert done.returncode == 0 and done.stderr == b"".join(echoed(each[3]) for each in echo.calls)
    assert done.stdout == b"\7" * sum(operation(**arguments).nbytes for _, _, operation, arguments in echo.calls)
    assert len((echo.library / "call_layers.c").read_text().splitlines()) <= 40
    assert {"gpt_oss": b"down_bias 4x64 bfloat16", "opt": b"permutation 64 int32"}[kind] in echo.weights.read_bytes()


@needs_cmake
def test_experts_that_weight_their_input_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(fp4tune.nn.Experts, "weighted_input", property(lambda _: True, lambda *_: None))
    echo = Echo("gpt_oss", tmp_path)
    done = call_layers(echo.program, echo.weights, echo.calls[-1:])
    assert (done.returncode, done.stderr) == (1, b"error: this program does not weight inputs\n")


@needs_cmake
def test_a_file_that_does_not_fit_is_refused_with_the_cause(tmp_path):
    echo, path = Echo("ct_nvfp4", tmp_path), tmp_path / "my weights"
    good, done = echo.weights.read_bytes(), call_layers(echo.program, echo.weights, echo.calls)
    assert done.returncode == 0 and done.stderr == b"".join(echoed(each[3]) for each in echo.calls)
    export_library(other := tmp_path / "other", DATA / "tiny_ct_w4a16", *OPTIONS, "--arch", "sm_80")

    def changed(at, new):
        return good[:at] + new + good[at + len(new) :]

    def refusal(path, **options):
        done = call_layers(echo.program, path, echo.calls, **options)
        assert (done.returncode, done.stdout) == (1, b"") and done.stderr.startswith(f"error: {path} ".encode())
        return done.stderr.decode()

    middle = len(good) // 2 // 4 * 4
    for content, cause in [
        (b"", "is empty"),
        (good[:5], "is truncated: it has only 5 bytes"),
        (good[:100], "is truncated: it has 100 bytes"),
        (good[:-1], f"is truncated: it has {len(good) - 1} bytes, and was written with {len(good)}"),
        (good + b"\n", "is too long"),
        ((DATA / "tiny_ct_nvfp4a16" / "model.safetensors").read_bytes(), "is not a file of weights that fp4tune wrote"),
        (changed(8, b"\2"), "has version 2 of the format, and this library reads version 1"),
        (changed(12, b"\xff" * 4), "its index is longer than the file"),
        (changed(12, bytes(4)), "it has nothing more where this one needs"),
        (changed(middle, bytes([good[middle] ^ 1])), "its checksum is wrong"),
        (changed(middle, good[middle + 4 : middle + 8] + good[middle : middle + 4]), "its checksum is wrong"),
        (changed(16, struct.pack("<Q", len(good) - 4))[:-4], "its size does not fit its index"),
        ((other / "weights.bin").read_bytes(), 'v_proj" weight 256x128 int4 '),
    ]:
        path.write_bytes(content)
        assert cause in refusal(path)
    assert "No such file" in refusal(tmp_path / "absent") and "not a regular file" in refusal(tmp_path)
    assert "GPU: out of memory" in refusal(echo.weights, env=os.environ | {"MOCK_FAULT": "full"})


@pytest.mark.parametrize(
    ("model", "digest"), [("tiny_ct_nvfp4a16", "d6cea15d30f31f75"), ("tiny_ct_w4a16", "7416a4271d46b116")]
)
def test_version_1_of_the_file_never_changes(model, digest, tmp_path):
    """If the packed layout changes, the file needs another version, or a library would misread an older one."""
    export_library(tmp_path / "kernels", DATA / model, *OPTIONS, "--arch", "sm_80")
    assert hashlib.sha256((tmp_path / "kernels/weights.bin").read_bytes()).hexdigest()[:16] == digest


def test_another_gpu_or_token_count_leaves_the_file_untouched(tmp_path):
    export_library(folder := tmp_path / "kernels", DATA / "tiny_ct_w4a16", *OPTIONS, "--arch", "sm_80")
    before = snapshot(folder)[folder / "weights.bin"]
    export_library(folder, DATA / "tiny_ct_w4a16", "--with-weights", "--tokens", "2", "--arch", "sm_90a")
    assert snapshot(folder)[folder / "weights.bin"] == before
    assert f"{hashlib.sha256(before[0]).hexdigest()}  weights.bin" in (folder / "fp4tune.sha256").read_text()


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--format", "library", "--shape", "128x256"], "shapes have none"),
        (["--format", "library", str(DATA / "tiny_ct_w4a16"), "--tp", "2"], "cannot divide them for --tp"),
        (["--shape", "128x256"], "only with --format library"),
    ],
)
def test_what_has_no_weights_to_write_is_refused(more, cause, tmp_path, capsys):
    assert cli.run(["export", "--with-weights", "--arch", "sm_80", "-o", str(tmp_path / "kernels"), *more]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "kernels").exists()
