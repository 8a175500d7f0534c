import contextlib
import os
import stat
import tempfile
from pathlib import Path

import pytest

from fp4tune.files import require_output, write_atomically

NOBODY = 65534


@contextlib.contextmanager
def unprivileged():
    """Root may write into any folder."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755, 0o444])
def test_a_file_that_is_written_over_keeps_its_mode_and_owner(tmp_path, mode):
    (path := tmp_path / "kernel.cu").write_text("old")
    (link := tmp_path / "link.cu").symlink_to(path)
    path.chmod(mode)
    os.chown(path, owner := os.geteuid() or NOBODY, -1)
    write_atomically(link, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == ("new", mode, owner)
    assert link.is_symlink() and sorted(tmp_path.iterdir()) == [path, link]


def test_a_new_file_gets_the_usual_mode(tmp_path):
    (tmp_path / "plain").write_text("")
    write_atomically(tmp_path / "ours", "")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("name", ["old.cu", "new.cu"])
def test_a_read_only_folder_is_refused_early_under_the_users_path(monkeypatch, name):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        Path("old.cu").write_text("old")
        os.chmod(folder, 0o555)
        for attempt in (require_output, lambda path: write_atomically(path, "new")):
            with unprivileged(), pytest.raises(PermissionError) as caught:
                attempt(Path(name))
            assert caught.value.filename == name
        assert os.listdir() == ["old.cu"] and Path("old.cu").read_text() == "old"
