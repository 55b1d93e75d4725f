"""The cache of extracted assets."""

import gc
import signal
import stat
import subprocess
import sys

import pytest
import torch
from coreai_samples import FORMATS, sample_model
from harness import assert_same

import pomona
from pomona.runtime_bridge import cache as folders

# Fills the entry "shared", and says so. With an argument it is killed half-way.
FILL = """
import os, sys, time
from pomona.runtime_bridge import cache
def fill(folder):
    (folder / "first").touch()
    os.kill(os.getpid(), 9) if sys.argv[1:] else time.sleep(0.2)
    (folder / "second").touch()
    print("filled")
assert len(os.listdir(cache.obtain("shared", fill).path)) == 2
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_DIR", str(tmp_path))
    gc.collect()  # So that no earlier test's model is still loaded.
    return folders.root()


def run_stored():
    ids = torch.tensor([4, 0])
    assert_same(pomona.load(FORMATS / "coreai_v1.pte")(ids), sample_model()(ids))
    gc.collect()


def entry(name, size=400):
    return folders.obtain(name, lambda path: (path / "x").write_bytes(bytes(size)))


def names(cache):
    return sorted(path.name for path in cache.iterdir())


def test_a_second_load_extracts_nothing_and_a_damaged_entry_is_replaced(cache):
    run_stored()
    (program,) = cache.glob("*/main.mlirb")
    first, data = program.stat(), program.read_bytes()
    run_stored()
    assert (program.stat().st_ino, program.stat().st_mtime_ns) == (first.st_ino, first.st_mtime_ns)
    program.write_bytes(data[::-1])
    run_stored()
    assert program.read_bytes() == data


def test_only_the_user_can_reach_it(cache):
    cache.mkdir()
    cache.chmod(0o777)
    entry("a")
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_it_drops_what_was_used_longest_ago_but_nothing_in_use(cache, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_SIZE", "1300")
    held = entry("held")
    for name in ("old", "used", "new", "used", "newest"):
        entry(name)
    assert names(cache) == [held.path.name, "newest", "used"]


def test_extraction_makes_the_folder_private_and_evicts_by_the_same_rule(cache, monkeypatch):
    held = entry("held")
    for name in ("old", "new"):
        entry(name, size=20_000)
    (cache / ".staging" / "left by a kill").mkdir(parents=True)
    cache.chmod(0o777)
    monkeypatch.setenv("POMONA_CACHE_SIZE", " 30kb ")
    run_stored()
    assert [name for name in names(cache) if not name.endswith(".aimodel")] == [held.path.name, "new"]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_filling_an_entry_may_use_the_cache_and_a_failure_leaves_nothing(cache):
    def fill_and_fail(folder):
        run_stored()
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        folders.obtain("export", fill_and_fail)
    assert [name for name in names(cache) if not name.endswith(".aimodel")] == []
    assert folders.find("export") is None


def test_an_entry_over_the_limit_stays_while_it_is_held(cache, monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_SIZE", "100")
    held = entry("large")
    entry("other")
    assert (held.path / "x").stat().st_size == 400


@pytest.mark.parametrize("name", ["", "..", "a/b", ".staging-a"])
def test_a_name_that_is_no_plain_folder_is_refused(name):
    with pytest.raises(pomona.PomonaError, match="cannot name an entry"):
        entry(name)


def test_processes_at_once_fill_an_entry_once():
    processes = [subprocess.Popen([sys.executable, "-c", FILL], stdout=subprocess.PIPE) for _ in range(3)]
    assert b"".join(process.communicate()[0] for process in processes) == b"filled\n"
    assert [process.returncode for process in processes] == [0, 0, 0]


def test_a_kill_half_way_leaves_no_entry_and_no_lock(cache):
    assert subprocess.run([sys.executable, "-c", FILL, "die"], check=False).returncode == -signal.SIGKILL
    assert subprocess.run([sys.executable, "-c", FILL], capture_output=True, check=True).stdout == b"filled\n"
    assert names(cache) == ["shared"]


def test_an_unusable_setting_names_its_variable(cache, monkeypatch):
    cache.write_text("a file")
    with pytest.raises(pomona.PomonaError, match="POMONA_CACHE_DIR"):
        run_stored()
    monkeypatch.setenv("POMONA_CACHE_SIZE", "plenty")
    with pytest.raises(pomona.PomonaError, match="POMONA_CACHE_SIZE"):
        run_stored()
