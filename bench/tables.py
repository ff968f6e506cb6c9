"""The table writer: fills each `<!-- table: NAME -->` block of the docs from the result store.

`python -m bench.tables NAME...` prints tables, including those that no page shows.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from bench import ROOT, import_suite, store

_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def format_table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    """A Markdown table with every column but the first aligned right."""
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_caption(hardware: str, section: dict[str, Any]) -> str:
    if "driver" in section:
        hardware += f", driver {section['driver']}; Triton {section['triton']}"
    return f"\n*{hardware}; PyTorch {section['torch']}; commit {section['commit']}.*\n"


def collect_tables() -> dict[str, str]:
    """Each block's content by name: a table for each file that has it. A GPU's is `gpu-NAME`."""
    blocks = defaultdict(list)
    for path in sorted(store.RESULTS_DIRECTORY.glob("*.json")):
        content = store.load_file(path)
        for suite, section in content["suites"].items():
            prefix = "gpu-" if "driver" in section else ""
            caption = _format_caption(content["hardware"], section) if "hardware" in content else ""
            cases = store.index_records(section["records"])
            for name, table in import_suite(suite).build_tables(cases).items():
                blocks[prefix + name].append(f"{table}\n{caption}")
    return {name: "\n".join(tables) for name, tables in blocks.items()}


def fill_tables(text: str, tables: dict[str, str]) -> str:
    """Replace the content of each block in `text`. A block with no stored results is emptied."""
    return _BLOCK.sub(lambda match: match[1] + tables.get(match[2], ""), text)


def update_docs(suites: list[str]) -> None:
    """Rewrite every table in the README and the docs, and redraw the figures of `suites`."""
    tables = collect_tables()
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        page.write_text(fill_tables(page.read_text("utf-8"), tables), "utf-8")
    for path in store.RESULTS_DIRECTORY.glob("*.json"):
        for suite, section in store.load_file(path)["suites"].items():
            if suite in suites and (draw := getattr(import_suite(suite), "draw_figure", None)):
                draw(store.index_records(section["records"]), path)


def print_tables(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Print the tables NAMES from the stored results, or with no NAMES list the tables."""
    tables = collect_tables()
    if unknown := [name for name in names or [] if name not in tables]:
        raise typer.BadParameter(f"table {unknown[0]!r} is not one of {', '.join(sorted(tables))}")
    print(*(map(tables.get, names) if names else sorted(tables)), sep="\n")


if __name__ == "__main__":
    typer.run(print_tables)
