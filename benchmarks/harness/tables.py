"""Markdown tables, as the docs show them."""

from itertools import chain


def format_table_lines(header, rows):
    return ("| " + " | ".join(map(str, row)) + " |" for row in chain([header, ["---"] * len(header)], rows))


def print_table(header, rows):
    """Print each row as soon as `rows` yields it."""
    for line in format_table_lines(header, rows):
        print(line, flush=True)
    print()
