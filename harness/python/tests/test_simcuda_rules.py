"""The rules of docs/reference/races.md. Each has a program that races, and a twin one step apart."""

import io
import pickle
import threading

import pytest
import torch
from offcheck import simcuda
from safetensors.torch import save, save_file
from torch import cuda

TWINS = {}
SAFE = {}
pytestmark = pytest.mark.usefixtures("tracking")


def twins(*expected):
    """`expected` is what the racing twin gives, such as "side write, default read"."""

    def register(program):
        TWINS[program.__name__] = program, list(expected)

    return register


def safe(program):
    SAFE[program.__name__] = program


def found():
    def side(access):
        who = "host" if access.stream is None else "side" if access.stream.number else "default"
        return f"{who} {access.kind}"

    return [f"{side(race.first)}, {side(race.second)}" for race in simcuda.take_races()]


@pytest.mark.parametrize("name", TWINS)
def test_a_program_races_and_its_twin_does_not(name):
    program, expected = TWINS[name]
    program(fixed=False)
    assert found() == expected
    simcuda.reset_races()
    program(fixed=True)
    assert found() == []


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_pattern_is_not_accused(name):
    SAFE[name]()
    assert found() == []


def ready(*shape, device=0):
    """A tensor that any stream may use."""
    tensor = torch.ones(shape or 4, device=f"cuda:{device}")
    cuda.synchronize(device)
    return tensor


def pinned():
    return torch.ones(4).pin_memory()


def on(stream, work):
    with cuda.stream(stream):
        return work()


def being_written(device=0):
    """A tensor, and the side stream that has yet to write it."""
    tensor, side = ready(device=device), cuda.Stream(device)
    on(side, tensor.zero_)
    return tensor, side


def arriving():
    """Pinned memory that the default stream has yet to write."""
    return ready().to("cpu", non_blocking=True)


def being_read_elsewhere():
    """A tensor of a side stream's pool, which the default stream has yet to read."""
    side = cuda.Stream()
    tensor = on(side, ready)
    tensor.sum()
    return tensor, side


UNAWAITED = "side write, default read"


@twins(UNAWAITED)
def rule_1_one_stream_is_in_order(fixed):
    tensor, side = being_written()
    on(side if fixed else None, tensor.sum)


@twins("side write, default read")
def rule_1_each_thread_has_its_own_current_stream(fixed):
    tensor, side = being_written()
    with cuda.stream(side):
        thread = threading.Thread(target=lambda: on(side if fixed else None, tensor.sum))
        thread.start()
        thread.join()


@twins(UNAWAITED)
def rule_1_each_device_has_its_own_current_stream(fixed):
    tensor, side = being_written(1)
    with cuda.stream(side if fixed else cuda.Stream(0)), cuda.device(0):
        tensor.sum()


@twins(UNAWAITED)
def rule_2_an_event_holds_the_work_before_it(fixed):
    tensor, side = ready(), cuda.Stream()
    event = side.record_event()
    on(side, tensor.zero_)
    if fixed:
        event.record(side)
    event.wait()
    event.record(side)  # too late for that wait
    tensor.sum()


@twins(UNAWAITED)
def rule_2_an_unrecorded_event_is_empty(fixed):
    tensor, side = being_written()
    (side.record_event() if fixed else cuda.Event()).synchronize()
    tensor.sum()


@twins("default write, host read")
def rule_3_the_host_learns_nothing_from_a_streams_wait(fixed):
    host, side = arriving(), cuda.Stream()
    side.wait_event(cuda.current_stream().record_event())
    if fixed:
        side.synchronize()
    host.sum()


@twins(UNAWAITED)
def rule_3_a_wait_passes_through_another_device(fixed):
    (tensor, side), other = being_written(), cuda.Stream(1)
    if fixed:
        other.wait_event(side.record_event())
    cuda.current_stream().wait_event(other.record_event())
    tensor.sum()


@twins(UNAWAITED)
def rule_4_wait_stream_does_not_cover_later_work(fixed):
    tensor, side = being_written()
    cuda.current_stream().wait_stream(side)
    if not fixed:
        on(side, tensor.zero_)
    tensor.sum()


WAITS = {
    "stream": lambda stream: stream.synchronize(),
    "event": lambda stream: stream.record_event().synchronize(),
    "stream_query": lambda stream: stream.query(),
    "event_query": lambda stream: stream.record_event().query(),
}
for name, wait in WAITS.items():

    def host_waits(fixed, wait=wait):
        tensor, side = being_written()
        wait(side if fixed else cuda.Stream())
        tensor.sum()

    TWINS[f"rule_5_{name}"] = host_waits, [UNAWAITED]


@twins(UNAWAITED)
def rule_6_synchronize_is_for_one_device(fixed):
    tensor, _ = being_written(1)
    cuda.synchronize(1 if fixed else None)
    tensor.sum()


@twins(UNAWAITED)
def rule_6_so_is_the_device_neutral_one(fixed):
    tensor, _ = being_written(1)
    torch.accelerator.synchronize(1 if fixed else 0)
    tensor.sum()


@twins("default write, side read")
def rule_7_a_side_stream_does_not_wait_for_the_default_one(fixed):
    tensor, side = ready().zero_(), cuda.Stream()
    if fixed:
        side.wait_stream(cuda.default_stream())
    on(side, tensor.sum)


@twins(UNAWAITED)
def rule_8_a_blocking_copy_waits_for_its_own_stream(fixed):
    tensor, side = being_written()
    on(side if fixed else None, pinned().cuda)
    tensor.sum()


@twins(UNAWAITED)
def rule_8_a_blocking_copy_is_an_access_too(fixed):
    tensor, side = being_written()
    on(side if fixed else None, tensor.cpu)


@twins(UNAWAITED)
def rule_9_the_device_is_written_later(fixed):
    on(cuda.Stream(), lambda: pinned().cuda(non_blocking=not fixed)).sum()


@twins("default read, host write")
def rule_9_pinned_memory_is_read_later(fixed):
    host = pinned()
    host.cuda(non_blocking=not fixed)
    host[1] = 2


@twins(UNAWAITED)
def rule_10_a_copy_from_pageable_memory_orders_nothing(fixed):
    on(cuda.Stream(), lambda: torch.ones(4).cuda(non_blocking=not fixed)).sum()


@twins("default write, host read")
def rule_11_pinned_memory_is_written_later(fixed):
    ready().to("cpu", non_blocking=not fixed).clone()


@twins("default write, host read")
def rule_12_pageable_memory_is_written_at_once(fixed):
    (torch.ones(4) if fixed else pinned()).copy_(ready(), non_blocking=True).sum()


@twins("default write, host read")
def rule_12_so_is_pinned_memory_with_gaps(fixed):
    host = pinned()[::2] if fixed else pinned()[:2]
    host.copy_(ready(2), non_blocking=True).sum()


@twins("default read, host write")
def rule_12_and_it_is_read_at_once(fixed):
    host = pinned()[::2] if fixed else pinned()[:2]
    ready(2).copy_(host, non_blocking=True)
    host.zero_()


RETURNS_TO_HOST = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
    "host_indices": lambda x: x[torch.tensor([0, 1])],
}
for name, fetch in RETURNS_TO_HOST.items():

    def values_return(fixed, fetch=fetch):
        other, host = ready(), arriving()
        fetch(other) if fixed else other[other.long()]
        host.sum()

    TWINS[f"rule_13_{name}"] = values_return, ["default write, host read"]

HOST_READS = {
    "operator": lambda x: x + 1,
    "list_of_tensors": lambda x: torch.cat([x, x]),
    "item": lambda x: x[0].item(),
    "scalar_of_a_device_operator": lambda x: torch.ones(2, device="cuda") * x[0],
    "numpy": lambda x: x.numpy(),
    "array": lambda x: x.__array__(),
    "tolist": lambda x: x.tolist(),
    "torch_save": lambda x: torch.save({"x": x}, io.BytesIO()),
    "pickle": pickle.dumps,
    "safetensors": lambda x: save({"x": x}),
}
for name, read in HOST_READS.items():

    def host_reads(fixed, read=read):
        host = arriving()
        if fixed:
            cuda.synchronize()
        read(host)

    TWINS[f"rule_14_{name}"] = host_reads, ["default write, host read"]


def test_rule_14_a_file_is_written_too_early(tmp_path):
    host = arriving()
    save_file({"x": host}, tmp_path / "early")
    assert found() == ["default write, host read"]
    cuda.synchronize()
    save_file({"x": host}, tmp_path / "late")
    assert found() == []


@twins("default write, host write")
def rule_14_the_host_writes_what_is_arriving(fixed):
    host = arriving()
    if fixed:
        cuda.synchronize()
    host.copy_(torch.ones(4))


@twins("default read, host write")
def rule_14_numpy_writes_what_is_leaving(fixed):
    host = pinned()
    view = host.numpy()
    host.cuda(non_blocking=True)
    if fixed:
        cuda.synchronize()
    view[2] = 7
    cuda.synchronize()


@twins("default read, side write")
def rule_15_the_source_stream_does_the_copy(fixed):
    tensor, side = ready(), cuda.Stream()
    tensor.to("cuda:1", non_blocking=False)
    if fixed:
        side.wait_stream(cuda.current_stream(0))
    on(side, tensor.zero_)


@twins("default write, side read")
def rule_15_only_the_destinations_current_stream_waits(fixed):
    on(None if fixed else cuda.Stream(1), ready().to("cuda:1").sum)


@twins("side write, default write")
def rule_15_the_copy_waits_for_the_destinations_current_stream(fixed):
    source = ready()
    tensor, side = being_written(1)
    on(side if fixed else None, lambda: tensor.copy_(source))


@twins("default read, side reuse")
def rule_16_a_free_waits_for_nothing(fixed):
    tensor, side = being_read_elsewhere()
    del tensor
    if fixed:
        side.wait_stream(cuda.current_stream())
    on(side, lambda: torch.ones(100, device="cuda") + 1)


@twins("default read, side reuse")
def rule_16_only_the_allocation_stream_gets_the_block_again(fixed):
    tensor, side = being_read_elsewhere()
    del tensor
    on(cuda.Stream() if fixed else side, ready)


@twins("default read, side reuse")
def rule_16_empty_cache_forgets(fixed):
    tensor, side = being_read_elsewhere()
    del tensor
    if fixed:
        cuda.empty_cache()
    on(side, ready)


@twins(UNAWAITED)
def rule_16_empty_cache_orders_nothing(fixed):
    tensor, _ = being_written()
    cuda.synchronize() if fixed else cuda.empty_cache()
    tensor.sum()


@twins("default write, side reuse")
def rule_16_an_empty_tensor_may_still_be_in_use(fixed):
    side = cuda.Stream()
    torch.ones(4, device="cuda")
    buffer = torch.empty(4, device="cuda")
    if fixed:
        side.wait_stream(cuda.current_stream())
    on(side, buffer.zero_)


@twins("default read, side reuse")
def rule_16_resizing_a_storage_frees_its_block(fixed):
    tensor, side = being_read_elsewhere()
    if fixed:
        tensor.record_stream(cuda.current_stream())
    tensor.untyped_storage().resize_(0)
    with cuda.stream(side):
        tensor.untyped_storage().resize_(16)
        tensor.zero_()


@twins("default read, side reuse")
def rule_17_record_stream_must_name_the_user(fixed):
    tensor, side = being_read_elsewhere()
    tensor[1:].record_stream(cuda.current_stream() if fixed else side)
    del tensor
    on(side, ready)


@twins(UNAWAITED)
def rule_17_record_stream_orders_no_live_access(fixed):
    tensor, side = being_written()
    cuda.current_stream().wait_stream(side) if fixed else tensor.record_stream(side)
    tensor.sum()


@twins("default read, host free")
def rule_18_only_torchs_pinned_memory_is_held_back(fixed):
    host = pinned() if fixed else torch.ones(4)
    if not fixed:
        cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    host.cuda(non_blocking=True)
    del host
    pinned().zero_()


@twins("side write, default write")
def columns_race_only_if_they_meet(fixed):
    matrix = ready(6, 8)
    on(cuda.Stream(), matrix[:, :4].zero_)
    matrix.t()[4 if fixed else 3 :].zero_()


@twins(UNAWAITED)
def a_lookup_races_only_with_a_write_of_the_whole_table(fixed):
    table, rows = ready(4, 2), torch.tensor([1], device="cuda")
    on(cuda.Stream(), (table[0] if fixed else table).zero_)
    torch.embedding(table, rows)


@twins("side write, side read")
def the_33rd_stream_is_the_first_again(fixed):
    tensor, _ = being_written()
    later = [cuda.Stream() for _ in range(32)]
    on(later[-1 if fixed else -2], tensor.sum)


@twins(UNAWAITED)
def a_result_is_written_by_its_stream(fixed):
    tensor, side = ready(), cuda.Stream()
    result = on(side, tensor.neg)
    if fixed:
        side.synchronize()
    torch._foreach_neg([result])


@safe
def a_copy_that_its_own_stream_uses():
    on(cuda.Stream(), lambda: pinned().cuda(non_blocking=True).sum())


@safe
def reads_on_two_streams_and_on_the_host():
    tensor, host = ready(), pinned()
    held = [on(cuda.Stream(), tensor.sum), tensor.sum(), host.cuda(non_blocking=True)]
    return held, host.sum(), host.numpy(), torch.save(host, io.BytesIO())


@safe
def writes_to_disjoint_slices():
    tensor, host, source = ready(), pinned(), ready(2)
    on(cuda.Stream(), tensor[::2].zero_)
    tensor[1::2].zero_()
    host[:2].copy_(source, non_blocking=True)
    host[2:].zero_()


@safe
def changing_and_freeing_a_pageable_source():
    host = torch.ones(4)
    host.cuda(non_blocking=True)
    host.zero_()


@safe
def pinned_temporaries_in_flight():
    for _ in range(3):
        pinned().cuda(non_blocking=True)


@safe
def a_pending_copy_that_is_copied_back():
    host = arriving()
    view = on(None, lambda: host.cuda(non_blocking=True))
    host.copy_(view + 1, non_blocking=True)


@safe
def a_numpy_view_of_what_streams_read_and_write_in_order():
    host, zeros = pinned(), ready() * 0
    view = host.numpy()
    host.cuda(non_blocking=True)
    host.copy_(zeros, non_blocking=True)
    cuda.synchronize()
    assert not view.any()


@safe
def a_free_after_the_host_has_waited():
    tensor, side = being_read_elsewhere()
    del tensor
    cuda.current_stream().synchronize()
    on(side, ready)


@safe
def what_touches_no_bytes():
    source = ready()
    for tensor in (on(cuda.Stream(), lambda: source.to("cpu", non_blocking=True)), being_written()[0]):
        holder = torch.nn.Parameter(torch.empty(0, device=tensor.device))
        holder.data = tensor.view(2, 2).t()[0].detach().expand(3, 2)
        torch.empty_like(tensor), torch.zeros_like(tensor), tensor.new_empty(2), tensor.to("meta")
        tensor.contiguous(), tensor.float(), tensor.reshape(4, 1), tensor.unfold(0, 2, 1), tensor.chunk(2)
        tensor.data_ptr(), tensor.is_pinned(), tensor.untyped_storage().nbytes(), tensor.is_set_to(tensor)
        tensor.resize_(4), tensor[:0].sum(), tensor.copy_(tensor), tensor.new_empty(0).set_(tensor)


@safe
def backward_through_a_side_stream():
    weight, side = ready().requires_grad_(), cuda.Stream()
    hidden = weight * 2
    side.wait_stream(cuda.current_stream())
    hidden.record_stream(side)
    result = on(side, hidden.exp)
    cuda.current_stream().wait_stream(side)
    result.record_stream(cuda.current_stream())
    result.sum().backward()
    (weight.grad + 1).cpu()


@safe
def a_model_on_two_devices_without_side_streams():
    layers = [torch.nn.TransformerEncoderLayer(8, 2, 16, device=f"cuda:{index}") for index in (0, 1)]
    optimizer = torch.optim.Adam([each for layer in layers for each in layer.parameters()])
    for _ in range(2):
        hidden = layers[0](torch.ones(2, 3, 8).cuda(non_blocking=True))
        layers[1](hidden.to("cuda:1", non_blocking=True)).sum().backward()
        optimizer.step()
