"""The links between the manual's pages work, and the index lists every page."""

import re

from tests.docs.examples import PAGE_PATHS, PAGES

_LOCAL_LINK = re.compile(r"(?<!\[)\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def links_of(page_path):
    """Yields the target file and the anchor of each link that stays inside the repository."""
    for name, anchor in _LOCAL_LINK.findall(page_path.read_text()):
        yield (page_path.parent / name if name else page_path), anchor


def anchors_of(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    broken = [
        f"{page}: {target.name}#{anchor}"
        for page, path in PAGES.items()
        for target, anchor in links_of(path)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_no_two_pages_have_the_same_name():
    """The tests look pages up by name, so a second page of one name would go untested."""
    assert sorted(PAGES.values()) == sorted(PAGE_PATHS)


def test_the_index_lists_every_page():
    listed = {target.resolve() for target, _ in links_of(PAGES["docs/README.md"])}
    missing = {page for page, path in PAGES.items() if path.resolve() not in listed}
    assert missing == {"README.md", "docs/README.md"}
