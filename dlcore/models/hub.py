"""Downloads files from the Hugging Face hub, through its own client and cache."""

import os
from pathlib import Path

from dlcore.errors import FileError
from dlcore.extras import require

WEIGHTS, CONFIG = "model.safetensors", "config.json"


def fetch(name: str, file: str) -> Path | None:
    """Returns a model's file in the cache, or None if it has none. `name` is `owner/name[@revision]`."""
    hub = require("huggingface_hub", "hub", f"Fetching {name}")
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    is_offline = os.environ.get("DLCORE_OFFLINE", "0") not in ("", "0")
    try:
        return Path(
            hub.hf_hub_download(repository, file, revision=revision or None, local_files_only=is_offline)
        )
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        problem = "its owner has to grant access. Ask for that on the hub, and run: hf auth login"
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        problem = "the hub has no such model that is open to you, and there is no such file or folder here"
    except Exception as error:  # Which errors a broken connection gives depends on the client's version.
        if hub.try_to_load_from_cache(repository, file, revision=revision or None) is hub._CACHED_NO_EXIST:
            return None
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0] or type(cause).__name__
        reason = "DLCORE_OFFLINE is set" if is_offline else first_line.rstrip(".")
        problem = (
            f"it is not in the cache, and the download failed ({reason}). On another machine, fetch "
            f"{WEIGHTS} and {CONFIG} from {hub.constants.ENDPOINT}/{repository}, and give their folder"
        )
    raise FileError(f"cannot fetch {name}: {problem}")
