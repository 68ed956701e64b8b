"""Runs whole models in bfloat16 through the driver interface that `support.cuda` simulates."""

import ctypes
import gc
import json
import multiprocessing
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import quickthaw
from quickthaw import Layout, Planes, Quantization, QuickthawError, config, machine, registry
from quickthaw.artifact import records
from quickthaw.handlers import cli
from quickthaw.kernels import on_torch
from quickthaw.kernels.cpu import CpuBackend
from support import ROOT, TYPES, error, models, refusal
from support.graphs import LAYOUTS, Attending, OneMatmul, start, step, whole

pytest.importorskip("triton")

import triton

from quickthaw.kernels.triton import binaries, driver, repack
from support import cuda

PROMPT = [5, 6, 7]
BF16 = 0.02
FEW = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def assert_agrees(model, folder, **options):
    expected = quickthaw.load(folder, backend="torch", **options).logits(PROMPT)
    assert 0 < error(model.logits(PROMPT), expected) < BF16


def test_our_prototypes_and_constants_are_those_of_nvidias_header():
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    narrow = r"(unsigned int|int|CUdevice|CUresult|CU\w+_attribute|CUstreamCaptureMode) \w+"
    for name, ours in driver.PROTOTYPES.items():
        plain = name.removesuffix("_v2").removesuffix("WithFlags")
        renamed = re.search(rf"#define {plain} +(?:__CUDA_API_PT..\()?(\w+)", header)
        assert (renamed[1] if renamed else plain) == name or f"CUDAAPI {name}(" in header
        theirs = re.search(rf"CUresult CUDAAPI {plain}\((.*?)\);", header, re.DOTALL)[1].split(",")
        sizes = [4 if re.fullmatch(narrow, each.strip()) else 8 for each in theirs]
        assert list(map(ctypes.sizeof, ours)) == sizes, name
    for constant in (
        name for name, value in vars(driver).items() if type(value) is int and name[0] != "_"
    ):
        prefix = (
            "DEVICE_ATTRIBUTE(?:_COMPUTE_CAPABILITY)?|FUNC_ATTRIBUTE|STREAM(?:_CAPTURE_MODE)?|EVENT"
        )
        value = re.search(rf"CU_(?:{prefix})_{constant} += (\w+)", header)[1]
        assert int(value, 0) == getattr(driver, constant)


def test_auto_takes_the_gpu_says_so_and_gives_its_memory_back(tiny, simulate, caplog):
    simulated = simulate(90)
    model = quickthaw.load(tiny, quant="q4_0")
    assert "layers 0-2 on cuda:0 (Simulated GPU, " in caplog.text
    assert_agrees(model, tiny, quant="q4_0")
    model.complete(PROMPT, **FEW)
    assert not simulated.calls["cuMemAllocHost_v2"]
    del model
    gc.collect()
    assert not simulated.memory


def test_real_binaries_are_launched_with_their_parameters_in_order(simulate):
    simulated = simulate(89, compiles=True, tiles=None)
    runner, weights = start("triton", OneMatmul(20, 64), LAYOUTS["q4_0"])
    expected = weights["table.weight"][[3]] @ weights["matrix.weight"].T + weights["matrix.bias"]
    assert error(runner.run(step(whole([3]))), expected) < BF16
    assert len(simulated.variants) == len(simulated.compiled) > 3


def test_logits_stay_on_the_gpu_unless_someone_needs_them(flat, monkeypatch):
    model, reference = (quickthaw.load(flat, backend=name) for name in ("triton", "torch"))
    runner, fetched = model.runtime.scheduler._runner, []
    monkeypatch.setattr(runner, "run", lambda step, run=runner.run: fetched.append(1) or run(step))
    for options, needs_logits in (
        ({"temperature": 0.9, "top_p": 0.8, "top_k": 50, "seed": 3}, False),
        ({"logprobs": 0}, True),
        ({"presence_penalty": 1.0}, True),
        ({"regex": "[a-z]+"}, True),
    ):
        fetched.clear()
        options = {"max_tokens": 2, "temperature": 0} | options
        ours, theirs = (each.complete(PROMPT, **options).token_ids for each in (model, reference))
        assert (ours, bool(fetched)) == (theirs, needs_logits)


def test_a_prompts_logprobs_are_those_of_the_reference(flat):
    prompt, scores = list(range(5, 75)), []  # two chunks
    for backend in ("triton", "torch"):
        done = quickthaw.load(flat, backend=backend).complete(prompt, **FEW, prompt_logprobs=0)
        scores.append([each["logprob"] for each in done.prompt_logprobs[1:]])
    assert len(scores[0]) == 69
    assert error(np.array(scores[0]), np.array(scores[1])) < 1e-4


def test_a_token_is_one_cuda_graph_between_its_inputs_and_its_result(flat, simulate, monkeypatch):
    simulated = simulate(90)
    quickthaw.load(flat).stream(PROMPT, **FEW | {"max_tokens": 1}).finish()
    assert not simulated.calls["cuStreamBeginCapture_v2"]  # which would delay the first token
    tokens = quickthaw.load(flat).complete(PROMPT, **FEW).token_ids
    assert (simulated.calls["cuStreamBeginCapture_v2"], simulated.calls["cuGraphLaunch"]) == (1, 2)
    calls = [
        each for each in simulated.history if each.startswith(("cuMemcpy", "cuLaunch", "cuGraphL"))
    ]
    last_token = ["cuMemcpyHtoD_v2", "cuMemcpyHtoD_v2", "cuGraphLaunch", "cuMemcpyDtoH_v2"]
    assert calls[-5:] == ["cuMemcpyDtoH_v2", *last_token]
    monkeypatch.setenv("QUICKTHAW_CUDA_GRAPHS", "off")
    assert quickthaw.load(flat).complete(PROMPT, **FEW).token_ids == tokens
    assert simulated.calls["cuGraphLaunch"] == 2


@pytest.mark.parametrize("devices", ["cuda:0", "0=cpu"])
def test_a_pinned_restore_gives_the_same_model_and_writes_no_weight_cache(
    tiny, simulate, monkeypatch, cache, devices
):
    simulated = simulate(90)
    monkeypatch.setattr(repack, "_PROGRAM_BYTES", 4096)
    monkeypatch.setattr("quickthaw.contracts.checkpoint._SLAB_WEIGHTS", 4096)
    monkeypatch.setenv("QUICKTHAW_PINNED_RESTORE", "on")
    repacked = quickthaw.load(tiny, quant="q5_0", devices=devices).logits(PROMPT)
    assert simulated.calls["cuMemcpyHtoDAsync_v2"] > 2 * repack._BUFFERS
    assert not list(cache.glob("images/*"))
    monkeypatch.delenv("QUICKTHAW_PINNED_RESTORE")
    plain = quickthaw.load(tiny, quant="q5_0", devices=devices).logits(PROMPT)
    np.testing.assert_array_equal(repacked, plain)


class Doubling(Quantization):
    layout = Layout(dtype="float32")

    def decode(self, parts):
        return parts["w"] * 2

    def unpack(self, parts):
        return Planes(self.decode(parts).view("u4"))


def test_built_in_encodings_repack_on_the_gpu_and_one_that_computes_does_not():
    weights = np.random.default_rng(0).normal(size=(16, 256)).astype("f4")
    for encoding in (registry.quantizations[name] for name in (*TYPES, "bf16")):
        assert repack.origins_of(encoding, encoding.encode(weights)) is not None
    assert repack.origins_of(Doubling(), {"w": weights}) is None


def test_layers_can_be_placed_manually_on_two_gpus_and_the_cpu(tmp_path, simulate, caplog):
    folder = models.save(tmp_path / "model", "llama", num_hidden_layers=3, hidden_size=64)
    simulate(80, 120)
    (topology := tmp_path / "t.yml").write_text("0: {device: 'cuda[1]'}\n1-2:\n  device: cpu\n")
    model = quickthaw.load(folder, topology=topology, wait=False)
    assert re.search("0-1 on cuda:1 .* 1-2 on cpu .* 2-3 on cuda:0", caplog.text)
    assert len(model.complete(PROMPT, **FEW | {"max_tokens": 2}).token_ids) == 2
    assert_agrees(model, folder, topology=topology)


def test_what_cannot_fit_is_refused_with_the_numbers_before_it_is_built(tiny, simulate, cache):
    simulate(90, free=100 << 20)
    with pytest.raises(
        QuickthawError, match=r"does not fit: .* cuda:0 has 100 MB and needs 2\d\d MB"
    ):
        quickthaw.load(tiny, devices="cuda:0")
    assert not list(cache.glob("store/artifacts/*"))


def test_a_moved_kernel_cache_needs_no_compiling(flat, simulate, cache, tmp_path, monkeypatch):
    simulated = simulate(90)
    quickthaw.load(flat).logits([1])
    compiled, moved = len(simulated.compiled), shutil.move(cache, tmp_path / "elsewhere")
    monkeypatch.setenv("QUICKTHAW_CACHE", str(moved))
    quickthaw.load(flat).logits([1])
    assert len(simulated.compiled) == compiled > 0
    with monkeypatch.context() as patch:  # as in a container that was built with Triton
        patch.setattr(binaries, "has_triton", lambda: False)
        quickthaw.load(flat).logits([1])
        with pytest.raises(QuickthawError, match="not compiled, and Triton is not installed"):
            quickthaw.load(flat).logits([1, 2])
    next(moved.glob(f"kernels/triton-{triton.__version__}/sm_90/*")).write_bytes(b"cut short")
    quickthaw.load(flat).logits([1])
    assert len(simulated.compiled) == compiled + 1


def test_pinned_kernels_are_all_that_a_cold_start_needs(
    tiny, simulate, build, tmp_path, cache, monkeypatch
):
    simulated = simulate(
        89, free=300 << 20, processors=58
    )  # the plan must leave room for every shape of step
    digest = build("--gpu", "sm_89, 9.0", "--store", tmp_path / "store")
    assert digest == build("--gpu", "SM90", "--gpu", "sm_89", "--store", tmp_path / "store")
    store = shutil.move(tmp_path / "store", tmp_path / "moved")
    shutil.rmtree(cache)
    simulated.compiled.clear()
    monkeypatch.setattr(binaries, "has_triton", lambda: False)
    monkeypatch.setattr(cuda.Driver, "cuLaunchKernel", lambda *_: None)  # only loading matters
    monkeypatch.setenv("QUICKTHAW_PINNED_RESTORE", "on")
    runner = quickthaw.load(tiny, store=store, kernels=digest).runtime.scheduler._runner
    for count in (1, 2, 17, 65, 129):
        runner.run(step(whole([1] * count)))
        runner.run(step(*[([1], 0, [0])] * count))
    assert simulated.calls["cuModuleLoadData"] > 20
    assert not simulated.compiled


def test_inspect_checks_pinned_kernels_with_no_gpu(tiny, simulate, build, cache, capsys):
    def inspected(*flags):
        cli.main(["inspect", str(tiny), "--kernels", digest, "--json", "--backend=cpu", *flags])
        return json.loads(capsys.readouterr().out)

    simulate(90)
    digest = build("--gpu", "sm_89,sm_90")
    assert inspected()["kernels"] == "sm_89, sm_90"
    assert "for another model, --quant or release" in inspected("--quant", "q4_0")["problems"][0]
    next(cache.glob("store/kernels/triton-*/sm_90/*")).unlink()
    assert "has no kernels/triton-" in inspected("--quant", "q8_0")["problems"][0]


def test_stored_kernels_load_only_against_their_digest(tiny, simulate, build, cache, caplog):
    simulated = simulate(90)
    digest, other_card = build("--gpu", "sm_90"), build("--gpu", "sm_80")
    (bundle,) = cache.glob(f"store/kernels/triton-{triton.__version__}/sm_90/*")
    bundle.write_bytes(records.pack(binaries.VERSION, {"binaries": {}}))
    with pytest.raises(QuickthawError, match=r"does not match the pinned digest; .* --gpu sm_90"):
        quickthaw.load(tiny, kernels=digest)
    with pytest.raises(QuickthawError, match="has no kernels/0000"):
        quickthaw.load(tiny, kernels="0" * 64)
    with pytest.raises(QuickthawError, match="no digest of kernels"):
        quickthaw.load(tiny, kernels="latest")
    shutil.rmtree(cache / "kernels")
    for options in ({}, {"kernels": other_card}):
        simulated.compiled.clear()
        quickthaw.load(tiny, **options).logits([1])
        assert simulated.compiled
        assert ("the pinned kernels lack some" in caplog.text) == bool(options)
        shutil.rmtree(cache / "kernels")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", "sm_75"], "older GPUs run on the torch backend"),
        (["--gpu", "h100"], "use sm_80, "),
        (["--gpu", "sm_90", "--out", "x"], "--out"),
    ],
)
def test_a_wrong_target_is_refused_before_the_build(tiny, cache, flags, cause):
    assert cause in refusal("build", tiny, *flags)
    assert not list(cache.glob("store/artifacts/*"))


def test_an_old_gpu_takes_the_torch_backend_and_says_so(simulate, monkeypatch, caplog):
    simulate(75)
    monkeypatch.setattr(on_torch, "has_cuda", lambda: False)
    assert config.LoadConfig.read(backend="auto").set_up_backend().name == "cpu"
    assert "is sm_75, and the kernels need sm_80; install a build of torch" in caplog.text
    with pytest.raises(QuickthawError, match="is sm_75"):
        config.LoadConfig.read(backend="triton").set_up_backend()
    monkeypatch.setattr(on_torch, "has_cuda", lambda: True)
    backend = config.LoadConfig.read(backend="auto").set_up_backend()
    assert (backend.name, backend._device, backend.reads_in_place) == ("torch", "cuda:0", False)
    assert "the torch backend runs on it, with the weights still packed" in caplog.text


def test_without_a_gpu_the_cpu_runs_unless_a_gpu_is_named(tiny, simulate, caplog):
    simulate()
    assert (config.LoadConfig.read(backend="auto").set_up_backend().name, caplog.text) == (
        "cpu",
        "",
    )
    for devices, cause in (("cuda:0", "no NVIDIA GPU was found"), ("gpu", "names no device")):
        with pytest.raises(QuickthawError, match=cause):
            quickthaw.load(tiny, devices=devices)
    with pytest.raises(QuickthawError, match="has no kernels/0000"):
        quickthaw.load(tiny, backend="triton", kernels="0" * 64)
    with pytest.raises(QuickthawError, match="there is no cuda:1"):
        quickthaw.load(tiny, backend="triton", devices="cuda:1")
    quickthaw.load(tiny, backend="triton", devices="cuda:0")  # those were no failures of the build


def test_a_broken_driver_is_named(simulate, monkeypatch, caplog):
    simulate(90)
    monkeypatch.setattr(cuda.Driver, "cuInit", lambda *_: 803)
    assert config.LoadConfig.read(backend="auto").set_up_backend().name == "cpu"
    assert "running on the CPU, since the GPU's driver failed in cuInit" in caplog.text
    with pytest.raises(QuickthawError, match=r"\(803\)"):
        config.LoadConfig.read(backend="triton").set_up_backend()


def test_weights_with_no_cache_file_count_against_host_memory(tiny, simulate, monkeypatch):
    simulate(90)
    memory = machine.Memory(CpuBackend.overhead + 1000, "this container")
    monkeypatch.setattr(machine, "memory", lambda: memory)
    monkeypatch.setenv("QUICKTHAW_IMAGES_GB", "0")
    with pytest.raises(QuickthawError, match="the host must hold the model's 1 MB too"):
        quickthaw.load(tiny)
    monkeypatch.setenv("QUICKTHAW_PINNED_RESTORE", "on")
    monkeypatch.setattr(cuda.Driver, "cuLaunchKernel", lambda *_: None)
    assert quickthaw.load(tiny, devices="cuda:0").wait()


def test_a_graph_serves_a_batch_that_shrinks(simulate):
    simulated = simulate(90)
    ours, reference = (start(name, Attending(2, None))[0] for name in ("triton", "torch"))
    for past, count in enumerate((3, 3, 2)):
        each = step(*[([7 + page + past], past, [page]) for page in range(count)])
        assert error(ours.run(each), reference.run(each)) < BF16
    assert simulated.calls["cuGraphLaunch"] == 2


def test_a_failure_of_the_driver_names_the_call(tiny, simulate, monkeypatch):
    simulate(90)
    monkeypatch.setattr(cuda.Driver, "cuMemAlloc", lambda *_: 1 / 0)
    with pytest.raises(QuickthawError, match="failed in cuMemAlloc_v2: simulated failure"):
        quickthaw.load(tiny)


@pytest.mark.parametrize("stored", ["pinned", "cached"])
def test_a_driver_too_old_for_stored_kernels_is_named_before_any_weight_is_read(
    tiny, simulate, build, cache, monkeypatch, stored
):
    simulated = simulate(90)
    options = {"kernels": build("--gpu", "sm_90")}
    if stored == "pinned":
        shutil.rmtree(cache / "kernels")
    else:  # as in a container that was built with Triton
        options = {}
        monkeypatch.setattr(binaries, "has_triton", lambda: False)
    simulated.version = 12040
    with pytest.raises(QuickthawError, match=r"CUDA 13, .* only CUDA 12\.4; install driver 580 or"):
        quickthaw.load(tiny, **options)
    assert not simulated.calls["cuMemAlloc_v2"] + len(list(cache.glob("images/*")))
    simulated.version = 13000
    assert quickthaw.load(tiny, **options).wait()


def test_only_a_later_major_release_of_cuda_is_too_new(flat, simulate, cache):
    simulated = simulate(90)
    simulated.version, simulated.cuda_major = 12000, 12
    assert quickthaw.load(flat).logits([1]).any()
    shutil.rmtree(cache / "kernels")
    simulated.cuda_major = 13
    with pytest.raises(QuickthawError, match="install driver 580 or later, compile them with an"):
        quickthaw.load(flat).logits([1])


def test_a_bundle_from_before_the_race_was_mended_opens_but_is_not_used(
    flat, simulate, cache, caplog, monkeypatch
):
    """Uses the first release's cache keys for kernels that are otherwise current."""
    simulated = simulate(90)
    quickthaw.load(flat).logits(PROMPT)
    code = sorted((ROOT / "kernels/triton/code").glob("*.py"))
    source = records.digest(1, *(file.read_bytes() for file in code))
    old = {"cubin": b"racy", "name": "", "parameters": [], "shared_bytes": 0, "threads": 32}
    stale = {records.digest(source, repr(each)): old for each in simulated.compiled}
    store = config.store(None)
    bundle = binaries._put(store, "kernels/triton-3.6.0/sm_90", binaries=stale)
    digest = binaries._put(store, "kernels", bundles={"sm_90": bundle}).rpartition("/")[2]
    assert len(binaries.fetch(store, digest, 90)) == len(stale)
    shutil.rmtree(cache / "kernels")
    assert_agrees(quickthaw.load(flat, kernels=digest), flat)
    assert "the pinned kernels lack some" in caplog.text

    # Without Triton it is refused at once, and the same kernels in the cache count as none.
    for file in cache.glob("kernels/*/sm_90/*"):
        file.rename(file.with_name(file.name.partition("-")[2]))
    monkeypatch.setattr(binaries, "has_triton", lambda: False)
    with pytest.raises(QuickthawError, match="not compiled, and Triton is not installed; run"):
        quickthaw.load(flat, kernels=digest, wait=False)
    assert config.LoadConfig.read(backend="auto").set_up_backend().name == "cpu"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_with_advice_and_leaves_the_driver_alone(flat, simulate):
    simulated = simulate(90)
    held = [quickthaw.load(flat)]
    before = held[0].logits(PROMPT)

    def child():
        calls = simulated.calls.total()
        for use in (lambda: held[0].complete(PROMPT), lambda: quickthaw.load(flat)):
            with pytest.raises(
                QuickthawError, match=r"was forked .* load the model after the fork"
            ):
                use()
        held.clear()
        gc.collect()
        assert simulated.calls.total() == calls

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    assert process.exitcode == 0
    np.testing.assert_array_equal(held[0].logits(PROMPT), before)
