"""However a bundle is damaged, `verify` and `import` end with a status and a message. The helper raises all else."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import yaml
from evidence_cases import contents, gemmrepro, project, rezip
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gemmrepro.evidence.bundle import verifying

quick = settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

ODD = [None, True, -1, 0, 1, 2**70, 0.5, -1.0, 1e308, float("nan"), float("inf"), "", "x", "\0", "\ud800", "../x"]
VALUES = st.sampled_from([*ODD, "defect", "failed", "0" * 64, [], [[]], [1], [[9, 1]], ["x"], {}, {"x": {}}])


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(name, text, data):
    """One value of a JSON, JSON lines or YAML member is replaced or removed."""
    lines = lzma.decompress(text).splitlines() if name.endswith(".xz") else [text]
    documents = list(map(yaml.safe_load if name.endswith(".yaml") else json.loads, lines))
    found = list(places(documents))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    if data.draw(st.integers(0, 4)):
        holder[key] = data.draw(VALUES)
    else:
        del holder[key]
    text = "".join(json.dumps(document) + "\n" for document in documents).encode()
    return lzma.compress(text, preset=0) if name.endswith(".xz") else text


@pytest.mark.slow
@quick
@given(data=st.data())
def test_any_value_in_any_member(bundle, data, monkeypatch):
    monkeypatch.setattr(verifying, "_table", lambda *_: [])  # as if the tables had been made to fit
    members = contents(bundle)
    name = data.draw(st.sampled_from([name for name in members if name.endswith((".json", ".xz", ".yaml"))]))
    path = rezip("b.zip", members | {name: mutated(name, members[name], data)})
    assert gemmrepro("verify", path)[0] in (0, 1, 2, 3)
    project(Path())
    status, _ = gemmrepro("import", path)
    assert status == (0 if Path("results").exists() else 2)
    shutil.rmtree("results", ignore_errors=True)


@pytest.mark.slow
@quick
@given(data=st.data())
def test_any_bytes_in_any_member(bundle, data):
    members = contents(bundle)
    name = data.draw(st.sampled_from(sorted(members.keys() - {"SHA256SUMS"})))
    first = data.draw(st.integers(0, len(members[name])))
    last = data.draw(st.sampled_from([first, first + 1, len(members[name])]))
    text = members[name][:first] + data.draw(st.binary(max_size=4)) + members[name][last:]
    assert gemmrepro("verify", rezip("b.zip", members | {name: text}))[0] in (0, 1, 2, 3)


@pytest.mark.slow
@quick
@given(from_end=st.integers(1, 1500), byte=st.integers(0, 255))
def test_any_byte_of_the_zips_directory(bundle, from_end, byte):
    raw = bytearray(bundle.read_bytes())
    raw[-from_end] = byte
    Path("b.zip").write_bytes(raw)
    assert gemmrepro("verify", "b.zip")[0] in (0, 1, 2)
