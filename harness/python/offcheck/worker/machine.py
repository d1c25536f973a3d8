"""The devices that a run uses: their memory counters, and their faults."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import torch

from offcheck import simcuda
from offcheck.wire import Broken, Json

MANY_DEVICES = 4

Counters: TypeAlias = list[tuple[int, int]]
"""Live and peak bytes of each accelerator, and then of the host if that is counted."""


class Machine:
    """The CPU alone, where nothing is counted."""

    accelerators = 0
    forks = True
    fails_allocations = False
    rounds_otherwise = False
    """Whether its accelerators round otherwise than the host."""
    own_errors: tuple[type[BaseException], ...] = ()
    """Errors that show a limit of the machine, and say nothing about the library."""

    _baseline: tuple[int, ...] = ()

    def begin(self, reuse: str, only_in_edits: bool = False) -> None:
        """Starts a case: bytes that are live now do not count towards it."""
        self.reset_peaks()
        self._baseline = tuple(live for live, _ in self.counters())

    @contextmanager
    def outside_edits(self) -> Iterator[None]:
        """What is freed inside does not come back, if the case began with reuse only in edits."""
        yield

    def memory(self, during: Counters, after: Counters) -> Json | None:
        """The protocol's `Memory`, from the peaks of one reading and the live bytes of a later one."""
        if not after:
            return None
        usages = [
            {"live": max(live - base, 0), "peak": max(peak - base, live - base, 0)}
            for base, (_, peak), (live, _) in zip(self._baseline, during, after, strict=True)
        ]
        host = usages[self.accelerators :]
        return {"devices": usages[: self.accelerators], "host": host[0] if host else None}

    def add_accelerators(self) -> None:
        """Makes room for the feature `many-devices`, where devices can be made."""

    def wait(self) -> None:
        """Returns when all queued work is done, as a caller must before reading a `non_blocking` result."""

    def counters(self) -> Counters:
        return []

    def reset_peaks(self) -> None:
        """Makes each peak equal to what is live."""

    def allocations(self) -> int:
        """How many allocations that could have been failed there have been."""
        return 0

    def traffic(self) -> dict[str, int]:
        """Running totals of the bytes allocated and moved, where those are counted."""
        return {}

    def fail_allocation(self, nth: int) -> None:
        raise Broken("only simulated devices can run out of memory on demand: use --devices sim")

    def disarm(self) -> bool:
        """Calls off `fail_allocation`, and returns whether it had fired."""
        return False


class Simulated(Machine):
    """Two simulated CUDA devices, or four on request."""

    accelerators = 2
    fails_allocations = True
    own_errors = (simcuda.SimulatorError,)
    reset_peaks = staticmethod(simcuda.reset_peaks)
    allocations = staticmethod(simcuda.allocations)
    traffic = staticmethod(simcuda._traffic)
    fail_allocation = staticmethod(simcuda.fail_allocation)
    disarm = staticmethod(simcuda.disarm)
    _only_in_edits = False

    def __init__(self) -> None:
        try:
            simcuda.install(self.accelerators)
        except simcuda.SimulatorError as error:
            raise Broken(str(error)) from None

    def add_accelerators(self) -> None:
        self.accelerators = MANY_DEVICES
        simcuda._grow_to(self.accelerators)

    def begin(self, reuse: str, only_in_edits: bool = False) -> None:
        simcuda.set_address_reuse("immediate" if reuse == "immediate" else "never")
        self._only_in_edits = only_in_edits
        super().begin(reuse)

    @contextmanager
    def outside_edits(self) -> Iterator[None]:
        simcuda._hold_freed(self._only_in_edits)
        try:
            yield
        finally:
            if self._only_in_edits:
                gc.collect()
            simcuda._hold_freed(False)

    def counters(self) -> Counters:
        return [*map(simcuda.device_usage, range(self.accelerators)), simcuda.host_usage()]


class Cuda(Machine):
    """The machine's real GPUs."""

    forks = False
    rounds_otherwise = True

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise Broken(
                f"--devices cuda needs a GPU, and torch {torch.__version__} sees none: "
                "use --devices sim for simulated ones"
            )
        self.accelerators = torch.cuda.device_count()
        # cuDNN takes a workspace for each convolution, which would count as the library's memory.
        torch.backends.cudnn.enabled = False
        torch.cuda.init()  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        for index in range(self.accelerators):
            torch.cuda.synchronize(index)

    def counters(self) -> Counters:
        stats = self._statistics()
        # After `record_stream`, freed bytes count as requested until the allocator next looks at its events.
        if any(
            each["active_bytes"]["all"]["current"] > each["allocated_bytes"]["all"]["current"]
            for each in stats
        ):
            torch.cuda.empty_cache()
            stats = self._statistics()
        requested = (each["requested_bytes"]["all"] for each in stats)
        return [(each["current"], each["peak"]) for each in requested]

    def _statistics(self) -> list[Json]:
        return [*map(torch.cuda.memory_stats_as_nested_dict, range(self.accelerators))]

    def reset_peaks(self) -> None:
        for index in range(self.accelerators):
            torch.cuda.reset_peak_memory_stats(index)


def set_up(devices: str) -> Machine:
    """Prepares the devices that `hello` asks for."""
    machines = {"cpu": Machine, "sim": Simulated, "cuda": Cuda}
    if devices not in machines:
        raise Broken(f"{devices!r} is not a kind of devices: use one of {', '.join(machines)}")
    # oneDNN compiles and caches a kernel for each new shape, which costs more than a whole case.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    return machines[devices]()
