"""From a file or a hub data set to rows."""

from core.data.readers.files import read_file
from core.data.readers.hub import read_hub

__all__ = ["read_file", "read_hub"]
