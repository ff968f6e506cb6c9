"""The MkDocs site builds, has every public name in its reference, and rejects a broken link."""

import json
import re
import shutil
from importlib import import_module

import pytest

import jacobiconv_fast as jf
from tests.processes import ROOT, python

pytest.importorskip("mkdocs")


def build_site(root, site_directory):
    return python("-m", "mkdocs", "build", "-s", "-f", root / "mkdocs.yml", "-d", site_directory)


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    process = build_site(ROOT, directory)
    assert process.returncode == 0, process.stderr
    return directory


def test_reference_has_every_public_name(site_directory):
    page = (site_directory / "docs/reference.html").read_text("utf-8")
    paths = re.findall(r'<h\d id="jacobiconv_fast\.([\w.]+)"', page)
    expected = {"tune", "plot_responses", "plot_bases", "precompute_terms", "to_module", "best"}
    for name in jf.__all__:
        is_module = name in jf._SUBMODULES
        expected.update(import_module(f"jacobiconv_fast.{name}").__all__ if is_module else [name])
    assert expected - {path.split(".")[-1] for path in paths} == set()


def test_search_covers_readme_and_reference(site_directory):
    index = json.loads((site_directory / "search/search_index.json").read_bytes())
    locations = {entry["location"] for entry in index["docs"]}
    assert "index.html#limits" in locations
    assert "docs/reference.html#jacobiconv_fast.nn.JacobiConv" in locations


def test_pages_load_no_remote_resource(site_directory):
    for path in site_directory.rglob("*.html"):
        page = path.read_text("utf-8")
        assert re.findall(r'<(?:script|link|img)[^>]+"(?:https?:)?//[^>]*>', page) == [], path.name


def test_broken_link_fails_build(tmp_path):
    root = tmp_path / "repository"
    for name in ("docs", "examples", "bench/results", "jacobiconv_fast"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("mkdocs.yml", "README.md", "CHANGELOG.md", "CITATION.cff", "LICENSE"):
        shutil.copy(ROOT / name, root)
    with (root / "README.md").open("a", encoding="utf-8") as readme:
        readme.write("\n[a page](docs/missing-page.md) [an anchor](docs/api.md#missing-anchor)\n")
    process = build_site(root, tmp_path / "site")
    assert process.returncode != 0
    page_warning, anchor_warning = re.findall(r"^WARNING.*", process.stderr, re.M)
    assert "missing-page.md" in page_warning
    assert "#missing-anchor" in anchor_warning
