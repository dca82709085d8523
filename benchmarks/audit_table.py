"""Print Markdown tables from one or more audit.json files, with two columns per audit."""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

from sslwm.reports.escaping import escape_control_characters


def format_table(header: list[str], rows: list[list[str]]) -> str:
    cells = [[escape_control_characters(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def format_title(audit: dict) -> str:
    """Return the model name, without its namespace and revision, and the task name."""
    return f"{audit['model'].partition('@')[0].rpartition('/')[2]}, {audit['task']['name']}"


def format_p_value(verdict: dict) -> str:
    """Return one significant digit, in bold unless the mark was detected."""
    text = f"{verdict['p_value']:.1g}".replace("e-0", "e-")
    if verdict["outcome"] == "detected":
        return text
    return f"**{text}**" + (", inconclusive" if verdict["outcome"] == "inconclusive" else "")


def format_comparison_table(
    audits: list[dict], field: str, column_names: list[str], format_cells: Callable[[dict], list[str]]
) -> str:
    """Return one row per entry of `field` ("attacks" or "detectors"), or "" if no audit has any."""
    results_by_audit = [
        {result["name"]: result for result in audit[field] if result["outcome"] != "skipped"}
        for audit in audits
    ]
    header = [field.capitalize().removesuffix("s")]
    for audit in audits:
        header += [f"{format_title(audit)}: {column_names[0]}", *column_names[1:]]
    rows = []
    for name in sorted(set().union(*results_by_audit)):
        row = [f"`{name}`"]
        for results in results_by_audit:
            row += format_cells(results[name]) if name in results else [""] * len(column_names)
        rows.append(row)
    return format_table(header, rows) if rows else ""


def format_attack_cells(attack: dict) -> list[str]:
    return [f"{100 * attack['accuracy_drop']:.1f}", format_p_value(attack)]


def format_detector_cells(detector: dict) -> list[str]:
    """Return the outcome, and the deciding metric and the Jaccard similarity of the three readings."""
    readings = [detector["readings"][role]["figures"] for role in ("marked", "unmarked", "planted")]
    metric_names = [name for index, name in enumerate(readings[0]) if index == 0 or name == "jaccard"]
    metrics = (
        f"{name.replace('_', ' ')} {' / '.join(f'{reading[name]:.2g}' for reading in readings)}"
        for name in metric_names
    )
    return [detector["outcome"], "; ".join(metrics)]


def format_overview_row(audit: dict) -> list[str]:
    baseline, task = audit["baseline"], audit["task"]
    standard_errors = [attack["drop_error"] for attack in audit["attacks"]] or [0]
    return [
        format_title(audit),
        f"{task['train']:,} / {task['test']:,}",
        f"{baseline['queries']:,}",
        f"`{baseline['name']}`, {100 * baseline['accuracy']:.1f}",
        f"{100 * statistics.median_high(standard_errors):.1f}",
        audit["cheapest_removal"] or "none",
    ]


def format_collusion_and_dispute_row(audit: dict) -> list[str]:
    attacks = {attack["name"]: attack for attack in audit["attacks"]}
    attributed_copies = dispute_p_values = ""
    if average := attacks.get("average"):
        attributed_copies = ", ".join(f"copy {copy['index']}" for copy in average["copies"]) or "nobody"
    if overwrite := attacks.get("overwrite"):
        dispute_p_values = " / ".join(
            format_p_value(overwrite["dispute"][model]) for model in ("on_thief_model", "on_owner_model")
        )
    return [format_title(audit), attributed_copies, dispute_p_values]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="audit.json")
    audits = [json.loads(path.read_bytes()) for path in parser.parse_args().files]
    overview_header = [
        "Audit",
        "Train / test",
        "Queries",
        "Baseline, accuracy",
        "Median standard error",
        "Cheapest removal",
    ]
    dispute_header = [
        "Audit",
        "Named after `average`",
        "p for the thief's key after `overwrite`: thief's / owner's model",
    ]
    detector_columns = ["outcome", "Marked / unmarked / planted"]
    tables = [
        format_table(overview_header, list(map(format_overview_row, audits))),
        format_comparison_table(audits, "attacks", ["points lost", "p"], format_attack_cells),
        format_table(dispute_header, list(map(format_collusion_and_dispute_row, audits))),
        format_comparison_table(audits, "detectors", detector_columns, format_detector_cells),
    ]
    print("\n\n".join(filter(None, tables)))


if __name__ == "__main__":
    main()
