"""QEMU's machine protocol."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Monitor:
    """Its methods raise OSError once QEMU has gone or refuses."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.lines = connection, connection.makefile()
        self.execute("qmp_capabilities")

    def execute(self, command: str, **arguments: object) -> Any:
        self.connection.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        for answer in map(json.loads, self.lines):
            if "return" in answer:
                return answer["return"]
            if "error" in answer:
                raise ConnectionAbortedError(f"{command}: {answer['error']}")
        raise ConnectionResetError

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.execute("stop")
        yield
        self.execute("cont")
