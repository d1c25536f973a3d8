"""What only CUDA has either works on simulated devices, or raises `SimulatorError`."""

import copy

import pytest
import torch
from offcheck import simcuda
from offcheck.simcuda import SimulatorError
from torch import nn
from torch.cuda import Event as ImportedEarly
from torch.nn import functional

DEVICE = "cuda:1"


@pytest.fixture(autouse=True)
def _devices():
    simcuda.install(2)
    torch.manual_seed(0)


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def test_a_device_has_every_property_of_a_real_one():
    real = getattr(torch._C, "_CudaDeviceProperties", object)
    properties = torch.cuda.get_device_properties(1)
    assert [name for name in dir(real) if name[0] != "_" and not hasattr(properties, name)] == []
    assert properties.memory_clock_rate * properties.memory_bus_width > 0


def test_cudnn_has_a_version_if_torch_was_built_with_it():
    assert ((torch.backends.cudnn.version() or 0) >= 90_000) == torch.backends.cudnn.is_available()


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.mm, [(2, 3), (3, 4)]),
        (torch.bmm, [(5, 2, 3), (5, 3, 4)]),
        (torch.addmm, [(4,), (2, 3), (3, 4)]),
        (torch.baddbmm, [(5, 2, 4), (5, 2, 3), (5, 3, 4)]),
    ],
)
def test_a_product_can_be_wider_than_its_factors(product, shapes):
    terms = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    expected, placed, out = product(*(each.float() for each in terms)), [x.to(DEVICE) for x in terms], ones(0)
    assert torch.equal(product(*placed, out_dtype=torch.float32).cpu(), expected)
    assert torch.equal(product(*placed, out_dtype=torch.float32, out=out).cpu(), expected)
    with pytest.raises(RuntimeError, match="dtypes must be the same"):
        product(*placed[:-1], placed[-1].float(), out_dtype=torch.float32)
    with pytest.raises(RuntimeError, match="same device"):
        product(*placed[:-1], terms[-1], out_dtype=torch.float32)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_softmax_can_be_wider_than_its_input(function):
    values = torch.randn(2, 5).half()
    actual = function(values.to(DEVICE), 1, dtype=torch.float32)
    assert torch.equal(actual.cpu(), function(values, 1, dtype=torch.float32))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("dtype", "margin"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_recurrent_layers_agree_with_the_cpu(kind, bias, dtype, margin):
    layer = kind(3, 4, num_layers=2, bias=bias, bidirectional=True, dtype=dtype)
    sequence = torch.randn(5, 2, 3, dtype=dtype)
    expected = layer(sequence)[0]
    torch.testing.assert_close(layer.to(DEVICE)(sequence.to(DEVICE))[0].cpu(), expected, atol=margin, rtol=0)


def test_ctc_loss_agrees_with_the_cpu():
    scores, targets = torch.randn(6, 1, 4).log_softmax(2), torch.tensor([[1, 2]])
    actual = functional.ctc_loss(scores.to(DEVICE), targets.to(DEVICE), [6], [2])
    assert torch.equal(actual.cpu(), functional.ctc_loss(scores, targets, [6], [2]))


def test_a_storage_keeps_its_bytes_and_its_device_when_resized():
    values = torch.arange(4.0, device=DEVICE)
    storage, others = values.untyped_storage(), simcuda.device_usage(1).live - 16
    for size in (64, 8):
        assert storage.resize_(size) is storage
        assert (storage.nbytes(), simcuda.device_usage(1).live - others) == (size, size)
        assert storage.device == torch.device(DEVICE)
    storage.resize_(16)
    assert values[:2].tolist() == [0, 1]
    assert storage.resize_(0).data_ptr() == 0
    simcuda.fail_allocation(0)
    with pytest.raises(torch.OutOfMemoryError):
        storage.resize_(16)
    assert simcuda.disarm()


def test_registered_host_memory_is_pinned():
    runtime, host = torch.cuda.cudart(), torch.ones(8)
    assert int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0
    assert host[4:].is_pinned()
    again = runtime.cudaHostRegister(host.data_ptr() + 4, 4, 0)
    assert "already mapped" in runtime.cudaGetErrorString(again)
    assert [int(runtime.cudaHostUnregister(host.data_ptr())) for _ in range(2)] == [0, 713]
    assert not host.is_pinned()


def test_streams_have_handles_and_come_in_rotation():
    handles = [torch.cuda.Stream().cuda_stream for _ in range(33)]
    others = [torch.cuda.default_stream(), torch.cuda.Stream(1), torch.cuda.Stream(priority=-1)]
    assert handles[32] == handles[0]
    assert len({*handles, *(each.cuda_stream for each in others)}) == 35


def test_a_stream_knows_its_priority():
    least, greatest = torch.cuda.Stream.priority_range()
    assert (least, greatest, torch.cuda.default_stream().priority) == (0, -3, 0)
    for asked, given in [(1, 0), (0, 0), (-1, -1), (-3, -3), (-9, -3)] * 33:
        with torch.cuda.stream(torch.cuda.Stream(1, priority=asked)):
            assert torch.cuda.current_stream(1).priority == given


def test_streams_and_events_are_the_same_under_each_of_their_names():
    assert isinstance(torch.cuda.current_stream(), torch.cuda.streams.Stream)
    event = ImportedEarly(blocking=True, external=True)
    assert isinstance(event, torch.cuda.streams.Event) and event.cuda_event == 0
    event.record(stream=torch.cuda.streams.Stream())
    assert event.cuda_event != 0 and event.query()


def test_foreach_needs_only_each_pair_on_one_device():
    values = [torch.ones(2, device=device) for device in ("cuda:0", "cuda:1", "cpu")]
    torch._foreach_add_(values, [each.clone() for each in values])
    assert [each.tolist() for each in values] == [[2, 2]] * 3
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_(values, values[::-1])
    torch._foreach_copy_(values, [ones(2)] * 3)
    assert [each.tolist() for each in values] == [[1, 1]] * 3


@pytest.mark.parametrize("target", ["cpu", "cuda:0", DEVICE])
def test_fill_takes_its_value_from_any_device(target):
    assert torch.zeros(2, device=target).fill_(ones()).tolist() == [1, 1]


@pytest.mark.parametrize("shapes", [[(2,), (2,)], [(2, 2), (2,)], [(2, 2), (2, 2)], [(3, 2, 2), (3, 2, 2)]])
def test_integers_have_no_matmul(shapes):
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.matmul(*(ones(*shape, dtype=torch.int64) for shape in shapes))


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda x: functional.conv2d(x, x), torch.int64),
        (lambda x: functional.max_pool2d(x, 2), torch.int64),
        (lambda x: torch.igamma(x, x), torch.bfloat16),
        (torch.histogram, torch.float32),
    ],
)
def test_what_only_the_cpu_computes_is_refused(call, dtype):
    call(torch.ones(1, 1, 2, 2, dtype=dtype))
    with pytest.raises(NotImplementedError, match="not implemented for"):
        call(ones(1, 1, 2, 2, dtype=dtype))


def test_dtypes_that_only_cuda_takes_work():
    experts = torch.tensor([[0, 2], [2, 3]], dtype=torch.int32, device=DEVICE)
    counts = torch.histc(experts, bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 2, 1])
    assert experts.bool().abs().tolist() == [[False, True], [True, True]]
    assert (experts.bool().trace().item(), experts.neg().abs().trace().item()) == (1, 3)


def test_a_generator_serves_only_its_own_kind_of_device():
    ours, hosts = torch.Generator(DEVICE).manual_seed(1), torch.Generator().manual_seed(1)
    twin = copy.deepcopy(ours)
    assert ours.device == twin.device == torch.cuda.default_generators[1].device == torch.device(DEVICE)
    draws = [torch.rand(4, device=DEVICE, generator=each) for each in (ours, twin, ours)]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.rand(4, device=DEVICE, generator=hosts)
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.rand(4, generator=ours)


def test_a_devices_random_state_can_be_restored():
    state, first = torch.cuda.get_rng_state(1), torch.rand(4, device=DEVICE)
    torch.cuda.set_rng_state(state, 1)
    assert torch.equal(torch.rand(4, device=DEVICE, generator=torch.cuda.default_generators[1]), first)


GAPS = {
    "operator": lambda: torch.batch_norm_stats(ones(2, 2), 0.1),
    "backward": lambda: nn.LSTM(2, 2, device=DEVICE)(ones(1, 2))[0].sum().backward(),
    "dtype": lambda: functional.avg_pool3d(ones(1, 2, 2, 2, dtype=torch.bfloat16), 2),
    "fft": lambda: torch.fft.rfft(ones(4, dtype=torch.half)),
    "made sparse": lambda: ones(2).to_sparse(),
    "moved sparse": lambda: torch.ones(2).to_sparse().to(DEVICE),
    "binding": lambda: torch.cuda.current_blas_handle(),
    "runtime": lambda: torch.cuda.cudart().cudaProfilerStart(),
    "sensor": lambda: torch.cuda.utilization(),
    "graph": lambda: torch.cuda.CUDAGraph(),
    "data parallel": lambda: nn.DataParallel(nn.Linear(2, 2, device="cuda:0"))(torch.ones(2, 2)),
    "offset": lambda: torch.Generator(DEVICE).set_offset(4),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("gap", GAPS)
def test_a_gap_is_the_simulators_error(gap):
    with pytest.raises(SimulatorError, match="simulated CUDA devices lack"):
        GAPS[gap]()


def test_inductor_is_a_gap():
    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda values: values + 1)(ones(2))
    assert isinstance(caught.value.__context__, SimulatorError)


def test_a_mistake_that_cuda_refuses_too_is_no_gap():
    with pytest.raises(RuntimeError, match="not implemented for 'Long'") as caught:
        ones(2, dtype=torch.int64).softmax(0)
    assert not isinstance(caught.value, SimulatorError)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.mT,
        lambda x: x[1:, 3::2],
        lambda x: x[:1].expand(5, -1),
        lambda x: x.view(2, 4, 3, 37).contiguous(memory_format=torch.channels_last),
    ],
)
def test_strided_copies_and_what_is_computed_from_them_repeat_bit_for_bit(dtype, view):
    source, results, held = view(torch.randn(24, 37).to(dtype)), [], []
    for attempt in range(4):
        simcuda.set_address_reuse("never" if attempt % 2 else "immediate")
        held.append(ones(1 + 3 * attempt))  # moves the addresses that follow
        placed = source.to("cuda:0", non_blocking=True).to(DEVICE)
        assert placed.stride() == source.clone().stride()
        back = torch.empty(*source.shape, 2, dtype=dtype)[..., 1].copy_(placed)
        assert torch.equal(back, source)
        results.append((placed @ placed.mT).softmax(-1).sum(0).cpu())
    assert all(torch.equal(each, results[0]) for each in results)
