"""Building, caching and installing the simulator. Most tests use a mock torch and a mock compiler."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest
from offcheck.simcuda import SimulatorError, _library

MOCK_COMPILER = """\
#!/bin/sh
echo run >>"$0.runs"
while [ "$1" != -o ]; do shift; done
printf half >"$2"
sleep 0.2
printf ' and half' >>"$2"
"""


def mock_torch(folder: Path, minor: int = 15) -> Path:
    header = folder / "include/torch/headeronly/version.h"
    header.parent.mkdir(parents=True)
    parts = {"MAJOR": 2, "MINOR": minor, "PATCH": 0}
    header.write_text("".join(f"#define TORCH_VERSION_{part} {number}\n" for part, number in parts.items()))
    libtorch = folder / "lib/libtorch_cpu.so"
    libtorch.parent.mkdir()
    libtorch.touch()
    return libtorch


def refusal(libtorch: Path) -> str:
    with pytest.raises(SimulatorError, match="--devices cpu") as caught:
        _library.build(libtorch)
    return str(caught.value)


def python(*arguments: str | Path, cwd: Path | None = None, **env: str) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **env}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True)


def script_output(script: str, **env: str) -> list[str]:
    result = python("-c", textwrap.dedent(script), cwd=None, **env)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


class TestBuild:
    @pytest.fixture(autouse=True)
    def compiler(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
        compiler = tmp_path / "c++"
        compiler.write_text(MOCK_COMPILER)
        compiler.chmod(0o755)
        monkeypatch.setenv("CXX", str(compiler))
        monkeypatch.setenv("OFFCHECK_CACHE", str(tmp_path / "the cache"))
        return compiler

    def test_concurrent_runs_share_one_whole_build(self, tmp_path: Path) -> None:
        libtorch = mock_torch(tmp_path / "my torch")
        with ThreadPoolExecutor(4) as pool:
            contents = list(pool.map(lambda _: _library.build(libtorch).read_text(), range(4)))
        assert contents == ["half and half"] * 4
        assert (tmp_path / "c++.runs").read_text() == "run\n"

    def test_a_cached_build_needs_no_compiler(self, tmp_path: Path, compiler: Path) -> None:
        libtorch = mock_torch(tmp_path / "torch")
        built = _library.build(libtorch)
        compiler.unlink()
        assert _library.build(libtorch) == built
        assert built.is_relative_to(tmp_path / "the cache")

    def test_the_cache_follows_xdg(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.delenv("OFFCHECK_CACHE")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
        assert _library.build(mock_torch(tmp_path / "torch")).is_relative_to(tmp_path / "xdg/offcheck")

    def test_the_key_covers_torch_and_the_sources(
        self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        libtorch = mock_torch(tmp_path / "torch")
        original = _library.build(libtorch)
        sources = shutil.copytree(_library.BUILD_SCRIPT.parent, tmp_path / "sources")
        monkeypatch.setattr(_library, "BUILD_SCRIPT", sources / "build.sh")
        assert _library.build(libtorch) == original

        other_torch = _library.build(mock_torch(tmp_path / "elsewhere"))
        libtorch.write_text("reinstalled")
        reinstalled = _library.build(libtorch)
        (sources / "pool.h").write_text("edited")
        assert len({original, other_torch, reinstalled, _library.build(libtorch)}) == 4

    def test_a_failed_build_keeps_its_log_and_no_library(self, tmp_path: Path, compiler: Path) -> None:
        compiler.write_text(MOCK_COMPILER + "echo no such member; exit 1\n")
        message = refusal(mock_torch(tmp_path / "torch", minor=40))
        (log,) = tmp_path.glob("the cache/simcuda/*.log")
        assert "torch 2.40.0 (torch 2.11 to 2.16 is supported)" in message
        assert str(log) in message
        assert log.read_text() == "no such member\n"
        assert {path.suffix for path in log.parent.iterdir()} == {".log", ".lock"}

    def test_a_missing_compiler_is_named(self, tmp_path: Path, compiler: Path) -> None:
        compiler.unlink()
        assert f"no C++ compiler was found (tried {compiler})" in refusal(mock_torch(tmp_path / "torch"))

    def test_an_old_torch_is_refused(self, tmp_path: Path) -> None:
        assert "torch 2.10.0 is too old" in refusal(mock_torch(tmp_path / "torch", minor=10))

    def test_a_torch_without_headers_is_refused(self, tmp_path: Path) -> None:
        libtorch = mock_torch(tmp_path / "torch")
        shutil.rmtree(tmp_path / "torch/include")
        assert "lacks its C++ headers" in refusal(libtorch)

    def test_an_unusable_cache_is_named(self, tmp_path: Path) -> None:
        (tmp_path / "the cache").write_text("a file")
        assert "set OFFCHECK_CACHE" in refusal(mock_torch(tmp_path / "torch"))


class TestInstall:
    def test_nothing_happens_before_install(self) -> None:
        script = """
            import sys
            from offcheck import simcuda
            try:
                simcuda.host_usage()
            except simcuda.SimulatorError as error:
                print("install()" in str(error), "torch" in sys.modules)
        """
        assert script_output(script) == ["True False"]

    def test_a_prebuilt_library_needs_no_compiler_or_cache(self, tmp_path: Path) -> None:
        spec = find_spec("torch")
        assert spec and spec.origin
        shutil.copy(_library.build(Path(spec.origin).parent / "lib/libtorch_cpu.so"), tmp_path / "sim.so")
        script = f"""
            import os, torch
            from offcheck import simcuda
            os.chdir({str(tmp_path)!r})
            try:
                simcuda.install(3)
            except simcuda.SimulatorError as error:
                print("absent.so" in str(error), "--devices cpu" in str(error))
            os.environ["OFFCHECK_SIMCUDA_LIB"] = "sim.so"
            older = torch.ones(2)
            simcuda.install(3)
            print(older.to("cuda:2").device, repr(os.environ["CUDA_VISIBLE_DEVICES"]))
            del older
            print(simcuda.host_usage().live)
        """
        output = script_output(
            script,
            OFFCHECK_SIMCUDA_LIB="absent.so",
            OFFCHECK_CACHE=str(tmp_path / "cache"),
            CXX="false",
            CUDA_VISIBLE_DEVICES="0",
        )
        assert output == ["True True", "cuda:2 ''", "0"]

    def test_large_tensors_come_and_go_under_a_cap_on_address_space(self) -> None:
        script = """
            import resource, torch
            from offcheck import simcuda

            def pages(column):
                return int(open("/proc/self/statm").read().split()[column]) * resource.getpagesize()

            torch.set_num_threads(1)
            cap = pages(0) + (2 << 30)
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
            simcuda.install(8, capacity=80 << 30)
            resident = pages(1)
            for mebibytes in range(200, 300):  # 49 GiB in all, and never the same size twice
                pair = [torch.empty(mebibytes << 20, dtype=torch.uint8, device=d) for d in ("cpu", "cuda:7")]
                del pair
            torch.ones(256 << 20, dtype=torch.uint8).to("cuda:7")
            print(simcuda.device_usage(7).peak >> 20, pages(1) - resident < 64 << 20)
            try:
                torch.empty(4 << 30, dtype=torch.uint8, device="cuda:0")
            except torch.OutOfMemoryError as error:
                print("address space" in str(error))
        """
        assert script_output(script) == ["299 True", "True"]

    def test_transformers_offloads_what_a_small_device_cannot_hold(self, tmp_path: Path) -> None:
        script = f"""
            import torch
            from offcheck import simcuda
            simcuda.install(1, capacity=130_000)
            from transformers import LlamaConfig, LlamaForCausalLM

            sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=64)
            plain = LlamaForCausalLM(LlamaConfig(num_hidden_layers=6, **sizes))
            tokens = torch.tensor([[1, 2]])
            plain.save_pretrained({str(tmp_path)!r})
            print(torch.cuda.mem_get_info(), torch.accelerator.get_memory_info())
            model = LlamaForCausalLM.from_pretrained({str(tmp_path)!r}, device_map="auto")
            print(sorted(set(map(str, model.hf_device_map.values()))))
            with torch.no_grad():
                print(torch.allclose(model(tokens.cuda()).logits.cpu(), plain(tokens).logits, atol=1e-6))
        """
        assert script_output(script) == [f"(130000, {2 << 30}) (130000, 130000)", "['0', 'cpu']", "True"]


class TestPytestPlugin:
    @staticmethod
    def run(folder: Path, *flags: str, **env: str) -> subprocess.CompletedProcess[str]:
        arguments = ["-m", "pytest", "-p", "offcheck.simcuda.pytest_plugin", *flags]
        return python(*arguments, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **env)

    def test_the_devices_exist_before_conftest_is_imported(self, tmp_path: Path) -> None:
        (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.device_count() == 3\n")
        (tmp_path / "test_gpu.py").write_text(
            "import torch\n"
            "def test_backward():\n"
            "    weight = torch.ones(2, device='cuda:2', requires_grad=True)\n"
            "    (weight.to('cuda:0') * 3).sum().backward()\n"
            "    assert weight.grad.tolist() == [3, 3]\n"
        )
        result = self.run(tmp_path, "--sim-cuda", "3")
        assert result.returncode == 0, result.stdout + result.stderr
        assert "3 simulated CUDA device(s)" in result.stdout

    @pytest.mark.parametrize("flags", [(), ("-p", "offcheck.simcuda.pytest_plugin")])
    def test_the_environment_has_the_plugin(self, tmp_path: Path, flags: tuple[str, ...]) -> None:
        result = python("-m", "pytest", *flags, "--sim-races", cwd=tmp_path)
        assert "add `--sim-cuda 2`" in result.stderr

    def test_without_the_flag_torch_is_not_imported(self, tmp_path: Path) -> None:
        (tmp_path / "test_plain.py").write_text("import sys\ndef test(): assert 'torch' not in sys.modules\n")
        result = self.run(tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "simulated" not in result.stdout

    def test_a_failure_is_a_message_and_not_a_traceback(self, tmp_path: Path) -> None:
        (tmp_path / "torch.py").write_text("raise ImportError('a broken torch')\n")
        result = self.run(tmp_path, "--sim-cuda", "2")
        assert result.returncode == pytest.ExitCode.USAGE_ERROR
        assert "cannot import torch: a broken torch" in result.stderr
        assert "Traceback" not in result.stderr


def test_a_library_finds_no_triton_beside_simulated_devices(tmp_path):
    (tmp_path / "triton.py").touch()
    look = "print(importlib.util.find_spec('triton') is not None)"
    code = f"import importlib.util, offcheck.simcuda as it; {look}; it.install(); {look}"
    assert python("-c", code, cwd=tmp_path).stdout.split() == ["True", "False"]
