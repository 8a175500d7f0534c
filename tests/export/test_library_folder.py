"""A library's folder: other people's files stay, and a failed export changes nothing."""

import hashlib
import itertools
import shutil
from pathlib import Path

import pytest
from exports import run
from libraries import snapshot

from fp4tune.export.library.folder import RECORD, write_folder

FIRST = {"CMakeLists.txt": "one\n", "src/a/m1.cu": "a\n", "src/b/m1.cu": "b\n", "src/same.h": "same\n"}
SECOND = {"CMakeLists.txt": "two\n", "src/a/m1.cu": "A\n", "src/c/m1.cu": "c\n", "src/same.h": "same\n"}


@pytest.fixture
def folder(tmp_path):
    write_folder(folder := tmp_path / "made" / "kernels", FIRST)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_second_export_replaces_and_removes_only_what_the_first_wrote(folder):
    (folder / "src/mine.cu").write_text("mine")
    (folder / "CMakeLists.txt").chmod(0o660)
    before = snapshot(folder)
    write_folder(folder, SECOND)
    assert (folder / "CMakeLists.txt").stat().st_mode & 0o777 == 0o660
    assert contents(folder) == SECOND | {"src/mine.cu": "mine"} and not (folder / "src/b").exists()
    assert snapshot(folder)[folder / "src/same.h"] == before[folder / "src/same.h"]  # so make does not rebuild it
    if shutil.which("sha256sum"):
        run(["sha256sum", "--check", "--strict", RECORD], cwd=folder)


@pytest.mark.parametrize("project", ["one\n", "two\n"])
def test_a_kill_at_any_step_leaves_no_mixture_that_builds_and_the_next_export_mends_it(folder, monkeypatch, project):
    second, copies, rename = SECOND | {"CMakeLists.txt": project}, [], Path.rename

    def copied(*arguments):
        rename(*arguments)
        copies.append(shutil.copytree(folder, folder.with_name(str(len(copies))), ignore=shutil.ignore_patterns(".*")))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copied)
        write_folder(folder, second)
    assert len(copies) > 4
    for copy in copies:
        assert contents(copy) == second or "CMakeLists.txt" not in contents(copy)
        write_folder(copy, second)
        assert contents(copy) == second


def test_an_edited_file_that_is_no_longer_needed_stays(folder):
    (folder / "src/b/m1.cu").write_text("edited")
    write_folder(folder, SECOND)
    assert contents(folder) == SECOND | {"src/b/m1.cu": "edited"}


def test_a_checkout_with_crlf_or_missing_files_is_no_edit(folder):
    (folder / "src/same.h").unlink()
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    write_folder(folder, SECOND)
    assert contents(folder) == SECOND


@pytest.mark.parametrize(
    ("path", "kind", "cause"),
    [
        ("CMakeLists.txt", "file", "has been changed since"),
        ("src/c/m1.cu", "file", "is not a file that fp4tune wrote"),
        ("src/c", "file", "is not a file that fp4tune wrote"),
        ("src/c/m1.cu", "folder", "is not a file that fp4tune wrote"),
        ("src/c", "link", "is not a file that fp4tune wrote"),
        ("src/c/m1.cu", "dangling link", "is not a file that fp4tune wrote"),
        (RECORD, "file", "is not a file that fp4tune wrote"),
    ],
)
def test_what_is_in_the_way_is_named_and_nothing_changes(folder, tmp_path, path, kind, cause):
    (place := folder / path).parent.mkdir(exist_ok=True)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    if kind == "file":
        place.write_text("mine")
    elif kind == "folder":
        place.mkdir()
    else:
        place.symlink_to(elsewhere if kind == "link" else elsewhere / "absent")
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=f"{path} {cause}"):
        write_folder(folder, SECOND)
    assert snapshot(tmp_path) == before


def test_a_record_cannot_name_a_file_outside_the_folder(folder):
    (outside := folder.parent / "notes").write_text("notes")
    with (folder / RECORD).open("a") as record:
        for name in ("../notes", "src/../../notes", outside):
            record.write(f"{hashlib.sha256(b'notes').hexdigest()}  {name}\n")
    write_folder(folder, SECOND)
    assert outside.exists()


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["open", "rename", "mkdir"])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_fault_at_any_step_leaves_everything_as_it_was(folder, tmp_path, monkeypatch, fault, step, is_new):
    place, before, real = tmp_path / "new" / "kernels" if is_new else folder, snapshot(tmp_path), getattr(Path, step)
    for failing in itertools.count():
        calls = itertools.count()

        def faulty(*arguments, calls=calls, failing=failing, **options):
            if (step != "open" or "wb" in arguments) and next(calls) == failing:
                raise fault
            return real(*arguments, **options)

        monkeypatch.setattr(Path, step, faulty)
        try:
            write_folder(place, SECOND)
            break
        except type(fault):
            assert snapshot(tmp_path) == before
    assert failing > 0 and contents(place) == SECOND
