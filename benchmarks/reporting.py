"""Output formats that several benchmarks share."""

import json


def print_json_line(**fields) -> None:
    print(json.dumps(fields), flush=True)


def print_table_header(*column_names: str) -> None:
    """Print the first two lines of a Markdown table."""
    print_table_row(*column_names)
    print("|---" * len(column_names) + "|")


def print_table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def round_p_value(p_value: float) -> float:
    """Round to two significant digits."""
    return float(f"{p_value:.2g}")
