"""The tutorials and the README's example print what they show. After a change of wording, run refresh.py."""

import pytest
from tutorials.blocks import PAGES, read_blocks
from tutorials.following import agrees, follow
from tutorials.refresh import refresh

SMALL_PAGE = """\
```text file=answer.txt
the sum is
41
```

```diff file=answer.txt
 the sum is
-41
+42
```

```console exits=3
$ cat answer.txt
the sum is 40
$ exit 3
```
"""


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_each_command_prints_what_the_page_shows(page, tmp_path):
    for block, outputs in follow(read_blocks(page.read_text()), tmp_path):
        for command, printed in zip(block.commands, outputs, strict=True):
            assert agrees(command.shown, printed), f"`{command.line}` printed:\n{printed}\nand not:\n{command.shown}"


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_a_tutorial_has_no_block_that_is_never_run(page):
    blocks = read_blocks(page.read_text())
    assert [block.body for block in blocks if block.language != "console" and "file" not in block.options] == []


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("1 fault in 300 calls (5.0 s)\n", "1 fault in\n  300 calls (17.3 s)\n", True),
        ("first\n...\nlast\n", "first\nsecond\nthird\nlast\n", True),
        ("first\nlast\n", "first\nsecond\nlast\n", False),
        ("mean error 0.0277\n", "mean error 0.0276\n", False),
        ("takes 3\n  times as long\n", "takes 2.9 times as long\n", True),
        ("6 slices\n", "7 slices\n", False),
        ("", "a warning\n", False),
    ],
)
def test_only_times_line_breaks_and_marked_omissions_may_differ(shown, printed, expected):
    assert agrees(shown, printed) == expected


def test_refreshing_replaces_stale_output(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(SMALL_PAGE)
    refresh(page)
    assert page.read_text() == SMALL_PAGE.replace("the sum is 40", "the sum is\n42")


def test_a_command_with_another_exit_status_fails(tmp_path):
    with pytest.raises(AssertionError, match="`exit 3` exited with 3"):
        list(follow(read_blocks(SMALL_PAGE.replace(" exits=3", "")), tmp_path))
