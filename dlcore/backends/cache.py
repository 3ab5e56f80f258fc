"""The user's cache folder."""

import os
from pathlib import Path


def cache_root() -> Path:
    import platformdirs

    return Path(os.environ.get("DLCORE_CACHE_DIR") or platformdirs.user_cache_dir("dlcore", appauthor=False))
