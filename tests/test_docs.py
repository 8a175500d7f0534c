"""The manual's examples run."""

import os
import shlex
import sys
from functools import partial
from unittest import mock

import pages
import pytest
import torch

import fp4tune
from fp4tune import extend
from fp4tune.codegen import registry as families

PAGES = [pages.ROOT / "README.md", *sorted((pages.ROOT / "docs").glob("*.md"))]
FAMILIES = pages.ROOT / "docs" / "families.md"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty folder to work in. What an example registers, imports from there or selects is undone."""
    (path := tmp_path / "work").mkdir()
    monkeypatch.chdir(path)
    monkeypatch.syspath_prepend(path)
    with mock.patch.dict(families._FAMILIES):
        yield path
    for file in path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    families._entry_points.cache_clear()
    fp4tune.use_store(None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_examples_run(page, folder):
    pages.save_files(page, folder)
    pages.run_python(page)


def test_blocks_share_a_namespace_and_only_marked_ones_are_passed_over(folder):
    page = folder / "page.md"
    start = "```python\nx = 3\n```\n<!-- needs a GPU -->\n\n```python\nx = 4\n```\n- item\n"
    page.write_text(start + "  ```python\n  raise KeyError(x)\n  ```\n")
    with pytest.raises(KeyError, match="3") as caught:
        pages.run_python(page)
    assert caught.traceback[-1].lineno + 1 == 11


@pytest.fixture
def unpack(folder):
    pages.save_files(FAMILIES, folder)
    pages.run_python(FAMILIES)
    return families.get_family("int4-unpack")


def test_the_added_familys_kernel_is_right(unpack, backend):
    arguments = unpack.example(unpack.problem([1030]), torch.Generator().manual_seed(0))
    backend.check("sm_80", {"kernel": "unpack", "threads": 64, "unroll": 4}, arguments, unpack.name)


def test_an_added_family_checks_its_calls_and_compiles_whole(unpack):
    call = partial(extend.call, "int4-unpack", factors=(0.5,))
    codes = torch.arange(64, dtype=torch.uint8)
    assert torch.equal(torch.compile(lambda t: call(t), backend="eager", fullgraph=True)(codes), call(codes))
    with pytest.raises(ValueError, match="uint8"):
        call(codes.float())
    with pytest.raises(TypeError, match="must be tensors"):
        call([1, 2])
    with pytest.raises(TypeError, match="an instance"):
        extend.register_family(type(unpack))


def test_an_installed_family_is_found_by_the_command_line(folder, tmp_path):
    (source := tmp_path / "source").mkdir()
    pages.save_files(FAMILIES, source)
    pages.pip("install", "--target", tmp_path / "site", source)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(pages.ROOT), str(tmp_path / "site")])}
    (block,) = (block for block in pages.blocks(FAMILIES) if block.language == "sh" and not block.mark)
    lines = block.code.splitlines()
    listed, _ = (pages.succeed(sys.executable, "-m", *shlex.split(line), env=environment) for line in lines)
    assert "int4-unpack: out =" in listed and "int4_unpack(Operands op)" in (folder / "unpack.cu").read_text()


@pytest.mark.parametrize(("value", "cause"), [("absent:Family", "No module named"), ("toy:Toy", "calls itself 'toy'")])
def test_a_family_that_cannot_be_loaded_stops_only_itself(folder, caplog, value, cause):
    built_in = families.all_families()
    (info := folder / "theirs-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[fp4tune.families]\ntheirs = {value}\nlinear = {value}\n")
    os.utime(folder, (0, 0))  # importlib remembers a folder's contents until its time changes
    families._entry_points.cache_clear()
    assert families.all_families() == families.all_families() == built_in and caplog.text.count(cause) == 1
    with pytest.raises(ValueError, match=cause):
        families.get_family("theirs")
