"""Every stored format carries a version, and a reader refuses one that it does not know."""

from cotinterp.errors import InputError


def check_format(found: object, known: int, where: object) -> None:
    """Formats count from 1, and every earlier one is still read."""
    if str(found) not in map(str, range(1, known + 1)):
        raise InputError(
            f"{where} has format {found}, and this cotinterp reads format {known}. "
            "If it was written by a later cotinterp, upgrade."
        )
