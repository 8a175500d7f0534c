"""Each PTX wrapper gives on a card what its host version gives in the emulation."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp4tune.codegen import cpp, headers
from fp4tune.codegen.compile import compile_source
from fp4tune.codegen.jinja import environment
from fp4tune.codegen.kernel import Launch, Schedule, TmaDescriptor
from fp4tune.codegen.operands import Operand, Signature
from fp4tune.codegen.render import with_headers
from fp4tune.codegen.target import Target
from fp4tune.runtime.devices import local_target
from fp4tune.runtime.program import Program

WORDS, THREADS, SHARED_BYTES, UNWRITTEN = 24, 256, 34 << 10, 0x5EED5EED
PTX = "".join(path.read_text() for path in (headers.FOLDER / "ptx").iterdir())
WRAPPERS = set(re.findall(r"^(?:template <.*> )?INLINE [^(]*?(\w+)\(", PTX, re.M))
WIDTHS = [int(width) for width in re.findall(r"FP4TUNE_WGMMA\((\d+)", PTX)]
# These give no value to compare. The kernels with many accumulators run them, in test_kernels.py.
UNPROBED = {"setmaxnreg_dec", "setmaxnreg_inc"}
REACHED_THROUGH_OTHERS = {"mapa"}
BITS = torch.randint(-(2**31), 2**31, (68 * THREADS,), generator=torch.Generator().manual_seed(0)).int()
MATRIX, ROWS = TmaDescriptor("bits", "rows", columns=72, box_rows=8), 20
SIGNATURE = Signature((Operand("bits", "u32", "", BITS.nbytes, 16),), Operand("out", "u32", "", 0, 4), {"rows": ROWS})


class Probes:
    """The probes that a target can run. Each has WORDS results for each of its threads."""

    def __init__(self, target, widths=WIDTHS):
        values = {"target": target, "words": WORDS, "shared_bytes": SHARED_BYTES, "wgmma_widths": widths}
        templates = ("operands.cu.j2", str(Path(__file__).with_name("ptx_probes.cu.j2")))
        code = "\n".join(environment().get_template(name).render(values, signature=SIGNATURE) for name in templates)
        found = re.findall(r"__global__ void (.*)\nprobe_(\w+)\((.*)", code)
        launches = (
            Launch(
                f"probe_{name}",
                (2, 1, 1),
                THREADS // 2,
                SHARED_BYTES,
                cluster=2 if "__cluster_dims__" in attributes else 1,
                overlap=name == "pdl_wait",
                boxes=MATRIX if "TensorMap" in parameters else None,
            )
            for attributes, name, parameters in found
        )
        self.target, self.names = target, [name for _, name, _ in found]
        self.source, self.schedule = with_headers(code), Schedule(tuple(launches))

    def _out(self, device):
        return torch.full((len(self.names), WORDS, THREADS), UNWRITTEN, dtype=torch.int32, device=device)

    def on_host(self, emulator):
        program, out = emulator.build(self.source, self.schedule, self.target.capability), self._out("cpu")
        emulator.execute(program, self.schedule, SIGNATURE, (BITS,), out, (ROWS,))
        return dict(zip(self.names, out, strict=True))

    def on_card(self):
        program = Program(compile_source(self.source.text, self.target.arch), self.schedule, SIGNATURE, 0)
        bits, out = BITS.cuda(), self._out("cuda")
        program.launch([bits.data_ptr(), out.data_ptr()], (ROWS,), ())
        return dict(zip(self.names, out.cpu(), strict=True))


def differences(card, host):
    """For each probe that differs, its first difference."""
    found = {}
    for name, expected in host.items():
        wrong = card[name] != expected
        if name == "approximations":  # the PTX manual allows two units in the last place
            wrong = (card[name].long() - expected).abs() > 3
        if wrong.any():
            word, thread = wrong.nonzero()[0].tolist()
            values = [f"{int(each[word, thread]) & 0xFFFFFFFF:#010x}" for each in (card[name], expected)]
            found[name] = f"{int(wrong.sum())} differ; word {word} of thread {thread} is {' and not '.join(values)}"
    return found


def test_every_wrapper_has_a_probe():
    sources = [Probes(Target.for_arch(arch)).source for arch in ("sm_90a", "sm_100a")]
    assert len(WRAPPERS) > 50 and list(range(16, 257, 16)) == WIDTHS
    called = {token for source in sources for token in cpp.tokens(source.code)}
    assert WRAPPERS - called == UNPROBED | REACHED_THROUGH_OTHERS


def test_the_probes_compile_and_show_varied_values_on_the_host(emulator):
    probes = Probes(Target.for_arch("sm_90a"), widths=[16])
    assert b".text.probe_wgmma_bf16" in compile_source(probes.source.text, "sm_90a")
    results = probes.on_host(emulator)
    assert [name for name, words in results.items() if len(words[0].unique()) < 50] == []
    assert torch.equal(results["pdl_wait"], results["pdl_launch_dependents"])


@pytest.mark.gpu
def test_the_card_agrees_with_the_host_versions(emulator):
    probes = Probes(local_target())
    assert differences(probes.on_card(), probes.on_host(emulator)) == {}


@pytest.mark.gpu
def test_a_corrupted_wrapper_is_noticed(emulator):
    probes = Probes(local_target())
    host = probes.on_host(emulator)
    corrupted = {name: text.replace("dp4a.s32.s32", "dp4a.u32.s32") for name, text in probes.source.headers.items()}
    probes.source = replace(probes.source, headers=corrupted)
    assert "integers" in differences(probes.on_card(), host)
