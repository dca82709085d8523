"""Escaping untrusted text for a terminal or a page."""


def escape_control_characters(text: object, max_length: int | None = None) -> str:
    """Escape non-printable characters, which could move a cursor or reorder a line, and truncate."""
    full_text = str(text)
    truncated = full_text[:max_length]
    escaped = "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in truncated
    )
    return escaped + ("…" if len(truncated) < len(full_text) else "")
