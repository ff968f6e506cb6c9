"""In the README and the docs, examples run, links resolve, and tables match the stored results."""

import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from bench import tables
from jacobiconv_fast import __version__
from jacobiconv_fast.cli import app
from tests.processes import ROOT, torchrun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/getting-started.md"
# A Gloo thread that outlives the program aborts it, but only now and then.
NO_GLOO_THREADS = """
from pathlib import Path
threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
assert not [name for name in threads if "gloo" in name], threads
"""


def extract_examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and extract_examples(page)],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    code = extract_examples(page)
    if code.startswith("# torchrun"):
        (tmp_path / "example.py").write_text(code + NO_GLOO_THREADS, "utf-8")
        job = torchrun(2, tmp_path / "example.py")
        assert job.returncode == 0, job.stderr
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(code, page.name, "exec"), {"__name__": "example"})


def run_command(line):
    """Run a `jacobiconv` command, with an optional `> FILE`, and return its standard output."""
    command, _, file_name = line.partition(" > ")
    program, *arguments = shlex.split(command, comments=True)
    assert program == "jacobiconv"
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    if file_name:
        Path(file_name).write_text(result.stdout, "utf-8")
    return result.stdout


def list_words_by_line(output):
    """Drop numbers and spacing, which differ between machines."""
    return {tuple(re.findall(r"[A-Za-z_]{2,}", line)) for line in output.splitlines()}


def test_tutorial_and_readme_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL.read_text("utf-8"), re.M | re.S)
    for language, code in blocks:
        if language == "python":
            exec(compile(code, TUTORIAL.name, "exec"), {"__name__": "example"})
            output = capsys.readouterr().out
        elif language == "sh":
            output = "".join(map(run_command, code.splitlines()))
        else:  # an excerpt of the previous block's output
            assert list_words_by_line(code) - list_words_by_line(output) == set()
    assert Path("plots/responses.png").is_file()
    (command,) = re.findall(r"^jacobiconv .*", PAGES[0].read_text("utf-8"), re.M)
    assert "Saved" in run_command(f"{command} --seeds 1 --epochs 5 --overwrite")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_tables_are_filled(page):
    text = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    # Only a GPU can fill the tables that are named for it.
    assert re.findall(r"<!-- table: (?!gpu-)(\S+) -->\n<!-- end -->", text) == []


def test_tables_match_stored_results():
    stored_tables = tables.collect_tables()
    for page in PAGES:
        text = page.read_text("utf-8")
        assert tables.fill_tables(text, stored_tables) == text, page.name


def test_tables_that_pages_name_can_be_printed(capsys):
    text = "".join(page.read_text("utf-8") for page in PAGES)
    commands = re.findall(r"-m bench\.tables ([a-z][\w -]+)|`(study-[\w-]+)`", text)
    names = " ".join(map("".join, commands)).split()
    tables.print_tables(names)
    assert capsys.readouterr().out.count("\n| --- |") == len(names) > 0
    with pytest.raises(typer.BadParameter, match="'missing' is not one of"):
        tables.print_tables(["missing"])


def test_citation_has_current_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == __version__


def test_readme_links_to_every_page():
    linked_names = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text("utf-8"), re.M)
    assert sorted(linked_names) == [page.name for page in PAGES[1:]]
