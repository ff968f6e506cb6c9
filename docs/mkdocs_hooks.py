"""Gives the site the repository's layout, so that one relative link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINKED_PATTERNS = (
    *("README.md", "CHANGELOG.md", "CITATION.cff", "LICENSE"),
    *("bench/results/*", "examples/*.py"),
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Move the files of `docs_dir` under docs/, and add those that match `LINKED_PATTERNS`."""
    paths = [path for pattern in LINKED_PATTERNS for path in sorted(ROOT.glob(pattern))]
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
        if not file.inclusion.is_excluded():
            paths.append(ROOT / "docs" / file.src_path)
    for path in paths:
        source_uri = path.relative_to(ROOT).as_posix()
        files.append(File(source_uri, str(ROOT), config.site_dir, config.use_directory_urls))
    return files
