"""Replaces the output that the tutorials and the README show with what their commands print on this machine.

    PYTHONPATH=tests python -m tutorials.refresh [PAGE.md ...]

An output that still agrees is left as it is, with its omissions. One that does not is replaced whole, so cut it short
again if it was, and read the prose around it.
"""

import argparse
import tempfile
from pathlib import Path

from tutorials.blocks import PAGES, PROMPT, read_blocks
from tutorials.following import agrees, follow


def refresh(page):
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder:
        followed = list(follow(read_blocks(text), Path(folder)))
    # From the end, so that the places of the earlier blocks stay true.
    for block, outputs in reversed(followed):
        body = ""
        for command, printed in zip(block.commands, outputs, strict=True):
            shown = command.shown
            if not agrees(shown, printed):
                print(f"{page.name}: new output for `{command.line}`")
                shown = "".join(f"{line.rstrip()}\n" for line in printed.strip("\n").splitlines())
            body += f"{PROMPT}{command.line}\n{shown}"
        start, end = block.span
        text = text[:start] + body + text[end:]
    page.write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    for page in parser.parse_args().pages:
        refresh(page)


if __name__ == "__main__":
    main()
