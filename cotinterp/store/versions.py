"""Every stored format carries a version, and a reader refuses one that it does not know."""

import json
from pathlib import Path
from typing import Any

from cotinterp.errors import InputError


def check_format(version: object, known: int, where: object, oldest: int = 1) -> None:
    """Refuse the file or folder `where`, unless its format is from `oldest` to `known`."""
    if str(version) in map(str, range(1, oldest)):
        raise InputError(
            f"{where} has format {version}, from before the first release of cotinterp, and is not "
            "read. Run the study again into a new folder."
        )
    if str(version) not in map(str, range(oldest, known + 1)):
        raise InputError(
            f"{where} has format {version}, and this cotinterp reads format {known}. "
            "If it was written by a later cotinterp, upgrade."
        )


def read_json(file: Path, version: int) -> dict[str, Any]:
    """The JSON object in a file, which is refused unless its `format` is at most `version`."""
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}.") from error
    check_format(content.get("format") if isinstance(content, dict) else None, version, file)
    return content
