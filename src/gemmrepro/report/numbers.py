"""Figures as a reader writes them."""

import math
import re


def number(value: float, digits: int = 3) -> str:
    """To that many significant digits. A whole number below a billion is never given an exponent."""
    if 1000 <= abs(value) < 1e9 and digits <= len(str(int(abs(value)))):
        return f"{value:,.0f}"
    return re.sub(r"e([-+])0", r"e\1", f"{value:,.{digits}g}")


def element_value(value: float) -> str:
    """With the nine digits that tell any two fp32 numbers apart."""
    if math.isfinite(value):
        return f"{value:.9g}"
    return "NaN" if math.isnan(value) else "infinity" if value > 0 else "-infinity"


def counted(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"
