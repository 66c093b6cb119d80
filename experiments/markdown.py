"""Markdown for the generated parts of the docs."""

from collections.abc import Sequence


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]], labels: int = 1) -> str:
    """The first `labels` columns are aligned to the left, and the others to the right."""
    rule = ["---" if column < labels else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))
