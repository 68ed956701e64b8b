"""Rehearses `python benchmarks/gpu` on the simulated driver."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from importlib import import_module
from pathlib import Path

import pytest

from support import ROOT

pytest.importorskip("triton")

from quickthaw.kernels.triton import driver, tuning
from quickthaw.kernels.triton.gpu import Gpu
from support import cuda

SCRIPT = ROOT / "benchmarks/gpu"
CHECKS = ["long-rows", "kernels", "more-kernels", "families", "models"]
# Prints a card's name, or does what `plan.json` says for a part: an exit status, or "hang".
STAND_IN = """
import json, pathlib, sys, time
plan, name = json.loads(pathlib.Path(__file__).with_name("plan.json").read_text()), sys.argv[-1]
print(plan.get("card", "A card") if name == "card" else f"* {name} ran")
time.sleep(600 * (plan.get(name) == "hang"))
sys.exit(0 if name == "card" else plan.get(name, 0))
"""


@pytest.fixture
def on_the_path(monkeypatch):
    for folder in (SCRIPT.parent, SCRIPT):
        monkeypatch.syspath_prepend(folder)


@pytest.fixture
def run(on_the_path, tmp_path, monkeypatch, capsys):
    """Returns a function that runs the command over stand-ins for its parts."""
    main = runpy.run_path(str(SCRIPT / "__main__.py"))["main"]
    main.__globals__["PART"] = tmp_path / "part.py"
    main.__globals__["PART"].write_text(STAND_IN)

    def go(*flags, plan=None):
        (tmp_path / "plan.json").write_text(json.dumps(plan or {}))
        monkeypatch.setattr("sys.argv", ["gpu", "--results", str(tmp_path / "results"), *flags])
        status, lines = main(), capsys.readouterr().out.splitlines()
        return status, [line[3:] for line in lines if line.startswith("== ")]

    return go


def test_nothing_is_timed_until_all_is_right_and_nothing_done_is_repeated(run, tmp_path):
    assert run(plan={"kernels": 1}) == (1, CHECKS)
    status, parts = run(plan={"8b": 10, "start": 1})
    assert (status, parts[:2], parts[-1]) == (1, ["kernels", "tune-1"], "matmuls")
    assert run() == (1, ["start"])  # a missed target stays missed
    assert run("8b") == (0, ["8b"])
    assert run() == (0, [])
    assert len(run(plan={"card": "Another card"})[1]) == 13
    assert json.loads((tmp_path / "results/earlier-results.json").read_text())["card"] == "A card"
    (tmp_path / "results/results.json").write_text("{")
    with pytest.raises(SystemExit, match="is damaged; delete it"):
        run()


def test_a_part_is_ended_at_the_deadline_and_holds_up_no_other(run, tmp_path):
    assert run(*CHECKS)[0] == 0
    assert run("--minutes", "0.02", plan={"tune-1": "hang"}) == (3, ["tune-1"])
    assert run("--minutes", "0.02", "models", plan={"models": "hang"})[1] == ["models"]
    parts = json.loads((tmp_path / "results/results.json").read_text())["parts"]
    assert parts["tune-1"]["status"] == "out of time"
    assert parts["models"]["figures"] == ["models ran"]
    status, parts = run()
    assert (status, parts[0], parts[-1]) == (0, "tune-256", "tune-1")


@pytest.mark.parametrize("processors", [58, 132])
def test_all_four_matmuls_of_an_8b_layer_are_timed(on_the_path, simulate, tmp_path, processors):
    simulate(90, tiles=None, processors=processors)
    context, gpu = import_module("context").Context(tmp_path), Gpu(driver.cards()[0])
    for tokens in (1, 16, 256):
        ops = import_module("matmuls").layer_matmuls(context, gpu, tokens)
        assert [each.matrix.rows for each in ops] == [6144, 4096, 28672, 4096]


def test_tuning_drops_a_wrong_tile_and_saves_the_best_of_the_rest(
    on_the_path, simulate, monkeypatch, tmp_path
):
    matmuls, context = import_module("matmuls"), import_module("context")
    simulate(90, tiles=None)
    monkeypatch.setattr(tuning, "FILE", Path(shutil.copy(tuning.FILE, tmp_path)))
    monkeypatch.setattr(matmuls.sass, "spilled_bytes", lambda _: 0)
    times = iter([3.0] * 4 + [1.0] + [2.0] * 4)  # for each matrix of each tile, until one is wrong
    monkeypatch.setattr(context.Context, "seconds", lambda *_: next(times))
    cuda.lose_inputs(monkeypatch, "x", lambda each: "matmul.matmul" in each and each.stages == 1)
    sizes = {"shape": (64, 64, 1, 64, 16), "copies_bytes": 0, "rounds": 1, "most_tiles": 3}
    with pytest.raises(context.WrongResult, match="'stages': 1"):
        matmuls.tune(context.Context(tmp_path, **sizes), 16)
    saved = tuning.Tuning(132, **json.loads(tuning.FILE.read_text())["sm_90"])
    assert saved.tile(16) == list(matmuls.candidates(16, 90))[1]
    assert saved.tile(64) == tuning.named("sm_90", 132).tile(64)


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.parametrize("parts", [("models", "tune-1", "matmuls"), ("tune-256", "8b", "start")])
def test_the_parts_run_on_the_simulated_driver(parts, tmp_path):
    command = [sys.executable, SCRIPT, "--rehearse", "--minutes", "30", "--results", tmp_path]
    done = subprocess.run([*command, *parts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert all(results[each]["figures"] for each in parts)


@pytest.mark.slow
def test_every_part_runs_from_the_packed_wheels_on_a_machine_that_lacks_them(tmp_path):
    files = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in files:
        (tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "repository" / name)
    script = tmp_path / "repository/benchmarks/gpu"
    subprocess.run([sys.executable, script, "--pack"], check=True)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (site,) = tmp_path.glob("bare/lib/*/site-packages")
    lacking = "quickthaw", "blake3", "gguf", "boto", "llguidance", "moto", "openai"
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in each.name.lower() for name in lacking):
            (site / each.name).symlink_to(each)
    command = [tmp_path / "bare/bin/python", script, "--rehearse", "--minutes", "60"]
    subprocess.run(command, check=True, env=os.environ | {"PIP_NO_INDEX": "1"})
    results = json.loads(next(tmp_path.glob("repository/build/gpu/*/results.json")).read_text())
    assert [each["status"] for each in results["parts"].values()] == ["passed"] * 13
