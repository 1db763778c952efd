import pytest
import torch
from torch_kiln.dynamo._engine_cache import DiskEngineCache

import torch_kiln
from harness import CPU


def entries(folder):
    """A kernel that is compiled again gets a new file."""
    return {(path, path.stat().st_ino) for path in folder.rglob("*.kernel")}


def check(target, factor=2, dtype=torch.float32, **settings):
    target.check(lambda x: x * factor, (torch.ones(4, dtype=dtype),), **settings)


def test_the_cache_is_on_and_private(monkeypatch, tmp_path):
    monkeypatch.delenv("KILN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    check(CPU)
    first = entries(tmp_path)
    check(CPU)
    assert first == entries(tmp_path) != set()
    assert (tmp_path / "kiln/kernels").stat().st_mode & 0o777 == 0o700


def test_the_key_covers_what_changes_a_kernel(monkeypatch, tmp_path):
    def is_new(**changes):
        before = entries(tmp_path)
        check(CPU, engine_cache_dir=tmp_path, **changes)
        return entries(tmp_path) > before

    assert [is_new(), is_new(), is_new(factor=3), is_new(dtype=torch.float64)] == [True, False, True, True]
    monkeypatch.setenv("CXX", "c++ -DOTHER_COMPILER")
    assert is_new()


def test_settings_steer_the_cache(tmp_path):
    check(CPU, engine_cache_dir=tmp_path, cache_built_engines=False)
    check(CPU, engine_cache_dir=tmp_path, engine_cache_size=1000)
    assert not entries(tmp_path)
    check(CPU, engine_cache_dir=tmp_path)
    first = entries(tmp_path)
    check(CPU, engine_cache_dir=tmp_path, reuse_cached_engines=False)
    assert first.isdisjoint(entries(tmp_path))
    with pytest.raises(torch_kiln.InputError, match="engine_cache_size is a number of bytes, and cannot be -1"):
        check(CPU, engine_cache_size=-1)


def test_a_cache_folder_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    check(CPU, engine_cache_dir="~/first")
    check(CPU, custom_engine_cache=DiskEngineCache("~/second", 1 << 30))
    assert sorted(path.name for path in tmp_path.iterdir() if entries(path)) == ["first", "second"]
