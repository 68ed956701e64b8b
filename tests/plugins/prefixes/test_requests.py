"""A request starts from the stored prefix, and gets the very logits that it would get without."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import quickthaw
from quickthaw.kernels import cpu
from quickthaw.plugins.decoding.prefix_caching import SharedPrefixes
from quickthaw.plugins.prefixes.pages import PrefixPages
from quickthaw.plugins.prefixes.restore import PrefixRestore
from quickthaw.plugins.stores.folder import FolderStore
from quickthaw.restore.restore import Restore
from support.prefixes import STORED, SYSTEM, ask, bits, chat, plain, prefix_file


@pytest.mark.usefixtures("patient")
def test_a_cold_instance_starts_from_it(either, prefix, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_IMAGES_GB", "0")
    answer = ask(quickthaw.load(either, prefix=prefix, wait=False))
    assert (answer.cached_tokens, bits(answer)) == (STORED, plain(either))


def test_every_salt_gets_the_prefix_and_none_gets_what_follows_it(either, prefix):
    model, long = quickthaw.load(either, prefix=prefix), chat("Where is the reef? " * 6)
    first, other, again = (ask(model, long, salt) for salt in "aba")
    assert first.cached_tokens == other.cached_tokens == STORED < again.cached_tokens
    assert bits(first) == bits(other) == bits(again) == plain(either, long)


@pytest.mark.parametrize(("model", "reused"), [("llama", 96), ("hybrid", 0)])
def test_a_prompt_that_shares_a_part_gets_its_whole_pages(model, reused, prefix, request):
    folder = request.getfixturevalue(model)
    prompt = chat(system={"role": "system", "content": SYSTEM["content"][:100] + "?" * 60})
    loaded = quickthaw.load(folder, prefix=prefix)
    answer = ask(loaded, prompt)
    assert (answer.cached_tokens, bits(answer)) == (reused, plain(folder, prompt))
    assert ask(loaded, prompt).cached_tokens >= 128


def test_a_prompt_whose_logits_are_wanted_is_computed(either, prefix):
    logits = quickthaw.load(either, prefix=prefix).logits(chat())
    np.testing.assert_array_equal(logits, quickthaw.load(either).logits(chat()))


def test_a_request_with_an_adapter_does_not_use_it(either, prefix, tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    config = '{"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["up_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    draw, name = np.random.default_rng(0).normal, "base_model.model.model.layers.0.mlp.up_proj"
    factors = {"A": draw(size=(2, 128)), "B": draw(size=(256, 2))}
    tensors = {f"{name}.lora_{k}.weight": each.astype("f4") for k, each in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    models = quickthaw.load(either, prefix=prefix), quickthaw.load(either)
    ours, theirs = (ask(each, lora=each.load_lora(folder)) for each in models)
    assert (ours.cached_tokens, bits(ours)) == (0, bits(theirs))


def test_two_models_in_one_process_keep_their_own(llama, prefix, tmp_path_factory):
    other = {"role": "system", "content": "Speak as the lighthouse's keeper does. " * 4}
    paths = prefix, prefix_file(tmp_path_factory.mktemp("other"), messages=[other])
    models = [quickthaw.load(llama, prefix=each) for each in paths]
    reused = [ask(m, chat(system=s)).cached_tokens for m in models for s in (SYSTEM, other)]
    assert reused == [STORED, 0, 0, STORED]


@pytest.mark.usefixtures("patient")
def test_a_full_cache_evicts_it_and_the_next_request_brings_it_back(either, prefix, monkeypatch):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 1)
    model, unrelated = quickthaw.load(either, prefix=prefix), list(range(150)) * 2
    assert bits(ask(model, unrelated)) == plain(either, unrelated)
    assert model.runtime.scheduler._pages.filled == 2
    answer = ask(model)
    assert (answer.cached_tokens, bits(answer)) == (STORED, plain(either))


def test_a_crowd_in_a_small_cache_gets_the_same_answers(either, prefix, monkeypatch):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 1)
    model, usual = quickthaw.load(either, prefix=prefix), quickthaw.load(either)
    ids, draws = model.task("generate").inputs.renderer.chat(chat(), 384), random.Random(0)
    prompts = [
        ids[: draws.choice([0, 70, 160, 170])] + draws.choices(range(256), k=draws.randint(1, 200))
        for _ in range(24)
    ]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda each: ask(model, each, str(len(each) % 3)), prompts))
    assert list(map(bits, answers)) == [bits(ask(usual, each)) for each in prompts]


def test_pages_are_neither_lost_nor_taken_from_a_sequence():
    draws, tokens = random.Random(0), list(range(16))
    pages = PrefixPages(SharedPrefixes(10, 4, kept=4), tokens, is_divisible=True)
    holds, live = {}, []  # the tokens up to the end of each page
    for _ in range(3000):
        if draws.random() < 0.3 and (at := pages.filled) < 4:
            pages.fill(at, lambda page, at=at: holds.update({page: tokens[: 4 * at + 4]}))
        elif live and draws.random() < 0.5:
            pages.release(*live.pop(draws.randrange(len(live))))
        else:
            prompt = tokens[: draws.randrange(17)] + [99] * draws.randrange(1, 20)
            table, length = pages.match(prompt, scope := draws.choice("ab"))
            assert all(holds[table[n]] == prompt[: 4 * n + 4] for n in range(length // 4))
            if not pages.reserve(table, len(prompt)):
                assert live
                pages.release(table, prompt[:length], scope)
                continue
            holds.update({page: prompt[: 4 * n + 4] for n, page in enumerate(table)})
            live.append((table, prompt, scope))
        assert all(holds[p] == each[: 4 * n + 4] for t, each, _ in live for n, p in enumerate(t))


def test_a_request_does_not_wait_for_a_store_that_is_slower_than_computing(
    llama, prefix, monkeypatch
):
    may_go_on, read = threading.Event(), FolderStore.read

    def stalling(store, key, *part):
        assert "/prefix-" not in key or may_go_on.wait(60)
        return read(store, key, *part)

    monkeypatch.setattr(FolderStore, "read", stalling)
    model = quickthaw.load(llama, prefix=prefix, wait=False)
    answer = ask(model)
    assert (answer.cached_tokens, bits(answer), model.wait(0)) == (0, plain(llama), False)
    may_go_on.set()
    model.wait()
    assert ask(model, salt="later").cached_tokens == STORED


def test_on_a_slow_link_it_waits_behind_the_weights(llama, prefix, cache, monkeypatch):
    quickthaw.load(llama, prefix=prefix)
    monkeypatch.setenv("QUICKTHAW_IMAGES_GB", "0")
    monkeypatch.setenv("QUICKTHAW_STORE", str(cache / "store"))
    monkeypatch.setenv("QUICKTHAW_CACHE", str(prefix.parent / "cold"))
    has_decided, restore, wait_for = threading.Event(), Restore._restore, PrefixRestore.wait_for

    def held_back(self, name):
        assert "layers" not in name or has_decided.wait(60)
        restore(self, name)

    def decide(self, *arguments):
        wait_for(self, *arguments)
        started.append(self._is_running() or self._pages.filled)
        has_decided.set()

    started = []
    monkeypatch.setattr(Restore, "_restore", held_back)
    monkeypatch.setattr(PrefixRestore, "wait_for", decide)
    monkeypatch.setattr("quickthaw.restore.download.Download._usual_seconds", lambda _: 1000)
    answer = ask(quickthaw.load(llama, prefix=prefix, wait=False))
    assert (started, bits(answer)) == ([0], plain(llama))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kv_type": "int8"}, '"kv_type": "int8"'),
        ({"backend": "torch"}, "only the cpu backend"),
        ({"context": STORED}, "fill the context"),
    ],
)
def test_it_is_ignored_where_it_does_not_fit(llama, prefix, settings, reason, caplog):
    prompt = chat(system={"role": "system", "content": SYSTEM["content"][:80]})
    answer = ask(quickthaw.load(llama, prefix=prefix, **settings), prompt)
    assert (answer.cached_tokens, bits(answer)) == (0, plain(llama, prompt, **settings))
    assert reason in caplog.text


def test_it_is_ignored_if_the_arithmetic_or_the_graph_has_changed(
    llama, prefix, monkeypatch, caplog
):
    quickthaw.load(llama, prefix=prefix)
    with monkeypatch.context() as patch:
        patch.setenv("QUICKTHAW_CPU", "portable")
        assert ask(quickthaw.load(llama, prefix=prefix)).cached_tokens == 0
    usual = quickthaw.ops.rms_norm
    monkeypatch.setattr(quickthaw.ops, "rms_norm", lambda *a, **k: usual(*a, **k) * 1.01)
    assert ask(quickthaw.load(llama, prefix=prefix)).cached_tokens == 0
    assert caplog.text.count("with other kernels") == 2


def test_the_file_may_ask_for_an_int8_cache(llama, tmp_path):
    path = prefix_file(tmp_path, kv_type="int8")
    answer = ask(quickthaw.load(llama, prefix=path, kv_type="int8"))
    assert (answer.cached_tokens, bits(answer)) == (STORED, plain(llama, kv_type="int8"))


def test_another_kind_of_cpu_builds_the_same_bytes(either, prefix, tmp_path, monkeypatch):
    digests = set()
    for threads, name in enumerate(filter(cpu._native.supports, cpu.INSTRUCTION_SETS[:-1]), 1):
        monkeypatch.setenv("QUICKTHAW_CPU", name)
        store = tmp_path / name
        digests.add(quickthaw.load(either, prefix=prefix, store=store, threads=threads).digest)
    assert len(digests) == 1
