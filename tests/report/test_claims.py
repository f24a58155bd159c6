"""Each figure and comparison in the findings of the recorded runs follows from their rows."""

import html
import re

import pytest
from recorded_rows import CASES, recorded_data, recorded_findings, recorded_rows
from report.claims import Reader
from rows import section

from gemmrepro.report.page import page
from gemmrepro.report.wording import paragraphs

pytestmark = pytest.mark.slow

PARTS = ["verdict.summary", "why.text", "shapes.text", "versions.text", "advice.text"]


def without_quotations(text, name):
    """What the page quotes is the word of the judge, a library or the case, and must be just what those say."""
    case, results, _ = recorded_rows(name)
    quoted = {row[column] for row in results for column in ("cause", "reason")}
    for backends in case.backends.values():
        for backend in backends.values():
            quoted |= {backend.label, backend.known_cause(["partials"])}
    for trial in recorded_findings(name).trials:
        for change in (change for setting in trial.settings for change in setting.changes):
            quoted |= {change.verb if any(map(str.isdigit, change.verb)) else "", change.code, change.rest}
    for quotation in sorted(filter(None, quoted), key=len, reverse=True):
        text = text.replace(quotation, "QUOTED")
    return text


def unchecked_figures(reader, texts, name):
    left = " ".join(reader.read(without_quotations(text, name)) for text in texts)
    return re.findall(r".{0,40}\d.{0,40}", re.sub(r"`[\w+-]+`", "", left))


def about_the_first_example(reader):
    reader.subjects, reader.variant, reader.control = reader.symptom.subjects, "", None
    reader.environment, reader.point = reader.examples.get("", (None, None))


@pytest.mark.parametrize("name", CASES)
def test_the_rows_bear_out_each_figure_and_comparison(name):
    found, reader = recorded_findings(name), Reader(*recorded_rows(name))
    shown = html.unescape(re.sub(r"<.*?>", "", re.sub(r"</?code>", "`", page([section(recorded_data(name))]))))
    for part in PARTS:
        texts = paragraphs(part, found)
        assert all(text in shown for text in texts)
        about_the_first_example(reader)
        assert unchecked_figures(reader, texts, name) == []
    for outcome in found.outcomes:
        about_the_first_example(reader)
        reader.environment = outcome.environment.place, outcome.environment.toolkit
        texts = [text for text in paragraphs("outcomes.evidence", outcome, found) if "did not run" not in text]
        assert unchecked_figures(reader, texts, name) == []


@pytest.mark.parametrize(
    ("part", "right", "wrong"),
    [
        ("verdict.summary", "largest error of 8", "largest error of 40"),
        ("verdict.summary", "5 of the 11", "6 of the 11"),
        ("shapes.text", "114 of 7,499", "115 of 7,499"),
        ("shapes.text", "a multiple of 64", "a multiple of 128"),
        ("versions.text", "first bad one is cuBLAS 12.6.3.3", "first bad one is cuBLAS 12.6.4.1"),
        ("versions.text", "15 became wrong and 5", "5 became wrong and 15"),
        ("versions.text", "compared only at K = 11528", "compared only at K = 11520"),
        ("advice.text", "under CUDA 12.0 and 12.4.", "under CUDA 12.4."),
        ("advice.text", "from 40 to 0", "from 8 to 0"),
        ("advice.text", "times as long, and ", "times as long, and 1"),
    ],
)
def test_a_wrong_claim_is_caught(part, right, wrong):
    text = " ".join(paragraphs(part, recorded_findings("split-k-tail")))
    assert right in text
    with pytest.raises(AssertionError, match="the rows do not bear out"):
        Reader(*recorded_rows("split-k-tail")).read(text.replace(right, wrong))
