"""Pickles between a test and the agent. What can't be copied stays in the guest, and travels as a number."""

import io
import pickle
from pathlib import Path


class Wire:
    """One end of the connection between a test and the agent.

    `number_of` gives an object's number, or None if it is to be copied. `object_of` is its inverse.
    """

    def __init__(self, reader, writer, number_of, object_of):
        self._reader, self._writer = reader, writer
        self._number_of, self._object_of = number_of, object_of

    def send(self, message):
        """Pickle a message, and write it behind its length."""
        whole = io.BytesIO()  # Nothing is sent of a message that can't be pickled.
        pickler = pickle.Pickler(whole, protocol=5)
        # Each version of Python pickles a path in its own way.
        pickler.persistent_id = lambda value: str(value) if isinstance(value, Path) else self._number_of(value)
        pickler.dump(message)
        self._writer.write(len(whole.getvalue()).to_bytes(4, "big") + whole.getvalue())
        self._writer.flush()

    def receive(self):
        """Wait for the next message, and return it unpickled."""
        size = int.from_bytes(self._reader.read(4), "big")
        unpickler = pickle.Unpickler(io.BytesIO(self._reader.read(size)))
        unpickler.persistent_load = lambda key: Path(key) if isinstance(key, str) else self._object_of(key)
        return unpickler.load()
