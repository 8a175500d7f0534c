import pytest

from fp4tune.db.reader import Reader
from fp4tune.families import get_family
from fp4tune.runtime import devices
from fp4tune.runtime.gpu_names import find_target, names_gpu

SXM = "NVIDIA H100 80GB HBM3"  # it has shipped winners


@pytest.fixture
def find(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "device_count", lambda: 0)
    with Reader(tmp_path / "absent.db") as store:
        yield lambda gpu: find_target(store, get_family("nvfp4-gemv").problem("64x128"), gpu=gpu)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["h100", "H100 SXM", "H100-SXM5-80GB", "nvidia-h100-80gb", "h100sxm", "DGX H100"], (SXM, "sm_90a", 132)),
        (["h100 pcie", "NVIDIA H100 PCIe", "H100_PCIE_80GB", "h100pcie", "PCI-E H100"], ("H100 PCIe", "sm_90a", 114)),
        (["h200 sxm", "H200 141GB"], ("NVIDIA H200", "sm_90a", 132)),
        (["a100", "NVIDIA A100-SXM4-40GB", "A100 80GB PCIe", "nvidia-tesla-a100", "a100 80g"], ("A100", "sm_80", 108)),
        (["4090", "rtx4090", "NVIDIA GeForce RTX 4090", "RTX 4090 24 GB"], ("RTX 4090", "sm_89", 128)),
        (["3090"], ("RTX 3090", "sm_86", 82)),
        (["3090ti", "RTX 3090 Ti"], ("RTX 3090 Ti", "sm_86", 84)),
        (["NVIDIA RTX 6000 Ada Generation"], ("RTX 6000 Ada", "sm_89", 142)),
        (["NVIDIA RTX PRO 6000 Blackwell Server Edition"], ("RTX PRO 6000", "sm_120a", 188)),
        (["NVIDIA GH200 480GB"], ("GH200", "sm_90a", 132)),
        (["gb200"], ("GB200", "sm_100a", 152)),
        (["DGX Spark", "NVIDIA GB10"], ("GB10", "sm_121a", 48)),
    ],
)
def test_gpus_as_people_type_them(find, spellings, expected):
    for spelling in spellings:
        found = find(spelling)
        assert (found.name, found.arch, found.sms) == expected, spelling


@pytest.mark.parametrize(
    ("gpu", "cause"), [("Tesla T4", "sm_80 or later"), ("RTX 4090 Laptop", "--arch"), ("0", "--device"), ("", "--arch")]
)
def test_another_card_is_not_guessed(find, gpu, cause):
    with pytest.raises(ValueError, match=cause):
        find(gpu)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a10", "NVIDIA A100-SXM4-40GB"),
        ("a100 pcie", "NVIDIA A100-SXM4-40GB"),
        ("a100 80gb", "NVIDIA A100-SXM4-40GB"),
        ("h100 sxm", "NVIDIA H100 PCIe"),
        ("h100 pcie", SXM),
        ("h200 nvl", "NVIDIA H200"),
    ],
)
def test_a_name_that_differs_in_model_board_or_memory_does_not_match(text, name):
    assert not names_gpu(text, name)
