"""A wheel and a git URL each install a whole fp4tune, which works away from the checkout."""

import json
import os
import shutil
import sys
from functools import partial

import fakes
import pages
import pytest

from fp4tune.db import shipped
from fp4tune.families import get_family

SHAPE = "7168x16384x1"


def files(folder):
    kept = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree in a repository of its own, with a winner for the scripted GPU."""
    root = tmp_path_factory.mktemp("source")
    package = shutil.copytree(pages.ROOT / "fp4tune", root / "fp4tune", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(pages.ROOT / name, root)
    problem = get_family("int4-gemv").problem("4096x4096")
    winners = package / "db" / "winners" / shipped.path_of(fakes.GPU).name
    winners.write_text(shipped.file_text(fakes.GPU, [fakes.winner(problem)]))
    return root


def wheel(source, folder):
    pages.pip("wheel", "--wheel-dir", folder, source)
    (built,) = folder.glob("*.whl")
    return built


def git_url(source, _):
    if not shutil.which("git"):
        pytest.skip("needs git")
    isolated = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message", "Everything"]):
        pages.succeed("git", *settings, *command, cwd=source, env=isolated)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("make", [wheel, git_url])
def test_an_install_replays_a_search_and_exports(make, source, tmp_path):
    site = tmp_path / "site"
    pages.pip("install", "--no-compile", "--target", site, make(source, tmp_path))
    installed = files(site / "fp4tune")
    assert installed == files(source / "fp4tune") and "py.typed" in installed

    run = partial(pages.succeed, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert run(sys.executable, "-c", "import fp4tune; print(fp4tune.__file__)").startswith(str(site))
    fp4tune = partial(run, sys.executable, site / "bin" / "fp4tune")
    (winner,) = json.loads(fp4tune("search", "--replay", "h100", "--shape", SHAPE, "--trials", "12", "--json"))
    text = fp4tune("export", "--shape", SHAPE, "--gpu", winner["gpu"])
    assert "Chosen from times recorded" in text and f"ROWS = {winner['config']['rows']};" in text
    assert "Shipped with" in fp4tune("export", "--family", "int4-gemv", "--shape", "4096x4096", "--gpu", "x100")
