"""Formatting times and p-values for reports and the command line."""

from datetime import UTC, datetime
from decimal import ROUND_UP, Context, Decimal


def format_timestamp(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def round_up_p_value(p_value: float) -> Decimal:
    """Round up to two significant digits, so that the result is still an upper bound."""
    return Context(prec=2, rounding=ROUND_UP).create_decimal(repr(p_value)).normalize()


def format_odds(p_value: float) -> str:
    """Return, in words, the largest power of ten n with `p_value` < 1 / n. Requires `p_value` <= 1e-6."""
    exponent = -round_up_p_value(p_value).adjusted() - 1
    trillion_count, remainder = divmod(exponent, 12)
    words = [
        ("one", "ten", "a hundred")[remainder % 3],
        ("", "thousand", "million", "billion")[remainder // 3],
    ]
    return " ".join(filter(None, words + ["trillion"] * trillion_count))
