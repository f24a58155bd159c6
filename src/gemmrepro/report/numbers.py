"""Figures as a reader writes them."""

import re


def number(value: float, digits: int = 3) -> str:
    """To that many significant digits. A whole number below a billion is never given an exponent."""
    if 1000 <= abs(value) < 1e9 and digits <= len(str(int(abs(value)))):
        return f"{value:,.0f}"
    return re.sub(r"e([-+])0", r"e\1", f"{value:,.{digits}g}")


def counted(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"
