import pytest

from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits.download import download, location


@pytest.fixture
def package(channels):
    return channels.conda("library", {"lib/numbers": str(7**2000)})


def content(channels, package):
    return channels.files[f"/{package.channel}/{package.file}"]


def test_a_cut_download_goes_on_from_where_it_stopped(channels, package):
    channels.cut_after = 100
    with pytest.raises(InputError, match=r"closed after 300 of \d+ bytes. Run the same command again"):
        download(package)
    assert not location(package).exists()

    channels.cut_after = None
    assert download(package).read_bytes() == content(channels, package)
    assert [start for _, start in channels.requests] == [0, 100, 200, 300]


def test_a_server_that_cannot_resume_starts_over(channels, package):
    channels.cut_after, channels.resumes = 100, False
    with pytest.raises(InputError):
        download(package)
    channels.cut_after = None
    assert download(package).read_bytes() == content(channels, package)


def test_other_bytes_than_the_locked_ones_are_never_kept(channels, package):
    channels.files[f"/{package.channel}/{package.file}"] = content(channels, package)[::-1]
    with pytest.raises(InputError, match="SHA-256 is not the one in the lock"):
        download(package)
    assert not list(location(package).parent.glob("[!.]*"))


def test_a_package_that_is_gone_is_named(channels, package):
    channels.files.clear()
    with pytest.raises(InputError, match=r"library-1-0.tar.bz2: HTTP Error 404"):
        download(package)
