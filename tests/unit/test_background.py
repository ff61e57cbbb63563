"""A system call in the background: how it ends is known, and it holds nothing of ours."""

import errno
import os
import signal

import pytest

from cni_order.host import background


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setattr(background, "is_in_first", lambda kind: True)


@pytest.fixture
def pipe():
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as reader, open(write_end, "wb", buffering=0) as writer:
        yield reader, writer


def error_of(call, fd=0):
    try:
        background.start_outliving_us(call, fd).wait()
    except OSError as error:
        return error.errno
    return None


def refuse():
    raise OSError(errno.ENOMEM, "no memory")


def test_the_child_has_only_the_one_file_open_and_is_reaped(pipe):
    reader, writer = pipe

    def report():
        open_files = [fd for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")]
        writer.write(" ".join([str(os.getpid()), *open_files]).encode())

    assert error_of(report, writer.fileno()) is None
    child, *open_files = map(int, reader.read(1000).split())
    assert (open_files, os.path.exists(f"/proc/{child}")) == ([writer.fileno()], False)


@pytest.mark.parametrize(
    ("call", "number"),
    [(refuse, errno.ENOMEM), (lambda: 1 / 0, errno.EIO), (lambda: os.kill(os.getpid(), signal.SIGKILL), errno.EINTR)],
    ids=["refused", "a bug", "killed"],
)
def test_a_child_that_fails_gives_an_error(call, number):
    assert error_of(call) == number


@pytest.mark.parametrize("obstacle", ["pid", "ipc", "no memory"])
def test_in_a_container_or_with_no_memory_a_thread_makes_the_call(monkeypatch, obstacle):
    monkeypatch.setattr(background, "is_in_first", lambda kind: kind != obstacle)
    if obstacle == "no memory":
        monkeypatch.setattr(os, "fork", refuse)
    callers = []

    assert (error_of(lambda: callers.append(os.getpid())), callers) == (None, [os.getpid()])
    assert error_of(refuse) == errno.ENOMEM
