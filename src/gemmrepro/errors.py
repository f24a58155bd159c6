"""The error that users are meant to see."""


class InputError(ValueError):
    """Bad input or usage. The message names the file or argument, the cause and the fix."""


class UnimportableCode(InputError):
    """A user's code cannot be loaded. A run records that, and any search stops at it."""

    public = "the code cannot be imported"  # the message itself quotes that code's exception, which may hold a secret


def require_version(source: object, found: object, *known: object) -> None:
    if found not in known:
        versions = " and ".join(filter(None, [", ".join(map(str, known[:-1])), str(known[-1])]))
        raise InputError(
            f"{source}: format version {found!r:.20}, but this release reads {versions}; upgrade gemmrepro"
        )


def missing_dependency(task: str, error: ModuleNotFoundError) -> InputError:
    """For a light install, which is one made with pip's `--no-deps`."""
    return InputError(
        f"{task} needs the package {error.name}, which is not installed. Install gemmrepro again without `--no-deps`"
    )
