"""The main program of an environment plug-in's process: it loads the plug-in, and answers calls."""

import asyncio
import json
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from core.graders.answer import GraderFault
from core.graders.child import become_child
from core.graders.plugins import Source, module_hash, run_file
from tunery.environments.host import NAMES_IN_A_FILE, EnvironmentHost
from tunery.errors import TuneryError
from tunery.handlers import HandlerFault


async def serve(pipe: Connection) -> None:
    def reply(number: int, **fields: Any) -> None:
        pipe.send_bytes(json.dumps({"number": number, **fields}, default=str).encode())

    number, source, concurrency = pipe.recv()
    try:
        host, sha256 = _load(source)
    except BaseException as error:  # a plug-in may call sys.exit
        reply(number, fault=_described(error))
        return
    reply(number, result={"tools": host.tools, "sha256": sha256})
    limit = asyncio.Semaphore(concurrency)

    async def answer(number: int, method: Callable[[Any], Any], call: Any) -> None:
        try:
            async with limit:
                reply(number, result=await method(call))
        except Exception as error:
            reply(number, fault=_described(error))

    async with asyncio.TaskGroup() as calls:
        while True:
            number, name, call = await asyncio.to_thread(pipe.recv)
            calls.create_task(answer(number, host.methods[name], call))


def _load(source: Source) -> tuple[EnvironmentHost, str]:
    """Returns the plug-in's environment, and the hash of its file."""
    if not isinstance(source, Path):
        return EnvironmentHost(source.load()), module_hash(sys.modules[source.module])
    module = run_file(source)
    for name in NAMES_IN_A_FILE:
        if hasattr(module, name):
            return EnvironmentHost(getattr(module, name)), module_hash(module)
    raise GraderFault(
        "It has no class `Environment` and no list `TOOLS`. Ask the operator to fix it."
    )


def _described(error: BaseException) -> str:
    if isinstance(error, GraderFault | HandlerFault | TuneryError):
        return str(error)
    traceback.print_exception(error)
    cause = f"{type(error).__name__}: {str(error)[:500]}".rstrip(": .")
    return f"It raised {cause}. The log has the traceback."


if __name__ == "__main__":
    become_child(int(sys.argv[2]))
    os.set_inheritable(int(sys.argv[1]), False)
    asyncio.run(serve(Connection(int(sys.argv[1]))))
