"""The order of frames by file name, for directories of images and for label files alike."""

import re
from collections.abc import Sequence
from decimal import Decimal

_DOTTED_NUMBER = re.compile(r"(\d+(?:\.\d+)*)")


def argsort_stems(stems: Sequence[str]) -> list[int]:
    """Return the indices that sort `stems` in natural order, ignoring case. The sort is stable.

    Numbers compare by value: 2 precedes 10, and 0.15 precedes 0.2. If the digits after the dot
    are a counter, as in 1.9 and 1.10, they compare as integers.
    """
    split_stems = [_DOTTED_NUMBER.split(stem.casefold()) for stem in stems]
    numbers = (number for parts in split_stems for number in parts[1::2])
    fractions = {number.partition(".")[2] for number in numbers if number.count(".") == 1} - {"0"}
    # An unpadded fraction has no trailing zero, and an unpadded counter has no leading zero.
    is_counter = any(f.endswith("0") for f in fractions) and all(f[0] != "0" for f in fractions)

    def parse_number(number: str) -> list[Decimal]:
        """Return the sort key of `number`: one decimal, or its dot-separated integers."""
        is_decimal = number.count(".") == 1 and not is_counter
        return [Decimal(number)] if is_decimal else list(map(Decimal, number.split(".")))

    keys = [
        [parse_number(part) if index % 2 else part for index, part in enumerate(parts)]
        for parts in split_stems
    ]
    return sorted(range(len(stems)), key=keys.__getitem__)
