"""Reads the steps of a tutorial from its Markdown.

A fenced block is a step if its first line has one of these forms. A reader sees none of the words after the language.

    ```python file=kernel.py    writes that file. Any language but diff will do
    ```diff file=kernel.py      edits that file
    ```console                  runs each line that starts with "$ ". The lines below it are its standard output

A console block may also say `exits=1`, which is the exit status of its last command. All others must exit with 0.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/tutorials/*.md"))]
PROMPT = "$ "

# A block ends at a fence as long as its first, so one of four backticks can show Markdown that has fences of three.
_FENCED = re.compile(r"^(?P<fence>`{3,})(?P<language>\w+)(?P<words>.*)\n(?P<body>(?s:.*?))^(?P=fence)$", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    line: str
    shown: str
    status: int


@dataclass(frozen=True)
class Block:
    language: str
    options: dict[str, str]
    body: str
    span: tuple[int, int]  # where the body lies in the page

    @property
    def commands(self):
        pieces = re.split(rf"(?m)^{re.escape(PROMPT)}", self.body)[1:]
        statuses = [0] * (len(pieces) - 1) + [int(self.options.get("exits", 0))]
        return [Command(*piece.split("\n", 1), status) for piece, status in zip(pieces, statuses, strict=True)]

    def edited(self, text):
        """`text` after this diff, which must fit it in exactly one place."""
        lines = self.body.splitlines()
        before = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("+"))
        after = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("-"))
        assert text.count(before) == 1, f"this diff does not fit {self.options['file']}:\n{self.body}"
        return text.replace(before, after)


def read_blocks(text):
    blocks = []
    for found in _FENCED.finditer(text):
        words = [word.partition("=") for word in found["words"].split()]
        options = {name: value for name, _, value in words}
        blocks.append(Block(found["language"], options, found["body"], found.span("body")))
    return blocks
