"""The only user of pyroute2: its message classes, without the rest of it.

`import pyroute2` loads every netlink family, sqlite and asyncio, which takes four times as long as the
classes that we use. So the package is registered without running its `__init__`, and its modules are
imported as usual. A test pins what this loads.
"""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

if "pyroute2" not in sys.modules and (_spec := PathFinder.find_spec("pyroute2")):
    sys.modules["pyroute2"] = module_from_spec(_spec)

from typing import Any

from pyroute2.netlink.rtnl.fibmsg import fibmsg
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ndmsg import ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from .nlsocket import HEADER

__all__ = ["encode", "fibmsg", "ifaddrmsg", "ndmsg", "rtmsg"]


def encode(kind: Any, attrs: dict[str, object], **fields: object) -> bytes:
    """A message without its netlink header. An attribute that is None is left out."""
    message = kind()
    message.update(fields)
    message["attrs"] = [[name, value] for name, value in attrs.items() if value is not None]
    message.encode()
    return bytes(message.data[HEADER.size : message["header"]["length"]])
