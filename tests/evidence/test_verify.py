import io
import json
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from evidence_cases import CASE, contents, edited_run, gemmrepro, project, rezip

from gemmrepro.evidence import archive
from gemmrepro.evidence.bundle import manifest, rejudging
from gemmrepro.evidence.bundle.opening import opened
from gemmrepro.evidence.bundle.reply import sentences
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, table, write_tables

RUN = "runs/cpu/host/tail/run.jsonl.xz"


def forged(bundle, judgement=lambda claim: None, point=lambda line: None, drop_outputs=False):
    """Judgements and runs are edited, and then every table, text and checksum is made to fit them."""

    def edit(lines):
        for line in lines[1:]:
            point(line)
            for output in line["outputs"]:
                judgement(output["screen"])

    members = contents(bundle)
    claims = json.loads(members["judgements.json"])
    for claim in claims:
        judgement(claim["judgement"])
    members |= {RUN: edited_run(members[RUN], edit), "judgements.json": json.dumps(claims).encode()}
    with opened(rezip("forged.zip", members)) as (forgery, described):
        for path in forgery.folder.glob("outputs/*") if drop_outputs else []:
            path.unlink()
        write_tables(table(forgery.rows[0], RESULTS), table(forgery.rows[1], COMPARISONS), forgery.folder)
        for name, text in forgery.texts().items():
            (forgery.folder / name).write_bytes(text.encode())
        listed = [name for name in archive.members(forgery.folder) if name != "manifest.json"]
        described = described.model_dump() | {"finding": sentences(forgery.findings), "members": listed}
        archive.seal(forgery.folder, archive.BUNDLE, described, Path("forged.zip"))
    return "forged.zip"


@pytest.fixture(params=["this build", "another build"])
def same_build(request, monkeypatch):
    if request.param == "another build":
        monkeypatch.setattr(manifest, "build", lambda: "0" * 16)
    return request.param == "this build"


def test_a_bundle_verifies_and_so_does_a_forgery_that_changes_nothing(bundle, same_build):
    for path in (bundle, forged(bundle)):
        status, output = gemmrepro("verify", path)
        assert status == 0 and "6 of the 6 rows" in output and "k = 32 to 39" in output


def if_defect(edit):
    return lambda claim: claim["verdict"] == "defect" and edit(claim)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (if_defect(lambda claim: claim.update(verdict="rounding")), "given as rounding, but it is defect"),
        (lambda claim: claim.update(verdict="defect"), "given as defect, but it is rounding"),
        (if_defect(lambda claim: claim["errors"].update(max_abs=1e-7)), "error figure max_abs"),
        (if_defect(lambda claim: claim["element"].update(got=1.0)), "element to check by hand"),
        (if_defect(lambda claim: claim["where"].update(k=[[0, 7]])), "where"),
        (if_defect(lambda claim: claim.update(replay={"plan": "fma out=fp32", "description": ""})), "its bits"),
    ],
)
def test_an_edited_judgement_fails_though_everything_else_fits_it(bundle, same_build, edit, complaint):
    status, output = gemmrepro("verify", forged(bundle, edit))
    assert status == 1 and complaint in output


def test_an_edited_difference_fails(bundle, same_build):
    def hide(line):
        for gap in (gap for row in line["differences"] for gap in row):
            gap.update(differing=0, max_diff=0.0)

    status, output = gemmrepro("verify", forged(bundle, point=hide))
    assert status == 1 and "the difference of mine and reference" in output


@pytest.mark.parametrize(
    ("name", "column", "value"),
    [("results", "verdict", "rounding"), ("results", "max_error", 0.0), ("comparisons", "symptom", "not-reproduced")],
)
def test_an_edited_table_fails(bundle, same_build, name, column, value):
    members, file = contents(bundle), io.BytesIO()
    data = pq.read_table(io.BytesIO(members[f"{name}.parquet"]))
    pq.write_table(pa.Table.from_pylist([row | {column: value} for row in data.to_pylist()], data.schema), file)
    status, output = gemmrepro("verify", rezip("b.zip", members | {f"{name}.parquet": file.getvalue()}))
    assert status == 1 and f"`{column}`" in output


@pytest.mark.parametrize(
    ("old", "new"), [(b"32 to 39", b"0 to 7"), (b"| reproduced |", b"| not-run |"), (b"]` = ", b"]` = 1")]
)
def test_an_edited_reply_fails(bundle, same_build, old, new):
    members = contents(bundle)
    status, output = gemmrepro("verify", rezip("b.zip", members | {"reply.md": members["reply.md"].replace(old, new)}))
    assert status == 1 and "reply.md" in output


@pytest.mark.parametrize("name", ["report.html", "repro.py"])
def test_other_texts_are_compared_only_with_their_own_build(bundle, same_build, name):
    members = contents(bundle)
    status, output = gemmrepro("verify", rezip("b.zip", members | {name: members[name] + b"\n"}))
    assert (status, "rest on hashes alone" in output) == ((1, False) if same_build else (0, True))


def test_a_judge_that_words_a_cause_otherwise_must_be_another_builds(bundle, same_build, monkeypatch):
    judge = rejudging.judged
    monkeypatch.setattr(rejudging, "judged", lambda *a, **k: replace(judge(*a, **k), cause="In other words."))
    assert gemmrepro("verify", bundle)[0] == (1 if same_build else 0)


@pytest.mark.parametrize(
    ("verdict", "explanations", "status"), [("rounding", [["partials"]], 0), ("defect", [["partials"]], 3)]
)
def test_a_stricter_judge_refutes_no_earlier_bundle(bundle, same_build, monkeypatch, verdict, explanations, status):
    def stricter(*arguments, judge=rejudging.judged, **options):
        found = judge(*arguments, **options)
        return replace(found, verdict="inconclusive", explanations=explanations) if found.verdict == verdict else found

    monkeypatch.setattr(rejudging, "judged", stricter)
    exit_status, output = gemmrepro("verify", bundle)
    assert (exit_status, "is now judged as inconclusive" in output) == ((1, False) if same_build else (status, True))


def test_without_its_output_a_defect_is_not_verified_and_cannot_be_called_flawless(bundle):
    status, output = gemmrepro("verify", forged(bundle, drop_outputs=True))
    assert status == 3 and "These 1 rest on hashes alone" in output and "mine at K = 40" in output
    flawless = if_defect(lambda claim: claim.update(verdict="rounding", errors=claim["errors"] | {"misrounded": 0}))
    integers = project(Path(), CASE + "a: {integers: [1, 9]}\nb: {integers: [1, 9]}\n")
    gemmrepro("evidence", integers, "-o", ".")
    status, output = gemmrepro("verify", forged("tail.zip", flawless, drop_outputs=True))
    assert status == 1 and "has another hash" in output


def with_case(bundle, old, new):
    members = contents(bundle)
    text = members["case/tail.yaml"].decode()
    assert old in text
    return rezip("b.zip", members | {"case/tail.yaml": text.replace(old, new).encode()})


@pytest.mark.parametrize("name", ["{here}/secret.py", "../../secret.py", "tail/../../../secret.py", "~/secret.py"])
def test_a_case_can_name_no_file_outside(bundle, name, tmp_path):
    Path("secret.py").touch()
    status, output = gemmrepro("verify", with_case(bundle, "tail/kernels.py", name.format(here=tmp_path)))
    assert status == 1 and "the case names the file" in output


def test_a_case_that_would_make_endless_rows_is_refused(bundle):
    variants = "".join(f"  v{i}: {{problem: {{m: 1..10000}}}}\n" for i in range(16))
    controls = "".join(f"  c{i}: {{mine: {{m: 1}}}}\n" for i in range(15))
    status, output = gemmrepro(
        "verify", with_case(bundle, "controls:\n", f"variants:\n{variants}controls:\n{controls}")
    )
    assert status == 2 and "more than 5,000,000 rows" in output


def test_outputs_that_would_take_endless_work_are_refused(bundle, monkeypatch):
    monkeypatch.setattr(rejudging.limits, "ELEMENTS", 100)
    status, output = gemmrepro("verify", bundle)
    assert status == 2 and "past the limit" in output
