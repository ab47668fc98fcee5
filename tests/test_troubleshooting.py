"""The page quotes only messages that exist."""

import re

from support.launch import ROOT


def test_every_quoted_message_stands_in_the_source():
    files = [*ROOT.glob("sdmacoll/**/*.py"), *ROOT.glob("sdmacoll/**/*.pyx")]
    files += ROOT.glob("csrc/host/*.cpp")
    # Adjacent string literals are one text.
    sources = [re.sub(r'"\s*\n\s*f?"', "", file.read_text()) for file in files]
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`.*?`) \|", page, re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall("`(.*?)`", cell)]
    assert len(quotes) > 50

    def stands(quote):
        pattern = re.compile(".*".join(map(re.escape, quote.split("…"))))
        return any(map(pattern.search, sources))

    assert [quote for quote in quotes if not stands(quote)] == []
