"""Validation of the names of owners, licensees and sample pickers."""

import unicodedata

from sslwm.errors import SslwmError

MAX_NAME_LENGTH = 200
# Unicode categories: control characters, surrogates, and line and paragraph separators.
_UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")
# These reorder the displayed text, so that one name can look like another.
_BIDIRECTIONAL_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def validate_name(name: str, role: str) -> str:
    """Return `name` without surrounding whitespace, or raise SslwmError about the name of the `role`."""
    name = name.strip()
    requirement = f"The {role}'s name must be 1 to {MAX_NAME_LENGTH} printable characters on one line"
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise SslwmError(f"{requirement}, and it has {len(name)}.")
    for character in name:
        if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES or character in _BIDIRECTIONAL_CONTROLS:
            raise SslwmError(f"{requirement}, and it contains U+{ord(character):04X}.")
    return name
