"""Runs in the guest, as a service: it calls the functions that a test sends over the serial port, one at a time."""

import os
import traceback
from pathlib import Path
from subprocess import Popen
from types import MethodType

from tests.guest.wire import Wire
from tests.lab.host import Container, Lab
from tests.lab.traffic import Servers

STAYING = (Lab, Container, Servers, Popen, MethodType)


def serve():
    """Run each function that arrives on the serial port, and send back its result or its traceback, for ever."""
    kept = {}

    def number_of(value):
        """The number that stands for an object that must stay in the guest. None for one that can be copied."""
        if not isinstance(value, STAYING):
            return None
        kept[id(value)] = value
        return id(value)

    (device,) = Path("/dev").glob("vport*")
    port = os.open(device, os.O_RDWR)
    with open(port, "rb") as reader, open(port, "wb", closefd=False) as writer:
        wire = Wire(reader, writer, number_of, kept.__getitem__)
        wire.send((None, "ready"))
        while True:
            try:
                function, args, keys = wire.receive()
                wire.send((None, function(*args, **keys)))
            except Exception:
                wire.send((traceback.format_exc(), None))


if __name__ == "__main__":
    serve()
