"""Downloads from the Hugging Face Hub."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from keras_notes.core.errors import ModelError, translate_import_errors

URL_PREFIX = "hf://"


@cache
@translate_import_errors()
def download_files(url: str, file_names: tuple[str, ...]) -> Path:
    """Download `file_names` from "hf://user/name[@revision]". If the Hub is unreachable, return the cached copy."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, errors, get_session, snapshot_download

    constants.HF_HUB_DISABLE_TELEMETRY = True  # if it was imported before the variable was set

    def set_default_timeouts(request: Any) -> None:
        """Set each missing timeout of `request` to HF_HUB_DOWNLOAD_TIMEOUT, as `snapshot_download` sets none."""
        default_seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT
        timeouts = request.extensions["timeout"]
        request.extensions["timeout"] = {phase: seconds or default_seconds for phase, seconds in timeouts.items()}

    repository, _, revision = url.removeprefix(URL_PREFIX).strip("/").partition("@")
    request_hooks = get_session().event_hooks["request"]
    request_hooks.append(set_default_timeouts)
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(file_names)))
    except Exception as error:  # from huggingface_hub, its HTTP client or the OS
        cause = error.__cause__
        # The library reports a 403 or a 5xx response as a connection problem, caused by the HTTP error.
        reason = " ".join(str(cause if isinstance(cause, errors.HfHubHTTPError) else error).split())
        raise ModelError(f"{url} can't be downloaded from the Hugging Face Hub: {reason}") from error
    finally:
        request_hooks.remove(set_default_timeouts)
