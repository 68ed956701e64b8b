"""Finds the GPUs that the `triton` backend can use, or else a fallback."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from quickthaw import QuickthawError
from quickthaw.contracts.backend import Backend, Setup

from .. import on_torch, placement
from . import binaries, driver
from .backend import DeviceBackend
from .gpu import OLDEST, Gpu

_log = logging.getLogger("quickthaw")


def backend_for(setup: Setup, has_device_files: bool) -> Backend | None:
    names_a_gpu = any(each.device != placement.CPU for each in placement.parse(setup.devices))

    def give_up(fault: str) -> Backend | None:
        if setup.is_chosen or names_a_gpu:
            raise QuickthawError(f"{fault}, or use --backend cpu")
        _log.warning(f"running on the CPU, since {fault}")
        return None

    try:
        found = driver.cards() if has_device_files else []
    except QuickthawError as error:
        return give_up(str(error).partition(", or use")[0])
    if cards := [each for each in found if each.architecture >= OLDEST]:
        if not (setup.kernels or binaries.has_triton() or binaries.has_cached()):
            return give_up(
                "the GPU has no kernels of this release; install quickthaw[gpu], or pin --kernels"
            )
        pinned = cache(partial(_pinned, setup))
        return DeviceBackend(
            {f"cuda:{c.ordinal}": Gpu(c, pinned(c.architecture)) for c in cards}, setup
        )
    for card in found:
        fault = f"the {card.model} is sm_{card.architecture}, and the kernels need sm_{OLDEST}"
        if not on_torch.has_cuda():
            return give_up(f"{fault}; install a build of torch with CUDA")
        _log.warning(f"{fault}, so the torch backend runs on it, with the weights still packed")
        return on_torch.TorchBackend(f"cuda:{card.ordinal}")
    if setup.is_chosen and binaries.has_triton():
        from .interpreter import Interpreter

        if setup.kernels and setup.store:
            binaries.architectures_in(setup.store, setup.kernels)  # all that can be checked here
        return DeviceBackend({"cuda:0": Interpreter()}, setup)
    if setup.is_chosen or names_a_gpu or setup.kernels:
        return give_up("no NVIDIA GPU was found; give the machine or its container one")
    return None


def _pinned(setup: Setup, architecture: int) -> Callable[[], binaries.Bundle] | None:
    """Starts fetching the pinned kernels, and returns a function that waits for them.

    The download overlaps the creation of the CUDA context.
    """
    if not (setup.kernels and setup.store):
        return None
    pool = ThreadPoolExecutor(1)
    fetched = pool.submit(binaries.fetch, setup.store, setup.kernels, architecture)
    pool.shutdown(wait=False)
    return fetched.result
