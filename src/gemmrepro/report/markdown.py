"""Text for Markdown, in which a user's words stay words."""

import re

_LONGEST_PARAGRAPH = 1500


def markdown(text: str) -> str:
    """One line. What stands between backticks is code; nothing else is markup, a link or a mention."""
    plain = "".join(c if c.isprintable() else " " for c in text)
    if len(plain) > _LONGEST_PARAGRAPH:
        plain = plain[:_LONGEST_PARAGRAPH] + "..."
    parts = re.split(r"(`[^`|]+`)", plain)
    for index in range(0, len(parts), 2):
        escaped = re.sub(r"[\\`*\[\]<|~$&]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[#+=>-]", r"\\\g<0>", parts[index])
        parts[index] = re.sub(r"[@#](?=\w)|:(?=//)|(?<=www)\.", "\\g<0>\N{WORD JOINER}", escaped)
    return "".join(parts)
