"""Simulated devices as torch sees them. Every test shares this process's one installation."""

import copy
import gc
import io
import multiprocessing
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import pytest
import torch
from offcheck import simcuda
from offcheck.simcuda import SimulatorError, Usage
from torch import nn

each_kind_of_memory = pytest.mark.parametrize("where", ["cpu", "pinned", "cuda:0", "cuda:1"])


@pytest.fixture(autouse=True)
def _fresh_case() -> Iterator[None]:
    simcuda.install(2)
    simcuda.set_address_reuse("immediate")
    gc.disable()  # collecting an earlier test's tensors would move the counters
    yield
    gc.enable()
    simcuda.disarm()


def block(size: int, where: str) -> torch.Tensor:
    if where == "pinned":
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return torch.empty(size, dtype=torch.uint8, device=where)


def usage(where: str) -> Usage:
    return simcuda.device_usage(int(where[-1])) if where.startswith("cuda") else simcuda.host_usage()


def exit_code_in_fork(action: Callable[[], None]) -> int | None:
    """None if the child hangs."""
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(timeout=20)
    code = child.exitcode
    child.kill()
    return code


class TestTorch:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_a_model_gives_the_bits_that_the_cpu_gives(self, dtype: torch.dtype) -> None:
        model = nn.Sequential(
            nn.Embedding(10, 8),
            nn.Conv1d(4, 4, 3, padding=1),
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
            nn.Linear(8, 3),
        ).to(dtype)
        tokens = torch.randint(10, (2, 4))
        expected = model(tokens)
        actual = model.to("cuda:1")(tokens.to("cuda:1"))
        assert actual.device == torch.device("cuda:1")
        assert torch.equal(actual.cpu(), expected)

    @pytest.mark.parametrize("other", ["cpu", "cuda:1"])
    def test_devices_do_not_mix(self, other: str) -> None:
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            torch.ones(2, device="cuda:0") + torch.ones(2, device=other)

    def test_scalars_and_indices_may_stay_on_the_host(self) -> None:
        values = torch.arange(4, device="cuda:1")
        assert (values * torch.tensor(2))[torch.tensor([3, 1])].tolist() == [6, 2]

    def test_a_device_that_does_not_exist_is_refused(self) -> None:
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            block(1, "cuda:2")

    def test_views_and_out_arguments_write_through(self) -> None:
        values, out = torch.zeros(4, device="cuda:1"), torch.empty(0, device="cuda:1")
        values.view(2, 2)[1].add_(1)
        assert torch.add(values, 1, out=out) is out
        assert out.tolist() == [1, 1, 2, 2]

    def test_copies_keep_device_values_and_sharing(self) -> None:
        whole = torch.arange(4.0, device="cuda:1")
        file = io.BytesIO()
        torch.save([whole, whole[2:]], file)
        file.seek(0)
        for first, second in (torch.load(file), copy.deepcopy([whole, whole[2:]])):
            first.add_(1)
            assert (second.device, second.tolist()) == (whole.device, [3, 4])

    def test_streams_and_events_nest_and_complete(self) -> None:
        cuda: Any = torch.cuda
        stream, outer = cuda.Stream(), cuda.current_stream()
        with cuda.stream(stream):
            assert cuda.current_stream() == stream != outer
            event = stream.record_event(cuda.Event())
        assert cuda.current_stream() == outer
        outer.wait_event(event)
        outer.wait_stream(stream)
        assert event.query()

    def test_seeding_cuda_repeats_its_random_numbers(self) -> None:
        def draw() -> torch.Tensor:
            torch.cuda.manual_seed_all(1)
            return torch.rand(4, device="cuda:1")

        assert torch.equal(draw(), draw())

    @each_kind_of_memory
    def test_unwritten_memory_reads_as_nan(self, where: str) -> None:
        block(16, where).zero_()
        assert block(16, where).view(torch.float32).isnan().all()

    def test_only_pinned_memory_is_pinned(self) -> None:
        assert [block(8, where).is_pinned() for where in ("pinned", "cpu")] == [True, False]

    @pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
    def test_a_fork_computes_after_its_parent_used_threads(self) -> None:
        def multiply() -> None:
            large = torch.ones(1 << 20, device="cuda:1")
            assert (large * 2).sum().item() == 2 << 20

        threads = torch.get_num_threads()
        torch.set_num_threads(2)
        multiply()
        code = exit_code_in_fork(multiply)
        torch.set_num_threads(threads)
        assert code == 0


class TestCounters:
    @each_kind_of_memory
    def test_requested_bytes_are_counted_live_and_at_their_peak(self, where: str) -> None:
        simcuda.reset_peaks()
        before = usage(where).live
        kept = block(3, where)
        block(1001, where)
        assert usage(where) == Usage(before + 3, before + 1004)
        simcuda.reset_peaks()
        del kept
        assert usage(where) == Usage(before, before + 3)

    def test_work_on_a_device_is_counted_nowhere_else(self) -> None:
        square = torch.ones(64, 64, device="cuda:1")
        simcuda.reset_peaks()
        host, first, second = usage("cpu"), usage("cuda:0"), usage("cuda:1")
        results = [square @ square, square.t().contiguous(), copy.deepcopy(square)]
        assert (usage("cpu"), usage("cuda:0")) == (host, first)
        assert usage("cuda:1").live == second.live + sum(result.nbytes for result in results)

    def test_torch_reports_bytes_rounded_as_cuda_does(self) -> None:
        allocated, (free, total) = torch.cuda.memory_allocated(1), torch.cuda.mem_get_info(1)
        _kept = block(513, "cuda:1")
        assert torch.cuda.memory_allocated(1) == allocated + 1024
        assert torch.cuda.mem_get_info(1) == (free - 1024, total)

    def test_threads_lose_no_counts(self) -> None:
        def churn() -> None:
            for _ in range(2000):
                block(8, "cpu").to("cuda:0")

        before, live = simcuda.allocations(), (usage("cpu").live, usage("cuda:0").live)
        threads = [threading.Thread(target=churn) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert simcuda.allocations() == before + 8000
        assert (usage("cpu").live, usage("cuda:0").live) == live


class TestOutOfMemory:
    @pytest.mark.parametrize("nth", range(4))
    def test_the_nth_allocation_on_any_device_fails_once(self, nth: int) -> None:
        before, failed = simcuda.allocations(), []
        simcuda.fail_allocation(nth)
        for attempt in range(5):
            block(8, "cpu"), block(8, "pinned"), block(0, "cuda:0")  # none of these counts
            try:
                block(8, f"cuda:{attempt % 2}")
            except torch.OutOfMemoryError:
                failed.append(attempt)
        assert failed == [nth]
        assert simcuda.allocations() == before + 5
        assert [simcuda.disarm(), simcuda.disarm()] == [True, False]

    def test_a_failure_that_was_withdrawn_does_not_fire(self) -> None:
        simcuda.fail_allocation(0)
        assert not simcuda.disarm()
        assert block(8, "cuda:0").is_cuda

    def test_a_failure_in_an_operator_leaks_nothing(self) -> None:
        values = torch.ones(8, device="cuda:0")
        live = usage("cuda:0").live
        simcuda.fail_allocation(1)
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\..*injected"):
            torch.var_mean(values)  # has two results
        assert usage("cuda:0").live == live

    def test_each_device_holds_its_capacity_and_no_more(self) -> None:
        _everything = block(torch.cuda.mem_get_info(0)[0], "cuda:0")
        assert block(1, "cuda:1").is_cuda
        with pytest.raises(torch.OutOfMemoryError, match="it is full"):
            block(1, "cuda:0")

    def test_an_impossible_host_tensor_fails_as_it_usually_does(self) -> None:
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            block(1 << 60, "cpu")


class TestAddressReuse:
    @each_kind_of_memory
    def test_immediate_is_last_freed_first_by_size(self, where: str) -> None:
        first, second, other = block(8, where), block(8, where), block(9, where)
        expected = [second.data_ptr(), first.data_ptr(), other.data_ptr()]
        del first, second, other
        again = [block(size, where) for size in (8, 8, 9)]
        assert [tensor.data_ptr() for tensor in again] == expected

    @each_kind_of_memory
    def test_what_an_earlier_case_left_does_not_jump_the_queue(self, where: str) -> None:
        left_over = block(8, where)
        simcuda.set_address_reuse("immediate")
        freed = block(8, where).data_ptr()
        del left_over
        assert block(8, where).data_ptr() == freed

    def test_an_address_stays_with_its_kind_of_memory(self) -> None:
        assert len({block(8, where).data_ptr() for where in ("cpu", "pinned", "cuda:0", "cuda:1")}) == 4

    @each_kind_of_memory
    def test_never_lasts_until_the_next_case(self, where: str) -> None:
        def case() -> set[int]:
            simcuda.set_address_reuse("never")
            return {block(8, where).data_ptr() for _ in range(100)}

        first, second = case(), case()
        assert len(first) == len(second) == 100
        assert first & second

    def test_live_blocks_never_overlap(self) -> None:
        rules: list[Literal["immediate", "never"]] = ["immediate", "never"]
        generator = torch.Generator().manual_seed(0)
        live: dict[int, torch.Tensor] = {}
        for step, choice in enumerate(torch.randint(1 << 30, (3000,), generator=generator).tolist()):
            if step % 50 == 0:
                simcuda.set_address_reuse(rules[choice % 2])
            mark = choice % 41
            if mark in live:
                assert (live[mark] == mark).all()
            size = (1 << 20) + choice % 5000 if step % 40 == 0 else 1 + choice % 3000
            live[mark] = block(size, "cuda:0").fill_(mark)

    @pytest.mark.parametrize("width", [8, 32])
    @pytest.mark.parametrize(("reuse", "wrong"), [("immediate", 20), ("never", 0)])
    def test_the_rule_decides_accelerates_stale_tie(
        self, width: int, reuse: Literal["immediate", "never"], wrong: int
    ) -> None:
        """accelerate 1.16 keys a tie by the address of a host tensor that it then frees.

        When a weight that is read from disk gets that address, the tied weight is used in its place.
        """
        import accelerate  # only after the devices exist

        def output_is_wrong() -> bool:
            simcuda.set_address_reuse(reuse)
            layers = [nn.Linear(width, width, bias=False) for _ in range(4)]
            layers[3].weight = layers[0].weight
            model, batch = nn.Sequential(*layers), torch.randn(2, width)
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                expected = model(batch)
                accelerate.dispatch_model(
                    model, {"0": 0, "1": "disk", "2": "disk", "3": 0}, offload_dir=folder
                )
                return not torch.equal(model(batch), expected)

        assert sum(output_is_wrong() for _ in range(20)) == wrong


class TestMisuse:
    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"count": 3}, "already has 2 simulated devices"),
            ({"capacity": 1 << 20}, "already has 2 simulated devices"),
            ({"count": 0}, "must be 1 to 8"),
            ({"count": 9}, "must be 1 to 8"),
            ({"capacity": 1}, "at least 4096 bytes"),
            ({"capacity": -1}, "not a capacity"),
        ],
    )
    def test_another_installation_is_refused(self, arguments: dict[str, int], message: str) -> None:
        with pytest.raises(SimulatorError, match=message):
            simcuda.install(**arguments)
        assert torch.cuda.device_count() == 2

    @pytest.mark.parametrize("index", [-1, 2])
    def test_usage_needs_a_device(self, index: int) -> None:
        with pytest.raises(SimulatorError, match="no simulated device"):
            simcuda.device_usage(index)

    def test_bad_arguments_are_named(self) -> None:
        with pytest.raises(ValueError, match="nth"):
            simcuda.fail_allocation(-1)
        with pytest.raises(ValueError, match="'later'"):
            simcuda.set_address_reuse("later")  # type: ignore[arg-type]


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_of_any_rank_is_bit_equal_to_the_cpus(batch, masked):
    x = torch.randn(*batch, 5, 8)
    inputs = [x, x + 1, x * 2, *[torch.randn(*batch, 5, 5)] * masked]
    attend = nn.functional.scaled_dot_product_attention
    assert torch.equal(attend(*(each.cuda() for each in inputs)).cpu(), attend(*inputs))
