"""Tells which distribution has installed this package: `tunery`, or the light `tunery-client`."""

from tunery.errors import TuneryError

SERVICE, CLIENT = "tunery", "tunery-client"
OVERLAP = f"Both {SERVICE} and {CLIENT} are installed here, and they overwrite each other's files."
OVERLAP_FIX = (
    f"Run `pip uninstall {SERVICE} {CLIENT}`, and install {SERVICE} again: it includes the client."
)


def installed_versions() -> dict[str, str]:
    """Returns the version of each of the two distributions that is installed, by name."""
    from importlib import metadata  # not at the top, since it would slow `tunery --help`

    found = (each for name in (SERVICE, CLIENT) for each in metadata.distributions(name=name))
    return {each.name: each.version for each in found}


def has_service() -> bool:
    return SERVICE in installed_versions()


def has_both() -> bool:
    return len(installed_versions()) == 2


def require_service() -> None:
    """Raises if only the client is installed."""
    if not has_service():
        raise TuneryError(
            f"This command needs the whole service, and only {CLIENT} is installed here. Run it on "
            "the service's machine. To set up a service, run `make install` in a clone on Linux. "
            "To use one that runs elsewhere, run `tunery login URL`.",
            code="service_not_installed",
        )
