import pytest

from dlcore.data import streams
from dlcore.data.cache import CacheEntry


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache for data. The kernel cache stays where it is."""
    from dlcore.backends.cpu.runtime.library import cache_folder

    cache_folder()
    monkeypatch.setenv("DLCORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def keep_in(cache, monkeypatch):
    """Leaves room for data only in "memory", in the "cache", or in neither ("files")."""
    make_room = CacheEntry.make_room

    def limit(place):
        monkeypatch.setattr(streams, "fits_in_memory", lambda _: place == "memory")
        monkeypatch.setattr(CacheEntry, "make_room", make_room if place != "files" else lambda *_: False)

    return limit
