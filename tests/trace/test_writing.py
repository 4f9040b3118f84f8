"""Reports and saved runs replace only an earlier file of the same kind, and never half of it."""

import json
import os
import resource
import shutil
import signal

import pytest
from click.testing import CliRunner

import ddplab
from ddplab._cli import main
from tests.helpers import python
from tests.released import HERE

FILES = HERE / "89967b1" / "files" / "hang"


def by_option(option):
    def write(path):
        result = CliRunner().invoke(main, ["explain", option, str(path), str(FILES / "saved.json")])
        if result.exit_code != 1:
            raise FileExistsError(result.output)

    return write


WRITERS = {
    "json": by_option("--json"),
    "html": by_option("--html"),
    "save": lambda path: ddplab.load(FILES / "saved.json").save(path),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_writer
def test_nothing_else_is_replaced(write, tmp_path):
    theirs = [
        b"print(1)\n",
        b"\x80\xff",
        b'{"format": 1}',
        b'{"\xe9": 1}',
        b"[]",
        b"<!doctype html>",
    ]
    for other in set(WRITERS.values()) - {write}:
        other(tmp_path / "other")
        theirs.append((tmp_path / "other").read_bytes())
        (tmp_path / "other").unlink()
    for content in theirs:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(FileExistsError, match="file already exists"):
            write(tmp_path / "file")
        assert (tmp_path / "file").read_bytes() == content


@each_writer
def test_an_empty_or_earlier_file_is_replaced_through_its_link_with_its_mode(write, tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(0o600)
    link.symlink_to("file")
    for _ in range(2):
        os.utime(file, (0, 0))
        write(link)
        assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o600
        assert file.stat().st_size and file.stat().st_mtime
    assert sorted(tmp_path.iterdir()) == [file, link]


@pytest.mark.parametrize("release", ["bf854f1", "89967b1"])
def test_files_of_a_release_are_recognised(release, tmp_path):
    for writer, name in [("json", "saved.report.json"), ("save", "saved.json")]:
        path = tmp_path / name
        shutil.copy(HERE / release / "files" / "failure" / name, path)
        WRITERS[writer](path)
        assert json.loads(path.read_bytes())["status"] == "hung"


def test_a_write_that_fails_half_way_keeps_the_earlier_report(tmp_path):
    def allow_only_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    WRITERS["json"](tmp_path / "r.json")
    before = (tmp_path / "r.json").read_bytes()
    command = ["-B", "-m", "ddplab", "explain", "--json", "r.json", FILES / "saved.json"]
    done = python(*command, cwd=tmp_path, preexec_fn=allow_only_small_files)
    assert done.returncode == 2 and "r.json" in done.stderr and "Hung" in done.stdout
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_report_can_go_to_a_pipe():
    done = python("-m", "ddplab", "explain", "--json", "/dev/stdout", FILES / "saved.json")
    assert json.JSONDecoder().raw_decode(done.stdout)[0]["status"] == "hung"
