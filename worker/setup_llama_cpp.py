"""The process behind `tunery setup llama.cpp`. It prints its progress, and its result as JSON."""

import json
import sys
from functools import partial

from core.errors import TuneryError
from core.export.llama_cpp.installing import PINNED_VERSION, install
from core.settings import Settings


def main(channel: str) -> None:
    folder = Settings().llama_cpp_folder
    try:
        is_new = install(folder, channel, partial(print, file=sys.stderr, flush=True))
    except (TuneryError, OSError) as error:
        print(json.dumps({"error": {"message": str(error), "code": "setup_failed"}}))
        sys.exit(1)
    result = {"path": str(folder), "version": PINNED_VERSION, "changed": is_new}
    print(json.dumps({"object": "setup", **result}))


if __name__ == "__main__":
    main(sys.argv[1])
