"""The one coded error, with the codes of the reference implementation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar

    T = TypeVar("T")
    AnyError = TypeVar("AnyError", bound="CniError")

INCOMPATIBLE_VERSION = 1
UNSUPPORTED_FIELD = 2
UNKNOWN_CONTAINER = 3
INVALID_ENVIRONMENT = 4
IO_FAILURE = 5
DECODING_FAILURE = 6
INVALID_CONFIG = 7
INVALID_NETNS = 8
TRY_AGAIN_LATER = 11
NOT_AVAILABLE = 50
LIMITED_CONNECTIVITY = 51
INTERNAL = 999

# An error's cause, if nothing more is known than its code.
_CAUSES = {
    INCOMPATIBLE_VERSION: "version-unsupported",
    UNSUPPORTED_FIELD: "config-invalid",
    UNKNOWN_CONTAINER: "not-attached",
    INVALID_ENVIRONMENT: "environment-invalid",
    IO_FAILURE: "io-failed",
    DECODING_FAILURE: "malformed",
    INVALID_CONFIG: "config-invalid",
    INVALID_NETNS: "netns-invalid",
    TRY_AGAIN_LATER: "busy",
}


class CniError(Exception):
    """A failure that can be reported to a runtime or an operator as it is.

    Its message may quote the config, which may hold secrets. So syslog and the counters get `cause`, one of the fixed
    words that docs/operations.md lists, and syslog also gets `clues`, which are further fields for its line.
    """

    trace = ""  # The traceback, if it is a fault of ours.
    cause = ""  # A subclass may have its own.

    def __init__(self, code: int, msg: str, details: str = "") -> None:
        super().__init__(msg)
        self.code = code
        self.msg = msg
        self.details = details
        self.cause = self.cause or _CAUSES.get(code, "broken")
        self.clues: dict[str, str] = {}

    def because(self: AnyError, cause: str, **clues: str) -> AnyError:
        """Give the error this cause and these clues, and return it. A clue is an ID, a MAC or the like."""
        self.cause = cause
        self.clues = clues
        return self

    def caused_like(self: AnyError, original: CniError) -> AnyError:
        """Give the error the cause and the clues of the one that it stands for, and return it."""
        return self.because(original.cause, **original.clues)


class ConfigError(CniError):
    """What is wrong with the key at `path`, such as `delegates[1].type`."""

    def __init__(self, path: str, problem: str, remedy: str = "", code: int = INVALID_CONFIG) -> None:
        """Make an error whose message is the key's path, the problem and, if there is one, the remedy."""
        self.path = path
        self.fault = f"{path}: {problem}" if path else problem
        self.remedy = remedy
        super().__init__(code, f"{self.fault}; {remedy}" if remedy else self.fault)


class DelegateError(CniError):
    """A delegate ran and failed. `said` is the `msg` of its own error, with nothing of ours."""

    cause = "plugin-failed"

    def __init__(self, code: int, msg: str, details: str, said: str) -> None:
        """Make the error with our message `msg`, and keep the delegate's own message as `said`."""
        super().__init__(code, msg, details)
        self.said = said


class LinkError(CniError):
    """Why a host link can't be made or mended."""

    cause = "link-failed"

    def __init__(self, problem: str, code: int = IO_FAILURE) -> None:
        super().__init__(code, f"hostLink: {problem}")
        self.problem = problem


class MissingPluginError(ConfigError):
    """A delegate's executable is in none of the plugin folders."""

    cause = "plugin-missing"


class NoAnswerError(CniError):
    """A program was ended because its time was up."""

    cause = "timeout"


class RefusedError(CniError):
    """The kernel refused a change to the firewall, most likely because the rules are no longer as listed."""


class CallUnderWayError(CniError):
    """Nothing was changed, because the runtime has begun a call of its own for these unwrapped containers."""

    def __init__(self, container_ids: set[str]) -> None:
        super().__init__(TRY_AGAIN_LATER, f"the runtime is calling a plugin for {min(container_ids)}")
        self.container_ids = container_ids


class DirectRulesError(CniError):
    """ADD couldn't write the stock plugins' rules itself. The plugins may still succeed, or say better why not."""


class ToleratedError(CniError):
    """A failure that has been logged, and that syslog and the counters get. The runtime is told of a success."""

    def __init__(self, error: CniError) -> None:
        super().__init__(error.code, error.msg, error.details)
        self.caused_like(error)


def as_cni_error(error: Exception) -> CniError:
    """Any exception as a CniError. An OSError is an I/O failure, and anything else an internal error with its trace."""
    if isinstance(error, CniError):
        return error
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        return CniError(IO_FAILURE, f"{error.filename}: {cause}" if error.filename else cause)
    from traceback import format_exception  # It loads `re` and more, which a call otherwise does without.

    failure = CniError(INTERNAL, f"internal error: {type(error).__name__}: {error}").because("internal-error")
    failure.trace = "".join(format_exception(error))
    return failure


def asked_once(ask: Callable[[], T]) -> Callable[[], T]:
    """A function that calls `ask` the first time, and from then on repeats its answer, or raises its CniError again.

    A failure is remembered because asking again for each attachment would only repeat the wait.
    """
    answers: list[T | CniError] = []

    def answer() -> T:
        """Return what `ask` returned, or raise what it raised."""
        if not answers:
            try:
                answers.append(ask())
            except CniError as error:
                answers.append(error)
        (first,) = answers
        if isinstance(first, CniError):
            raise first.with_traceback(None)
        return first

    return answer


class Failures(list[CniError]):
    """Errors gathered by work that goes on past them: `with failures:` notes one and continues."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """Note the block's exception and suppress it, unless it is one like KeyboardInterrupt."""
        if isinstance(error, Exception):
            self.append(as_cni_error(error))
        return isinstance(error, Exception)

    def check(self) -> None:
        """Raise all noted errors as one, if there are any."""
        if self:
            raise self.merged()

    def merged(self) -> CniError:
        """All noted errors as one, with the first one's code, or with "try again later" if any has that."""
        retry = any(error.code == TRY_AGAIN_LATER for error in self)
        merged = CniError(
            TRY_AGAIN_LATER if retry else self[0].code,
            "; ".join(dict.fromkeys(error.msg for error in self)),
            "\n".join(dict.fromkeys(error.details for error in self if error.details)),
        )
        merged.trace = "".join(dict.fromkeys(error.trace for error in self))
        return merged.caused_like(self[0])


@contextmanager
def charged_to(accounts: Iterable[Failures]) -> Iterator[Failures]:
    """A context for work that is done on behalf of many, whose failure is suppressed and noted for each of them.

    The failure is also noted in the list that is yielded.
    """
    common = Failures()
    with common:
        yield common
    if common:
        for failures in accounts:
            failures.extend(common)
