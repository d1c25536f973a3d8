"""Races as callers get them: the API, `--races` and `--sim-races`. test_simcuda_rules.py has the rules."""

import inspect
import multiprocessing
import random
import runpy
import sys
import textwrap
import threading

import pytest
import torch
from offcheck import simcuda
from offcheck.simcuda import Storage, Stream, Wait
from test_simcuda_setup import python
from torch import cuda

SIDE, DEFAULT = Stream(device=0, number=1), Stream(device=0, number=0)
pytestmark = pytest.mark.usefixtures("tracking")


def load(host=None):
    with cuda.stream(cuda.Stream()):
        return (torch.ones(8) if host is None else host).to("cuda", non_blocking=True)


def line():
    return inspect.currentframe().f_back.f_lineno


def test_a_race_names_the_storage_both_accesses_and_the_wait():
    host = torch.ones(8).pin_memory()
    weight = load(host)
    _, used_at = torch.nn.functional.relu(weight[2:5]), line()
    (race,) = simcuda.take_races()
    assert race.storage == Storage(
        device="cuda:0", address=weight.data_ptr(), size=32, start=8, end=20, copied_from=host.data_ptr()
    )
    first, second = race.first, race.second
    assert (first.operator, first.kind, first.stream, first.shape) == ("aten::copy_", "write", SIDE, (8,))
    assert (second.operator, second.kind, second.stream) == ("aten::relu", "read", DEFAULT)
    assert first.site.function == "load"
    assert second.frames[0].file == torch.nn.functional.__file__
    assert second.site[:2] == (__file__, used_at)
    assert race.missing == Wait(waiter=DEFAULT, awaited=SIDE)
    assert "`b.wait_stream(a)`, where `a` is side stream 1 of cuda:0 and `b` is the default" in str(race)
    assert simcuda.take_races() == []


def test_one_careless_free_is_one_race_with_its_line():
    weight, side = torch.empty(8, device="cuda"), cuda.Stream()
    address = weight.data_ptr()
    with cuda.stream(side):
        weight.zero_()
    weight, freed_at = None, line()
    torch.ones(2, device="cuda")
    torch.zeros(3, device="cuda")
    (race,) = simcuda.take_races()
    assert (race.storage.address, race.second.kind, race.count) == (address, "reuse", 2)
    assert race.freed_at[0][:2] == (__file__, freed_at)
    assert "record_stream(a)" in str(race)


def test_a_free_during_an_exception_leaves_the_exception_alone():
    def in_use():
        tensor = torch.empty(8, device="cuda")
        with cuda.stream(cuda.Stream()):
            return tensor.zero_()

    with pytest.raises(KeyError, match="lost"):
        _ = [in_use(), {}["lost"]]
    torch.ones(2, device="cuda")
    assert [race.freed_at[0].file for race in simcuda.take_races()] == [__file__]


def test_two_lines_race_once_whatever_the_tensor_or_the_caller():
    def use():
        load().sum()

    use()
    for _ in range(3):
        use()
    load().sum()
    assert [race.count for race in simcuda.take_races()] == [4, 1]


def test_any_file_name_survives():
    name = 'a "b"\\\n\u00e9\udcff.py'
    exec(compile("load().sum()", name, "exec"))
    assert simcuda.take_races()[0].second.site.file == name


def test_observing_is_no_access_and_orders_nothing():
    weight, host = load(), torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    with simcuda.observing():
        with simcuda.observing():
            assert weight.cpu().tolist() == [1] * 8
        assert (weight * 2).sum().item() + host.sum() + host.numpy().sum() == 20
        cuda.synchronize()
    assert simcuda.take_races() == []
    host.sum()
    weight.sum()
    assert [race.second.stream for race in simcuda.take_races()] == [None, DEFAULT]


def test_observing_is_for_one_thread():
    thread = threading.Thread(target=load().sum)
    with simcuda.observing():
        thread.start()
        thread.join()
    assert len(simcuda.take_races()) == 1


def test_off_finds_nothing_and_leaves_torch_as_it_was():
    simcuda.track_races(False)
    weight = load()
    weight.sum()
    assert torch.Tensor.numpy is torch._C.TensorBase.numpy
    simcuda.track_races()
    weight.sum()
    assert simcuda.take_races() == []


def test_a_reset_forgets_races_and_work_and_old_events():
    weight = load()
    weight.sum()
    old = cuda.current_stream().record_event()
    simcuda.reset_races()
    weight.sum()
    assert simcuda.take_races() == []
    simcuda.reset_races()
    weight = load()
    old.synchronize()
    weight.sum()
    assert len(simcuda.take_races()) == 1


def test_a_case_gives_the_same_races_whatever_came_before():
    def case(streams_before):
        for _ in range(streams_before):
            load()
        simcuda.reset_races()
        for _ in range(3):
            load().sum().to("cpu", non_blocking=True).item()
        return tuple(map(str, simcuda.take_races()))

    (races,) = {case(3 * attempt) for attempt in range(20)}
    assert len(races) == 2


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_goes_on_tracking():
    weight, host = load(), torch.ones(2, device="cuda").to("cpu", non_blocking=True)

    def child():
        weight.sum()
        host.sum()
        cuda.synchronize()
        weight.sum()
        sys.exit(10 + len(simcuda.take_races()))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(timeout=60)
    code = process.exitcode
    process.kill()
    assert (code, simcuda.take_races()) == (12, [])


def test_strided_views_race_exactly_when_they_share_an_element():
    chance, whole, places = random.Random(0), torch.empty(200, device="cuda"), torch.arange(200)
    verdicts = []

    def elements(view):
        return set(places.as_strided(*view).flatten().tolist())

    for _ in range(400):
        shapes = [[chance.randint(1, 4) for _ in range(chance.randint(0, 3))] for _ in range(2)]
        one, other = (
            (shape, [chance.randint(1, 15) for _ in shape], chance.randint(0, 12)) for shape in shapes
        )
        simcuda.reset_races()
        with cuda.stream(cuda.Stream()):
            whole.as_strided(*one).fill_(0)
        whole.as_strided(*other).neg()
        verdicts.append(bool(elements(one) & elements(other)))
        assert len(simcuda.take_races()) == verdicts[-1], (one, other)
    assert 50 < sum(verdicts) < 350


PROGRAM = """\
import torch

def prefetch(wait):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        weight = torch.ones(4).to("cuda", non_blocking=True)
    if wait:
        side.synchronize()
    return weight.sum()

"""


@pytest.mark.parametrize(
    ("flags", "ending", "status", "message"),
    [
        (["--races"], "prefetch(False)", 1, "script.py:9 in prefetch\n      return weight.sum()"),
        (["--races"], "prefetch(False); raise SystemExit(0)", 1, "1 race between streams"),
        (["--races"], "prefetch(True)", None, "no race"),
        (["--races"], "prefetch(True); raise SystemExit(3)", 3, "no race"),
        ([], "prefetch(False); raise SystemExit", None, ""),
    ],
)
def test_a_script_that_races_exits_with_1(tmp_path, monkeypatch, capsys, flags, ending, status, message):
    simcuda.track_races(False)
    (tmp_path / "script.py").write_text(PROGRAM + ending)
    monkeypatch.setattr(sys, "argv", ["simcuda", *flags, str(tmp_path / "script.py")])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with pytest.raises(SystemExit) as caught:
        runpy.run_module("offcheck.simcuda", run_name="__main__")
    assert caught.value.code == status
    assert message in capsys.readouterr().err
    assert simcuda.take_races() == []


def run_pytest(folder, *flags):
    arguments = ["-m", "pytest", "-p", "offcheck.simcuda.pytest_plugin", "-rA", *flags]
    return python(*arguments, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_a_test_that_races_fails(tmp_path):
    tests = """
        import pytest, unittest

        @pytest.fixture
        def racing(): prefetch(False)

        def test_races(): prefetch(False)
        def test_waits(): prefetch(True)
        def test_fixture(racing): pass
        def test_fails_too(): assert prefetch(False) == 0, "its own reason"

        @pytest.mark.xfail(strict=True)
        def test_known(): prefetch(False)

        class Old(unittest.TestCase):
            def test_style(self): prefetch(False)
    """
    (tmp_path / "test_a.py").write_text(PROGRAM + textwrap.dedent(tests))
    (tmp_path / "test_b.py").write_text(PROGRAM + "prefetch(False)")
    result = run_pytest(tmp_path, "--sim-cuda", "2", "--sim-races", "--continue-on-collection-errors")
    outcomes = {
        " ".join(each.split()[:2]) for each in result.stdout.split("summary info")[1].splitlines()[1:-1]
    }
    assert outcomes >= {
        "FAILED test_a.py::test_races",
        "PASSED test_a.py::test_waits",
        "ERROR test_a.py::test_fixture",
        "FAILED test_a.py::test_fails_too",
        "XFAIL test_a.py::test_known",
        "FAILED test_a.py::Old::test_style",
        "ERROR test_b.py",
    }, result.stdout
    own_failure = result.stdout.split("_ test_fails_too _")[1].split("Old.test_style")[0]
    assert "its own reason" in own_failure and "wait_stream" in own_failure


def test_sim_races_needs_sim_cuda(tmp_path):
    result = run_pytest(tmp_path, "--sim-races")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "add `--sim-cuda 2`" in result.stderr
