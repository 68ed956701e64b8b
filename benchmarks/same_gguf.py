"""Compares quickthaw with llama.cpp and any llama-bench on the same GGUF file, and with OpenVINO.

pip install '.[test]' llama-cpp-python    # compiles llama.cpp for this CPU
python benchmarks/same_gguf.py 360M 1.7B qwen35 qwen3moe gpt-oss deepseek2 granitehybrid

OpenVINO GenAI reads its own export of the model, and needs a venv of its own:

python -m venv DIR && DIR/bin/pip install openvino-genai optimum-intel nncf
python benchmarks/same_gguf.py 360M 1.7B --openvino DIR
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from compare import HERE, PEER, QUICKTHAW, cpu_name, heading, row, run

from quickthaw.kernels.cpu import instruction_set

REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")}
RANDOM = ("qwen35", "qwen3moe", "gpt-oss", "deepseek2", "granitehybrid")
# For decode and prefill, where a model has its own.
TARGETS = dict.fromkeys(("gpt-oss", "deepseek2", "granitehybrid"), (1.3, 1.8))
TYPES = ["Q4_0", "Q4_K_M", "Q8_0"]
LONG = 4000
OPENVINO_FORMATS = {"Q4": "int4 --sym --group-size 32", "Q8": "int8"}  # by the start of a type

Speeds = dict[str, float]
Engine = Callable[[], Speeds]


def printed(*command: object) -> Speeds:
    return json.loads(run(*command).output)


def llama_bench(program: str, gguf: Path, threads: int) -> Speeds:
    options = ["-m", gguf, "-t", threads, "-p", 512, "-n", 64, "-r", 1, "-o", "json"]
    output = run(*shlex.split(program), *options).output
    tests = json.loads(output[output.index("[") :])
    return {"decode" if each["n_gen"] else "prefill": each["avg_ts"] for each in tests}


def beside_a_busy_core(engine: Engine) -> Speeds:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return engine()
        finally:
            other.kill()


def best_of(tried: Collection[Speeds]) -> Speeds:
    return {key: max(each[key] for each in tried) for key in ("decode", "prefill")}


def llama_cpp(gguf: Path, threads: int, depth: int = 0) -> Speeds:
    """Returns llama.cpp's speeds, each the better of flash attention on and off."""
    job = [*PEER, "llama_cpp_speed", gguf, threads]
    return best_of([printed(*job, flash_attention, depth) for flash_attention in ("on", "off")])


def peers_of(gguf: Path, model: str, kind: str, arguments: Namespace) -> dict[str, Engine]:
    """Returns the engines to compare with besides llama.cpp, by name."""
    venv, threads = arguments.openvino, arguments.threads
    peers = {each: partial(llama_bench, each, gguf, threads) for each in arguments.peer}
    if venv and model in REAL and (weights := OPENVINO_FORMATS.get(kind[:2])):
        export = openvino_export(venv, model, weights.split(), gguf.parent)
        job = [venv / "bin/python", HERE / "peers.py", "openvino_speed", export, threads]
        peers["OpenVINO GenAI"] = partial(printed, *job)
    return peers


def in_turns(engines: list[Engine], rounds: int) -> list[Speeds]:
    """Runs the engines in turns, and returns each one's median figures."""
    results = zip(*([engine() for engine in engines] for _ in range(rounds)), strict=True)
    keys = ("decode", "prefill", "bandwidth", "bandwidth_share", "peak", "peak_share")
    return [{k: statistics.median(e.get(k) or 0 for e in own) for k in keys} for own in results]


def show(ours: Speeds, theirs: Speeds, tokens: int, decode: float, prefill: float) -> None:
    share, bandwidth = ours["bandwidth_share"], ours["bandwidth"] / 1e9
    note = f"{share:.0%} of {bandwidth:.1f} GB/s" if share else ""
    row("decode, tokens/s", ours["decode"], theirs["decode"], f">={decode}", note)
    share, peak = ours["peak_share"], ours["peak"] / 1e9
    note = f"{share:.0%} of {peak:.0f} GMAC/s" if share else ""
    row(f"prefill of {tokens}, tokens/s", ours["prefill"], theirs["prefill"], f">={prefill}", note)


def compare_short(gguf: Path, model: str, peers: dict[str, Engine], arguments: Namespace) -> None:
    flags = ["--backend=cpu", "--threads", arguments.threads, "--repeat=1", "--json"]
    ours = partial(printed, *QUICKTHAW, "bench", gguf, *flags)
    busy = [partial(beside_a_busy_core, ours)] if arguments.busy else []
    engines = [ours, partial(llama_cpp, gguf, arguments.threads), *peers.values(), *busy]
    own, theirs, *others = in_turns(engines, arguments.rounds)
    heading(f"{gguf.stem}: {gguf.stat().st_size / 1e6:.0f} MB", "llama.cpp")
    show(own, theirs, 512, *TARGETS.get(model, (1.5, 3) if model in REAL else (1.25, 1.5)))
    by_peer = dict(zip(peers, others, strict=False))
    if len(by_peer) > 1:
        by_peer["the best of those peers"] = best_of(by_peer.values())
    for name, speeds in by_peer.items():
        heading(f"{gguf.stem}, beside {name}", "peer")
        show(own, speeds, 512, 1.5, 1.5)
    if busy:
        heading(f"{gguf.stem}, with a core busy elsewhere", "quiet")
        show(others[-1] | {"bandwidth_share": 0, "peak_share": 0}, own, 512, 0.4, 0.4)


def compare_long(gguf: Path, threads: int) -> None:
    ours = partial(printed, *PEER, "quickthaw_speed", gguf, threads, LONG)
    own, theirs = in_turns([ours, partial(llama_cpp, gguf, threads, LONG)], rounds=1)
    heading(f"{gguf.stem}, at {LONG:,} tokens, in one round", "llama.cpp")
    show(own, theirs, LONG, 1.3, 1.8)


def gguf_of(model: str, kind: str, work: Path) -> Path:
    """Returns a GGUF file of the model, which llama.cpp's own quantizer makes."""
    dense, gguf = work / f"{model}.gguf", work / f"{model}-{kind}.gguf"
    if kind == "MXFP4":  # is written as it is, since the dense model would take 5 GB
        dense = gguf
    if not dense.exists() and model in REAL:
        run(*PEER, "to_gguf", run(*PEER, "download", REAL[model]).output.strip(), dense)
    elif not dense.exists():
        run(sys.executable, HERE / "random_gguf.py", model, dense)
    if not gguf.exists():
        run(*PEER, "llama_cpp_quantize", dense, gguf, kind, os.cpu_count())
    return gguf


def openvino_export(venv: Path, model: str, weights: list[str], work: Path) -> Path:
    """Returns the folder of the model in OpenVINO's format, after exporting it if it is missing."""
    if not (folder := work / f"{model}-openvino-{weights[0]}").exists():
        source, draft = run(*PEER, "download", REAL[model]).output.strip(), work / "openvino-draft"
        options = ["--task", "text-generation-with-past", "--weight-format", *weights]
        run(venv / "bin/optimum-cli", "export", "openvino", "-m", source, *options, draft)
        draft.rename(folder)
    return folder


@contextmanager
def workplace(kept: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        (work := kept or Path(scratch)).mkdir(parents=True, exist_ok=True)
        os.environ.update(QUICKTHAW_CACHE=f"{work}/cache", QUICKTHAW_STORE=f"{work}/store")
        yield work


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=[*REAL, *RANDOM])
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long", action="store_true", help=f"also at {LONG:,} tokens, once")
    parser.add_argument("--busy", action="store_true", help="also beside a process that spins")
    parser.add_argument("--peer", action="append", default=[], help="as 'DIR/llama-bench -rtr 1'")
    parser.add_argument("--openvino", type=Path, metavar="DIR", help="the venv of OpenVINO GenAI")
    parser.add_argument("--keep", type=Path, help="a folder for the files, to use them again")
    arguments = parser.parse_args()

    os.environ["CI"] = "true"  # turns OpenVINO's telemetry off
    if arguments.busy:  # or the process that spins would find a core of its own
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    print(f"{cpu_name()}, {arguments.threads} threads, medians of {arguments.rounds} rounds")
    print("quickthaw:", instruction_set())
    print("llama-cpp-python:", run(*PEER, "llama_cpp_info").output.strip())
    with workplace(arguments.keep) as work:
        for model in arguments.models:
            for kind in ["MXFP4"] if model == "gpt-oss" else arguments.types:
                gguf = gguf_of(model, kind, work)
                run(*QUICKTHAW, "run", gguf, "--backend=cpu", "--raw", "Hi", "--max-tokens=1")
                compare_short(gguf, model, peers_of(gguf, model, kind, arguments), arguments)
                if arguments.long:
                    compare_long(gguf, arguments.threads)


if __name__ == "__main__":
    main()
