"""A pack's `__main__.py`. It unpacks the pack, since compilers and libraries need real files, and runs it."""

import argparse
import importlib.util
import os
import shutil
import sys
import zipfile
from pathlib import Path


def unpacked(pack: Path) -> Path:
    """A folder in the working one, named for this very pack, which also keeps the finished runs."""
    if pack.is_dir():
        return pack
    with zipfile.ZipFile(pack) as archive:
        home = Path(pack.stem + "-" + archive.comment.decode()).absolute()
        if not home.exists():
            partial = home.with_name(home.name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            for member in archive.infolist():
                Path(archive.extract(member, partial)).chmod(member.external_attr >> 16 & 0o777 | 0o600)
            partial.rename(home)
    return home


def main() -> None:
    pack = Path(__file__).parent.absolute()
    parser = argparse.ArgumentParser(pack.name, description="Run these jobs. After an interruption, start it again.")
    parser.add_argument("-o", "--output", type=Path, default=Path(pack.stem + "-runs.zip"), help="the runs' archive")
    parser.add_argument("--max-mib", type=float, metavar="N", help="keep that archive within N MiB")
    parser.add_argument("--collect", action="store_true", help="run nothing; archive the runs that have finished")
    options = parser.parse_args()
    if options.max_mib is not None and not 0 < options.max_mib < 1 << 30:
        parser.error("--max-mib needs a positive number")
    if tuple(sys.version_info) < (3, 11) or not all(map(importlib.util.find_spec, ("numpy", "ml_dtypes"))):
        parser.exit(2, "gemmrepro: a pack needs Python 3.11 or later, with NumPy 2 and ml_dtypes\n")
    try:
        home = unpacked(pack)
    except (OSError, zipfile.BadZipFile) as error:
        parser.exit(2, f"gemmrepro: cannot unpack {pack.name} here: {error}\n")
    sys.path[0] = str(home / "python")
    os.environ.setdefault("GEMMREPRO_CACHE", str(home / "cache"))
    # Before NumPy is imported. Points are screened side by side, so each must keep to one core.
    os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

    from gemmrepro.errors import InputError
    from gemmrepro.evidence import archive
    from gemmrepro.evidence.offline import remote
    from gemmrepro.ownership import require_ours

    try:
        require_ours(options.output, lambda path: archive.is_of_kind(archive.RUNS, path))
        if not options.collect:
            remote.run(home)
        remote.collect(home, options.output, options.max_mib and int(options.max_mib * 2**20))
    except (InputError, OSError) as error:
        parser.exit(2, f"gemmrepro: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "gemmrepro: interrupted; the same command goes on from the last finished run\n")


if __name__ == "__main__":
    main()
