"""Reads one piece of a save, and checks it. Both the front and the ranks do."""

import io
import zipfile
import zlib
from pathlib import Path

from ddpkernel.protocol.errors import SaveError
from ddpkernel.protocol.saves import Location


def read_piece(directory: Path, location: Location) -> bytes:
    """Each is a zip file with a CRC, which torch writes and never checks."""
    try:
        with open(directory / location.file, "rb") as file:
            file.seek(location.offset)
            data = file.read(location.length)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unsummed = not any(member.CRC for member in archive.infolist())
            if unsummed or archive.testzip() is None:
                return data
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError):
        pass
    raise SaveError(f"The save {directory} is damaged: {location.file} is not as it was written.")
