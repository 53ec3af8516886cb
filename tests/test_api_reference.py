"""The API reference is up to date, and leaves nothing out."""

import pytest

from scripts import api_reference


def test_the_reference_is_up_to_date():
    written = {path.name: path.read_text(encoding="utf-8") for path in api_reference.FOLDER.iterdir()}
    wanted = api_reference.pages()
    stale = sorted(name for name in {*written, *wanted} if written.get(name) != wanted.get(name))
    assert stale == [], "Write these again with: make api"


@pytest.mark.parametrize("package", api_reference.PACKAGES)
def test_every_name_and_argument_is_documented(package):
    assert api_reference.missing(package) == []


def test_gaps_are_found():
    class Base:
        """Holds up to `size` items."""

        __module__ = "canter.example"

        def put(self, item):
            """Keep `item`."""

    class Box(Base):
        """A box with a lid, whose `weight` is in `spec.grams`."""

        __module__ = "canter.example"

        def __init__(self, size, lid, grams): ...

        def put(self, item, size): ...

        def weight(self): ...

        def shake(self): ...

    Box.__init__.__module__ = "canter.example"
    gaps = [gap for entry in api_reference.entries("Box", Box, True) for gap in entry.missing()]
    assert gaps == ["Box(lid)", "Box(grams)", "Box.put(size)", "Box.shake"]
