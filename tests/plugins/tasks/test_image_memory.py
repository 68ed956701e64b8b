"""Tests that the images of all requests together stay within their memory."""

import json
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext

import pytest
from PIL import Image, ImageFile

import quickthaw
from quickthaw import InvalidRequest, RequestContext, TaskContext
from quickthaw.handlers.app.context import ChildEvent
from quickthaw.plugins.images import reader
from quickthaw.plugins.tasks.generate.multimodal.memory_pool import MemoryPool
from support import calls, seeing, servers
from support.seeing import chat, data_url, noise, saved

MEASURE = """
import re, sys
from pathlib import Path
from quickthaw.plugins.images.reader import pages

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

for name in sys.argv[1:]:
    content = Path(name).read_bytes()
    (page,) = pages(content, 1, 0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    page.decode().resize((1000, 1000))
    print(name, (peak() - before) / page.memory)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.save(tmp_path_factory.mktemp("vision"), "qwen2_5_vl")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_decoding_takes_no_more_than_is_reserved(tmp_path):
    (rotated := Image.Exif())[0x0112] = 6
    kinds = [
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("CMYK", "JPEG", {"progressive": True}),
        ("RGB", "PNG", {"transparency": (0, 0, 0)}),
        ("I;16", "PNG", {"transparency": 0}),
        ("RGBA", "WEBP", {"method": 0}),
        ("I", "TIFF", {"compression": "tiff_lzw", "strip_size": 1 << 30}),
    ]
    files = [tmp_path / f"{mode}.{kind}" for mode, kind, _ in kinds]
    for file, (mode, kind, options) in zip(files, kinds, strict=True):
        Image.new(mode, (3000, 2000)).save(file, kind, exif=rotated, **options)
    command = [sys.executable, "-P", "-c", MEASURE, *files]
    lines = subprocess.check_output(command, text=True, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    shares = dict(line.rsplit(maxsplit=1) for line in lines.splitlines())
    assert len(shares) == len(kinds)
    assert all(0.3 < float(each) <= 1 for each in shares.values()), list(shares.values())


def test_an_image_that_cannot_fit_is_refused_before_it_is_decoded(folder, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "512")
    model, content = quickthaw.load(folder), saved(Image.new("1", (8000, 8000)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InvalidRequest, match=r"64,000,000 pixels takes 1,221 MB.* make it smaller"):
        model.chat(chat(content))


def test_requests_together_stay_within_the_memory_and_answer_as_alone(folder, monkeypatch):
    chats = [chat(*(saved(noise(300, 200, 2 * n + k)) for k in (0, 1))) for n in range(6)]
    alone = [quickthaw.load(folder).logits(each) for each in chats]
    model, decode, running, peaks = quickthaw.load(folder), reader._decoded, [], []
    processor = model.task("generate").inputs.images
    processor._working.capacity, processor._encoded.capacity = (
        1_300_000,
        1,
    )  # one page, and no patches

    def counted(*arguments):
        running.append(None)
        threading.Event().wait(0.01)
        peaks.append(len(running))
        running.pop()
        return decode(*arguments)

    monkeypatch.setattr(reader, "_decoded", counted)
    with ThreadPoolExecutor(len(chats)) as pool:
        together = list(pool.map(model.logits, chats))
    assert all((ours == theirs).all() for ours, theirs in zip(together, alone, strict=True))
    assert peaks == [1] * 24  # each page's patches were dropped, and made again


@pytest.mark.parametrize("failure", [MemoryError(), OSError("out of memory when reading image")])
def test_running_out_of_memory_is_not_blamed_on_the_image(folder, monkeypatch, failure):
    def fail(_):
        raise failure

    service, asked = calls.service_of(folder), chat(data_url(saved(noise(60, 60))))
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    response = service.handle(calls.chat_request({"messages": asked}))
    assert (response.status, response.headers["Retry-After"]) == (503, "5")
    assert "run out of memory" in json.loads(response.body)["error"]["message"]


def test_the_pool_admits_in_order_and_lets_a_cancelled_request_leave():
    pool, order, cancelled = MemoryPool(10), [], threading.Event()

    def work(size, cancelled=None):
        with pool.reserve(size, cancelled):
            order.append(size)

    with ThreadPoolExecutor(3) as threads, pool.reserve(6, None, "a"), pool.reserve(6, None, "a"):
        futures = []
        for arguments in ((5, cancelled), (99,), (1,)):
            futures.append(threads.submit(work, *arguments))
            servers.wait_until(lambda: len(pool._waiting) == len(futures))
        cancelled.set()
        assert isinstance(futures[0].exception(), CancelledError)
        assert order == []
    assert order == [99, 1]


def test_a_nested_request_does_not_wait_for_the_memory_of_its_caller():
    pool, outer = MemoryPool(10), threading.Event()
    outer.set()  # so that a reservation that has to wait is cancelled
    nested, stranger = ChildEvent(ChildEvent(outer)), ChildEvent(threading.Event())
    stranger.set()
    with pool.reserve(8, outer, outer):
        with pool.reserve(8, nested, nested):
            assert sum(pool._in_order.values()) == 16
        with pytest.raises(CancelledError), pool.reserve(8, stranger, stranger):
            pass


def test_small_reservations_overtake_a_large_one_and_do_not_delay_it():
    pool, admitted = MemoryPool(100, express_share=0.2), threading.Event()
    (impatient := threading.Event()).set()  # a reservation that has to wait is cancelled

    def large():
        with pool.reserve(999, None):
            admitted.set()

    with ThreadPoolExecutor(1) as threads, ExitStack() as small:
        with pool.reserve(70, None):
            threads.submit(large)
            servers.wait_until(lambda: pool._waiting)
            for _ in range(2):
                small.enter_context(pool.reserve(10, impatient))
            with pytest.raises(CancelledError):
                small.enter_context(pool.reserve(10, impatient))
            assert not admitted.is_set()
        assert admitted.wait(60)


def served(model, image):
    """Starts a request as a server does. It is cancelled after a minute, so no test can hang."""
    context = TaskContext(RequestContext("id", "POST", "", {}, "", False), threading.Event())
    timer = threading.Timer(60, context.cancelled.set)
    timer.daemon = True
    timer.start()
    options = {"max_tokens": 3, "ignore_eos": True}
    return model.run("generate", {"prompts": [chat(image)], "options": options}, context)


def test_a_thumbnail_is_answered_while_a_large_image_fills_the_memory(folder):
    model = quickthaw.load(folder)
    processor = model.task("generate").inputs.images
    processor._encoded.capacity = (
        4 * processor.encoder.width * 100
    )  # the large image needs twice this
    with closing(served(model, saved(noise(280, 280)))) as large:
        next(large)
        assert len(list(served(model, saved(noise(56, 56))))) == 3


def test_a_request_cannot_name_a_local_file(folder, tmp_path):
    model, file = quickthaw.load(folder), tmp_path / "secret.png"
    file.write_bytes(content := saved(noise(56, 56)))
    for source in (file, str(file), file.as_uri()):
        with pytest.raises(InvalidRequest, match="must be a data URL"):
            served(model, source)
    assert len(list(served(model, data_url(content)))) == 3
    assert model.chat(chat(file), max_tokens=1).token_ids


@pytest.mark.parametrize(("kind", "expected"), [("PNG", []), ("TIFF", []), ("PDF", [1 << 30])])
def test_only_a_pdf_reserves_memory_to_list_its_pages(folder, monkeypatch, kind, expected):
    processor, sizes = quickthaw.load(folder).task("generate").inputs.images, []
    processor._working.capacity = 2 << 30
    monkeypatch.setattr(
        MemoryPool, "reserve", lambda _, size, **__: nullcontext(sizes.append(size))
    )
    _, pages = processor.list_pages(chat(saved(noise(56, 56), kind)), 1000, None)
    assert (len(pages), sizes) == (1, expected)
