"""The manual's links and source paths lead somewhere, and the index lists every page."""

import re

from tests.docs.examples import PAGE_PATHS, PAGES, ROOT

_LOCAL_LINK = re.compile(r"(?<!\[)\]\((?!https?:)([^)#]*)#?([^)]*)\)")
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
_RELATIVE_PATH = re.compile(r"(?<![\w./$~:-])[\w.][\w./-]*")
_SOURCE = ROOT / "src/torsion"
_PACKAGES = {path.parent.name for path in _SOURCE.glob("*/__init__.py")}
_TOP_DIRECTORIES = {".ci", "benchmarks", "deploy", "docs", "examples", "scripts", "src", "tests"}
_CHECKED_PAGES = PAGES | {"CONTRIBUTING.md": ROOT / "CONTRIBUTING.md"}


def links_of(page_path):
    """Yields the target file and the anchor of each link that stays inside the repository."""
    for name, anchor in _LOCAL_LINK.findall(page_path.read_text()):
        yield (page_path.parent / name if name else page_path), anchor


def anchors_of(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def source_paths_of(page_path):
    """Yields each path of the repository that the page names in a code span or a code block.

    A path starts at the repository's root, at tests or at src/torsion. On the pages for users, a
    Python file outside the known directories is an example of the user's own.
    """
    is_internal = page_path.parent.name == "internals" or page_path.name == "architecture.md"
    for code in _CODE.findall(page_path.read_text()):
        for path in _RELATIVE_PATH.findall(code):
            top, slash, _ = path.partition("/")
            if slash and top in _TOP_DIRECTORIES:
                yield ROOT / path
            elif slash and "/test_" in path:
                yield ROOT / "tests" / path
            elif (slash and top in _PACKAGES) or (is_internal and path.endswith(".py")):
                yield _SOURCE / path


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    broken = [
        f"{page}: {target.name}#{anchor}"
        for page, path in _CHECKED_PAGES.items()
        for target, anchor in links_of(path)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_every_source_or_test_path_that_a_page_names_exists():
    named = [
        (page, source_path)
        for page, path in _CHECKED_PAGES.items()
        for source_path in source_paths_of(path)
    ]
    assert ("life-of-a-job.md", _SOURCE / "commands/pbs/qsub.py") in named
    missing = [f"{page}: {path.relative_to(ROOT)}" for page, path in named if not path.exists()]
    assert not missing, "\n".join(missing)


def test_no_two_pages_have_the_same_name():
    """The tests look pages up by name, so a second page of one name would go untested."""
    assert sorted(PAGES.values()) == sorted(PAGE_PATHS)


def test_the_index_lists_every_page():
    listed = {target.resolve() for target, _ in links_of(PAGES["docs/README.md"])}
    missing = {page for page, path in PAGES.items() if path.resolve() not in listed}
    assert missing == {"README.md", "docs/README.md"}
