import html
import json
import os
import re
import shutil
import subprocess

import pytest
from rows import CUBLAS, DEFECT, case_of, environment, rows

from gemmrepro.report import page
from gemmrepro.report.plot import line, size_scale, sweep_scale
from gemmrepro.report.section import section

HOSTILE = '</title><script>document.title="run"</script><img src=x onerror=alert(1)> {{ 7*7 }} & "\'' + "W" * 150

# Loads the page at a phone's width, and writes what the browser made of it.
PROBE = """<iframe src="report.html" width="360" height="700" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
    title: page.title, headings: all('.case h2').map(each => each.textContent), log: all('pre')[0].textContent,
    active: all('script, img, [onerror], [src], link').length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    lines: all('.plot polyline').filter(each => each.getBoundingClientRect().width > 100).length,
    dead: all('a[href^=\\'#\\']').filter(each => !page.getElementById(each.hash.slice(1))).length,
})"></iframe>"""
CORNER_PROBE = """<iframe src="report.html" width="1280" height="700" onload="
const page = this.contentDocument, last = selector => [...page.querySelectorAll('.matrix ' + selector)].pop();
const onTop = cell => {
    const box = cell.getBoundingClientRect();
    return cell.contains(page.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
};
last('td').scrollIntoView({block: 'end', inline: 'end'});
document.body.textContent = JSON.stringify({
    seen: ['td', 'thead th', 'tbody th'].map(last).map(onTop),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""


def wrong_at_8(row):
    return DEFECT if (row["implementation"], row["m"]) == ("ours", 8) else None


def render(case, change=wrong_at_8, environments=None):
    return page.render_case(case, *rows(case, change, environments))


def in_a_browser(folder, text, probe):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    (folder / "report.html").write_text(text, encoding="utf-8")
    (folder / "probe.html").write_text(probe)
    flags = ["headless", "disable-gpu", "allow-file-access-from-files", f"user-data-dir={folder}/profile", "dump-dom"]
    flags += ["no-first-run", "disable-background-networking", "disable-component-update", "disable-sync"]
    flags += ["disable-quic"] + ["no-sandbox"] * (os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags), (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_in_a_browser_hostile_text_stays_text_and_the_page_fits_a_phone(tmp_path):
    sides = {"ours": {"backend": "cublaslt", "label": HOSTILE}, "theirs": {"backend": "cublas"}}
    case = case_of(title=HOSTILE, implementations=sides, assumptions=[HOSTILE], ticket={"summary": HOSTILE})
    crash = {"status": "failed", "reason": HOSTILE, "log": HOSTILE}
    text = render(case, lambda row: crash if row["m"] == 1 else {"kernels": [HOSTILE]} | (wrong_at_8(row) or {}))
    seen = in_a_browser(tmp_path, text, PROBE)
    assert (seen["title"], seen["headings"], seen["log"]) == (f"gemmrepro: {HOSTILE}", [HOSTILE], HOSTILE)
    assert (seen["active"], seen["overflow"], seen["dead"]) == (0, 0, 0)
    assert seen["lines"] >= 3


def test_the_last_cell_of_a_large_matrix_is_seen_with_its_case_and_its_toolkit(tmp_path):
    places = [environment(toolkit, f"GPU {number}") for number in range(4) for toolkit in CUBLAS]
    cases = (case_of(f"case-{number}") for number in range(20))
    text = page.render([section(case, *rows(case, wrong_at_8, places), lambda _: None) for case in cases])
    assert in_a_browser(tmp_path, text, CORNER_PROBE) == {"seen": [True] * 3, "overflow": 0}


def test_the_page_says_first_where_its_runs_came_from():
    def origin(**fields):
        return re.search('id="origin">(.*?)</p>', render(case_of(), environments=[environment("12.6", **fields)]))[1]

    assert origin(recorded=True).startswith("No GPU ran anything for this report")
    assert "own runs were measured on NVIDIA H100 80GB HBM3 with driver 580.95.05" in origin(recorded=False)
    assert "Nothing here ran on a GPU" in origin(machine="cpu", gpu=None, driver=None, device="cpu")


def test_every_part_that_names_an_implementation_has_its_note():
    sides = {"ours": {"backend": "cublaslt", "label": "our rewrite"}, "theirs": {"backend": "cublas"}}
    case = case_of(implementations=sides, controls={"less": {"ours": {"workspace": 0}}})
    parts = [part for part in re.split("<h[23]>", render(case)) if "<code>ours" in part]
    assert len(parts) >= 6
    assert all("our rewrite" in part for part in parts)


def test_a_case_that_ran_nowhere_renders_as_not_run():
    text = render(case_of(), lambda row: {"status": "not-run", "reason": "no GPU"}).partition("<main>")[2]
    assert set(re.findall(r'class="badge ([\w-]+)', text)) == {"not-run"}


def test_with_no_kept_output_the_map_shows_the_verdicts_rows():
    text = render(case_of(), lambda row: wrong_at_8(row) and DEFECT | {"where": '{"rows": [[2, 3]]}'})
    assert "From its verdict" in text and 'd="M0 2h8v2H0z"' in text


def test_past_its_budget_a_page_keeps_every_answer_and_says_what_it_left_out(monkeypatch):
    monkeypatch.setattr(page, "DETAIL_BUDGET", 1)
    text = page.render(
        [section(case, *rows(case, wrong_at_8), lambda _: None) for case in map(case_of, ("first", "second"))]
    )
    assert (text.count("<dt>Why?</dt>"), text.count("<h3>Plots</h3>"), text.count("left out, to keep")) == (4, 1, 1)


def test_a_thinned_sweep_keeps_its_one_outlier():
    points = [(k, 8.0 if k == 11528 else 0.0) for k in range(8, 60000, 8)]
    x, y = sweep_scale(k for k, _ in points), size_scale(error for _, error in points)
    drawn = line(0, points, x, y).points.split()
    assert len(drawn) < 50 and f"{x.at(11528)},{y.at(8)}" in drawn
