import json
import zipfile
from pathlib import Path

import pytest
from evidence_cases import contents, gemmrepro, rezip


def without(members, name):
    return {key: data for key, data in members.items() if key != name}


@pytest.mark.parametrize("fresh", [False, True])
def test_a_missing_or_extra_member_fails(bundle, fresh):
    members = contents(bundle)
    for name in members.keys() - {"SHA256SUMS"}:
        status, output = gemmrepro("verify", rezip("b.zip", without(members, name), fresh))
        assert status == 1 and "is missing" in output, name
    status, output = gemmrepro("verify", rezip("b.zip", members | {"case/tail/sitecustomize.py": b""}, fresh))
    assert status == 1 and "is extra" in output


def test_any_changed_member_fails_its_hash(bundle):
    members = contents(bundle)
    for name in members.keys() - {"SHA256SUMS"}:
        status, output = gemmrepro("verify", rezip("b.zip", members | {name: members[name] + b" "}, fresh=False))
        assert status == 1 and f"{name} does not have the hash" in output


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", ["reply.md", "REPLY.md"])
def test_a_repeated_member_fails(bundle, name):
    with zipfile.ZipFile(rezip("b.zip", contents(bundle)), "a") as archive:
        archive.writestr(name, "All is well.")
    status, output = gemmrepro("verify", "b.zip")
    assert status == 1 and "more than once" in output


@pytest.mark.parametrize("name", ["../escaped", "case/../../escaped", "{folder}/escaped", "..\\escaped", "C:escaped"])
def test_a_path_that_escapes_fails(bundle, name, tmp_path):
    status, output = gemmrepro("verify", rezip("b.zip", contents(bundle) | {name.format(folder=tmp_path): b"x"}))
    assert status == 1 and "not a plain path" in output
    assert [path.name for path in tmp_path.iterdir()] == ["b.zip"]


def test_an_archive_past_the_unpacked_limit_is_refused_from_its_directory(bundle):
    with zipfile.ZipFile(rezip("b.zip", contents(bundle)), "a") as archive:
        archive.writestr("outputs/large.bin", b"")
        archive.getinfo("outputs/large.bin").file_size = 1 << 30
    status, output = gemmrepro("verify", "b.zip")
    assert status == 2 and "limit of 256 MiB" in output


def test_a_newer_format_and_a_cut_file_say_what_to_do(bundle):
    members = contents(bundle)
    newer = json.dumps(json.loads(members["manifest.json"]) | {"version": 4}).encode()
    status, output = gemmrepro("verify", rezip("b.zip", members | {"manifest.json": newer}))
    assert status == 2 and "upgrade gemmrepro" in output
    Path("cut.zip").write_bytes(bundle.read_bytes()[:-100])
    status, output = gemmrepro("verify", "cut.zip")
    assert status == 2 and "download it again" in output
