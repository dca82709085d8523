"""Keep the Hugging Face Hub client's timeouts within the range that a socket accepts."""

import os
import sys

# Sockets raise OverflowError above 2**31 milliseconds, which is about 25 days.
MAX_TIMEOUT_SECONDS = 24 * 60 * 60
# Environment variables, which `huggingface_hub.constants` copies to attributes of the same names on import.
_TIMEOUT_NAMES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


def cap_hub_timeouts() -> None:
    """Lower each Hub timeout above MAX_TIMEOUT_SECONDS to that value, for this process and its children.

    It applies to every library that downloads through `huggingface_hub`, and does not import that package.
    """
    hub_constants = sys.modules.get("huggingface_hub.constants")
    for name in _TIMEOUT_NAMES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > MAX_TIMEOUT_SECONDS:
            os.environ[name] = str(MAX_TIMEOUT_SECONDS)
        if getattr(hub_constants, name, 0) > MAX_TIMEOUT_SECONDS:
            setattr(hub_constants, name, MAX_TIMEOUT_SECONDS)
