"""Tests, tunes and times the triton backend on a GPU machine, which needs no network.

It runs in parts, correctness first, and stops within its minutes. Run it again to go on.
Exit status: 0 if all is done, 1 if a part failed or missed its target, 3 if parts are left.
"""

import argparse
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import offline
from context import MISSED, ROOT, WORK

CHECKS = ("long-rows", "kernels", "more-kernels", "families", "models")
# Those that the targets depend on come first, in case the machine is taken back.
TIMINGS = ("tune-1", "tune-256", "8b", "start", "tune-16", "tune-64", "tune-128", "matmuls")
PART = Path(__file__).with_name("part.py")
STATUSES = {0: "passed", MISSED: "missed"}  # by a part's exit status


def main() -> int:
    parser = argparse.ArgumentParser(prog="python benchmarks/gpu", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"only these, even if done: {', '.join(CHECKS + TIMINGS)}"
    )
    parser.add_argument("--minutes", type=float, default=8, help="to stop within (default: 8)")
    parser.add_argument("--results", type=Path, help="the folder to resume from and write to")
    parser.add_argument(
        "--rehearse", action="store_true", help="on a simulated GPU, at small sizes"
    )
    parser.add_argument(
        "--pack",
        nargs="*",
        metavar="PACKAGE",
        help=f"with a network: collect what the GPU machine lacks into {offline.WHEELS}",
    )
    arguments = parser.parse_args()
    if unknown := [each for each in arguments.parts if each not in CHECKS + TIMINGS]:
        parser.error(f"there is no part {unknown[0]!r}; use {', '.join(CHECKS + TIMINGS)}")
    if not 0 < arguments.minutes < 1e4:
        parser.error("--minutes must be above 0, and below 10,000")
    if arguments.pack is not None:
        offline.pack(arguments.pack)
        return 0
    folder = arguments.results or WORK / ("rehearsal" if arguments.rehearse else "results")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {folder}: {error.strerror}")
    run = Run(folder.absolute(), arguments.rehearse, 60 * arguments.minutes)
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            run.resume(arguments.parts)
    finally:
        signal.signal(signal.SIGTERM, usual)
    return run.report(arguments.parts or CHECKS + TIMINGS)


class Run:
    """Keeps each part's outcome in results.json, while the card and the code are the same."""

    def __init__(self, folder: Path, is_rehearsal: bool, seconds: float) -> None:
        self._began, self._seconds, self._folder = time.monotonic(), seconds, folder
        paths = [*offline.unpack(), ROOT / "benchmarks", ROOT / "tests"]
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        self._variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        self._command = [sys.executable, "-u", PART, folder]
        if is_rehearsal:
            self._command.append("--rehearse")
        asked = subprocess.run(
            [*self._command, "card"], env=self._variables, stdout=subprocess.PIPE
        )
        if asked.returncode:
            sys.exit(1)
        self._file = folder / "results.json"
        self._results = {"card": asked.stdout.decode().strip(), "code": _code_digest(), "parts": {}}
        print(self._results["card"], flush=True)
        if self._file.exists():
            self._read_earlier_results()

    def _read_earlier_results(self) -> None:
        try:
            earlier = json.loads(self._file.read_bytes())
            changed = [each for each in ("card", "code") if earlier[each] != self._results[each]]
            parts = dict(earlier["parts"])
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{self._file} is damaged; delete it to start over")
        if not changed:
            self._results["parts"] = parts
            return
        kept = self._file.replace(self._file.with_name("earlier-results.json"))
        cause = f"they are of {earlier['card']}" if "card" in changed else "the code has changed"
        print(f"Starting over, with the tuning so far. The results are now in {kept}: {cause}.")

    def resume(self, named: list[str]) -> None:
        left = [each for each in CHECKS + TIMINGS if self._status(each) not in STATUSES.values()]
        left.sort(key=lambda each: (each in TIMINGS, self._status(each) != "not run"))
        for index, name in enumerate(named or left):
            if not named and name in TIMINGS and {*map(self._status, CHECKS)} != {"passed"}:
                break
            spent = time.monotonic() - self._began
            if index and spent > self._seconds / 2:  # it might be cut off, and the time wasted
                break
            outcome = self._run_part(name, self._seconds - spent)
            if outcome["status"] == "out of time":
                print(f"{name} ran out of time" + ("" if index else "; raise --minutes"))
                if self._status(name) in STATUSES.values():
                    continue  # its earlier outcome still holds
            self._results["parts"][name] = outcome
            temporary = self._file.with_suffix(".tmp")
            temporary.write_text(json.dumps(self._results, indent=2) + "\n")
            temporary.replace(self._file)

    def _run_part(self, name: str, seconds: float) -> dict:
        print(f"\n== {name}", flush=True)
        began, figures = time.monotonic(), []
        with (
            (self._folder / "log.txt").open("a", buffering=1) as log,
            subprocess.Popen(
                [*self._command, name],
                env=self._variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,  # so that its compilers and workers can be ended with it
            ) as process,
        ):
            timer = threading.Timer(seconds, os.killpg, (process.pid, signal.SIGKILL))
            timer.start()
            try:
                print(f"== {name}", file=log)
                for line in process.stdout:
                    print(line, end="", flush=True)
                    log.write(line)
                    if line.startswith("* "):
                        figures.append(line[2:].strip())
                process.wait()
            finally:
                timer.cancel()
                if process.poll() is None:  # as after Ctrl-C
                    os.killpg(process.pid, signal.SIGKILL)
        taken = time.monotonic() - began
        status = STATUSES.get(process.returncode, "out of time" if taken >= seconds else "FAILED")
        return {"status": status, "seconds": round(taken), "figures": figures}

    def _status(self, name: str) -> str:
        return self._results["parts"].get(name, {}).get("status", "not run")

    def report(self, names: tuple[str, ...]) -> int:
        print(f"\n{self._results['card']}")
        for name in names:
            part = self._results["parts"].get(name)
            print(f"{name:13} {self._status(name)}", *([f"in {part['seconds']} s"] if part else []))
            for figure in part["figures"] if part else ():
                print(f"{'':15} {figure}")
        print(f"results.json, tuning.json and log.txt are in {self._folder}")
        statuses = set(map(self._status, names))
        if "FAILED" not in statuses and statuses - {"passed", "missed"}:
            print("Parts are left: run this again.")
            return 3
        return int(statuses != {"passed"})


def _code_digest() -> str:
    folders = "kernels", "benchmarks/gpu", "tests/kernels/gpu"
    files = sorted(file for each in folders for file in (ROOT / each).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


if __name__ == "__main__":
    sys.exit(main())
