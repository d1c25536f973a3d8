"""Whose fault an exception is: the library's, which is judged, or the adapter's, which is an error."""

import dis
import inspect
import re
import sys
import traceback
from types import FrameType

from offcheck.adapter import Adapter
from offcheck.contract import Declined, Refusal, Refused
from offcheck.promises import BrokenPromise
from offcheck.wire import Broken, Json, printable
from offcheck.worker.lines import function_of
from offcheck.worker.loading import BUILT_IN_PACKAGE, packages_of

# In the adapter's own frame these are slips of its author. RuntimeError, ValueError and OSError are not:
# torch and the disk raise them there, and an adapter that adds surgery may refuse with them.
_SLIPS = (NameError, ImportError, AttributeError, TypeError, SyntaxError)
_SLIPS_IN_ACTIONS = (*_SLIPS, LookupError, AssertionError, ZeroDivisionError)
_LOOKUPS = {"Module.__getattr__", "Module.get_submodule", "Module.get_parameter", "Module.get_buffer"}
_BAD_CALL = re.compile(r"\(\) (got an unexpected|got multiple|missing \d+ required|takes )")


class Blame:
    def __init__(self, adapter: Adapter, machine_errors: tuple[type[BaseException], ...]) -> None:
        self._adapter = adapter
        self._machine_errors = machine_errors
        self._packages = packages_of(adapter)
        classes = type(adapter).__mro__
        self._adapter_modules = {cls.__module__ for cls in classes[: classes.index(Adapter)]}

    def status(self, error: Exception) -> Json:
        """The protocol's `Status` for an action that raised. Raises `Broken` if that is no finding."""
        if isinstance(error, Declined):
            return {"is": "declined", "reason": printable(str(error))}
        refusal = self._refusal(error)
        self._raise_if_broken(error, () if refusal else _SLIPS_IN_ACTIONS)
        return {
            "is": "raised",
            "error": type(error).__name__,
            "message": printable(str(error)),
            "origin": self.origin(error),
            "refusal": refusal,
        }

    def failed_read(self, error: Exception) -> str:
        """Why a value could not be read. A store that lacks a key is a finding in anyone's frame."""
        self._raise_if_broken(error, _SLIPS)
        return printable(f"{type(error).__name__}: {error}")

    def adapter_error(self, error: Exception) -> Broken:
        """An error that says where in the adapter this was raised."""
        places = [
            f"{frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if self._is_adapter(frame)
        ]
        place = places[-1] if places else type(self._adapter).__name__
        return Broken(f"{place}: {type(error).__name__}: {error}. This is the adapter's mistake: correct it.")

    def _refusal(self, error: Exception) -> Refusal | None:
        if isinstance(error, Refused):
            return error.refusal
        known = self._adapter.refusals
        return next((known[cls] for cls in type(error).__mro__ if cls in known), None)

    def _raise_if_broken(self, error: Exception, slips: tuple[type[Exception], ...]) -> None:
        if isinstance(error, Broken):
            raise error
        for each in (error, error.__cause__, error.__context__):
            if isinstance(each, self._machine_errors):
                raise Broken(f"the simulated devices cannot do this: {each}")
        if isinstance(error, slips) or _is_stub(error):
            frames = [frame for frame in _frames(error) if not _only_relays(frame, error)]
            if frames and self._is_adapter(frames[-1]):
                raise self.adapter_error(error)

    def _is_adapter(self, frame: FrameType) -> bool:
        module = _module_of(frame)
        return module in self._adapter_modules or module.startswith(BUILT_IN_PACKAGE)

    def origin(self, error: BaseException) -> str | None:
        if isinstance(error, BrokenPromise):
            return error.function
        for frame in reversed(_frames(error)):
            module = _module_of(frame)
            if module.partition(".")[0] in self._packages:
                return f"{module}.{function_of(frame.f_code)}".removeprefix(f"{self._packages[0]}.")
        return None


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_stub(error: Exception) -> bool:
    """A `raise NotImplementedError`. torch's kernels raise that type too, in their caller's frame."""
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    if not isinstance(error, NotImplementedError) or place is None:
        return False
    return dis.opname[place.tb_frame.f_code.co_code[place.tb_lasti]] == "RAISE_VARARGS"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _only_relays(frame: FrameType, error: Exception) -> bool:
    """Whether the frame merely reports its caller's slip: a wrong name, or a call that does not bind."""
    code, module = frame.f_code, _module_of(frame)
    if module == "offcheck.contract" or module.partition(".")[0] in sys.stdlib_module_names:
        return True
    if module == "torch.nn.modules.module" and code.co_qualname in _LOOKUPS:
        return True
    is_decorator = code.co_argcount == 0 and bool(code.co_flags & inspect.CO_VARARGS)
    return is_decorator and isinstance(error, TypeError) and bool(_BAD_CALL.search(str(error)))
