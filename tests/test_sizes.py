import pytest

from sdmacoll._base.sizes import format_bytes, parse_size


@pytest.mark.parametrize(
    ("text", "value"),
    [("0", 0), ("8192", 8192), ("4k", 4096), ("1M", 1 << 20), (" 1.5 GiB", 3 << 29), ("2KB", 2048)],
)
def test_sizes_as_people_type_them(text, value):
    assert parse_size(text) == value


@pytest.mark.parametrize("text", ["", "-1", "1.5", "k", "4x", "1e3", "4 k k"])
def test_other_text_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="such as 8192, 4k or 1M"):
        parse_size(text)


def test_formatting():
    assert list(map(format_bytes, [0, 1023, 1024, 3 << 19])) == [
        "0 B",
        "1023 B",
        "1 KiB",
        "1.5 MiB",
    ]
