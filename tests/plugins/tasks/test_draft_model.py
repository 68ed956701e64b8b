"""Tests that a draft model saves steps, never changes an answer, and is reported if it is unfit."""

import io
import json
import logging
import random
import shutil
import threading
import weakref
from collections import Counter
from contextlib import redirect_stdout, suppress
from logging import StreamHandler

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quickthaw
from quickthaw import QuickthawError, TaskContext, Unavailable, machine
from quickthaw.artifact.finder import NameFinder
from quickthaw.handlers.app.models.served import ServedModels
from quickthaw.handlers.app.models.settings import read_catalog
from quickthaw.handlers.cli import arguments, baking, run
from quickthaw.handlers.sdk import tiny
from quickthaw.plugins.decoding.draft_runner import DraftSequence
from quickthaw.plugins.decoding.sampler import StandardSampler
from support import adapters, cli, models, refusal, scoring
from support.drafts import draft_model, loaded, weights_of, without_collector

PROMPT = random.Random(0).choices(range(256), k=25)
RECURRENT = {"model_type": "qwen3_5_text", "head_dim": 32, "full_attention_interval": 2}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
RECURRENT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
OPTIONS = {"max_tokens": 70, "ignore_eos": True, "temperature": 0, "logprobs": 1}


def with_noise(source, folder, share):
    """Copies a checkpoint with noise in its weights, so that the two agree on most tokens."""
    shutil.copytree(source, folder)
    chance, tensors = np.random.default_rng(1), load_file(folder / "model.safetensors")
    noisy = {n: t * chance.normal(1, share, t.shape).astype("f4") for n, t in tensors.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("models"), {}
    for name, config in ("llama", {}), ("recurrent", RECURRENT):
        found[name] = tiny.checkpoint(root / name, config)
        found[f"near {name}"] = with_noise(found[name], root / f"near-{name}", 0.02)
    return found


def record(runner):
    """Returns a list that gets the number of tokens in each call of a runner's `run`."""
    sizes, run = [], runner.run
    runner.run = lambda step: sizes.append(len(step.tokens)) or run(step)
    return sizes


@pytest.mark.parametrize("family", ["llama", "recurrent"])
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.2, "seed": 5},
        {"temperature": 1, "top_k": 3, "seed": 6, "repetition_penalty": 1.1, "logit_bias": {7: 1}},
    ],
)
def test_a_draft_model_saves_steps_and_changes_no_token_or_logprob(folders, family, sampling):
    options, model = OPTIONS | sampling, loaded(folders[family], folders[f"near {family}"])
    plain, steps = loaded(folders[family]), record(model.runtime.runner)
    expected = plain.complete(PROMPT, speculate=False, **options)
    answer = model.complete(PROMPT, **options)
    assert (answer.token_ids, answer.logprobs) == (expected.token_ids, expected.logprobs)
    assert 7 < len(steps) < 50

    # Rejected drafts must have left nothing that a next turn takes for its own.
    again = [*PROMPT, *answer.token_ids, 9]
    reusing = model.complete(again, **options)
    assert reusing.logprobs == plain.complete(again, speculate=False, **options).logprobs
    assert reusing.cached_tokens >= 64


@pytest.mark.parametrize("family", ["llama", "recurrent"])
def test_a_draft_models_logits_are_its_own_after_any_rejection(folders, family):
    runner = draft_model(loaded(folders["llama"], folders[family])).runner
    oracle, chance = loaded(folders[family]), random.Random(0)
    answers = [(DraftSequence(""), PROMPT * 2) for _ in range(6)]  # more than it has places for
    for _ in range(60):
        sequence, tokens = chance.choice(answers)
        assert np.array_equal(runner.follow(sequence, tokens, 4), oracle.logits(tokens)[-1])
        draft = chance.choices(range(256), k=3)
        last = [runner.extend(sequence, token) for token in draft][-1]
        assert np.array_equal(last, oracle.logits(tokens + draft)[-1])
        tokens += [*draft[: chance.randrange(4)], chance.randrange(256)]


def test_a_draft_models_cache_is_shared_only_within_a_cache_salt(folders):
    runner = draft_model(loaded(folders["llama"], folders["near llama"])).runner
    sizes = record(runner._runner)
    for salt in ("ann", "bob", "ann"):
        runner.follow(DraftSequence(salt), PROMPT * 4, 4)
    assert sizes[0] == sizes[1] == 100 > sizes[2]


@pytest.mark.parametrize(("target", "draft"), [("llama", "recurrent"), ("recurrent", "llama")])
def test_a_draft_model_that_is_always_wrong_seldom_runs(folders, target, draft):
    options = OPTIONS | {"max_tokens": 150, "temperature": 0.3, "seed": 1}
    model = loaded(folders[target], folders[draft])
    steps = record(draft_model(model).runner._runner)
    expected = loaded(folders[target]).complete(PROMPT, speculate=False, **options)
    assert model.complete(PROMPT, **options).logprobs == expected.logprobs
    assert 8 <= len(steps) < 50


@pytest.mark.parametrize("family", ["llama", "recurrent"])
@pytest.mark.parametrize("count", [2, 3])
def test_answers_that_share_steps_and_a_full_cache_stay_the_same(
    folders, family, count, monkeypatch
):
    monkeypatch.setattr("quickthaw.restore.budget._CACHED_CONTEXTS", 1)
    prompts, plain = [PROMPT[n:] for n in range(count)], loaded(folders[family])
    expected = [plain.complete(each, speculate=False, **OPTIONS).logprobs for each in prompts]
    model = loaded(folders[family], folders[f"near {family}"], context=160)
    streams = [model.stream(each, **OPTIONS) for each in prompts]
    for stream in streams * 70:
        next(stream, None)
    assert [each.finish().logprobs for each in streams] == expected


def test_a_crowded_step_gets_no_draft_from_the_model(folders):
    model = loaded(folders["llama"], folders["llama"])
    sampler = StandardSampler(PROMPT, 257, temperature=0)
    drafts = [model.runtime.proposer(sampler, TaskContext())(PROMPT, room) for room in (11, 3)]
    assert [bool(each) for each in drafts] == [True, False]


def test_a_grammar_holds_with_a_draft_model(folders):
    model = loaded(folders["llama"], folders["near llama"])
    options = {"regex": "[a-m]{20} and [0-9]{20}", "temperature": 1, "seed": 3}
    plain = model.complete(PROMPT, speculate=False, **options)
    assert model.complete(PROMPT, **options).token_ids == plain.token_ids


def test_guesses_leave_the_distribution_alone_and_are_often_right():
    target, draft = np.array([0.5, 0.3, 0.15, 0.05]), np.array([0.4, 0.3, 0.1, 0.2])
    sampler, pairs = StandardSampler((), 4, seed=0), Counter()
    for _ in range(2000):
        guesses = [sampler.guess(np.log(draft, dtype="f4"), ahead)[0] for ahead in range(2)]
        pairs.update((guess, sampler(np.log(target, dtype="f4"))) for guess in guesses)
    counts = np.bincount([token for _, token in pairs.elements()])
    assert ((counts - 4000 * target) ** 2 / (4000 * target)).sum() < 16.3  # chi-squared, p = 0.001
    # Independent draws would agree 32% of the time.
    assert sum(pairs[each, each] for each in range(4)) / 4000 == pytest.approx(0.65, abs=0.03)


def test_the_draft_model_loads_only_after_the_first_token(folders, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_DRAFT", str(folders["near llama"]))
    model = quickthaw.load(folders["llama"], backend="cpu")
    stream = model.stream([5], **OPTIONS)
    next(stream.deltas)
    assert not draft_model(model).has_started
    stream.finish()
    assert draft_model(model).has_started
    model.wait_for_draft()


def test_a_draft_model_may_have_less_padding_and_a_shorter_context(folders, tmp_path):
    padded = tiny.checkpoint(tmp_path / "padded", {"vocab_size": 320})
    short = tiny.checkpoint(tmp_path / "short", {"max_position_embeddings": 64})
    model, options = loaded(padded, short), OPTIONS | {"logit_bias": {300: 1}}
    plain = model.complete([300, *PROMPT], speculate=False, **options)
    assert model.complete([300, *PROMPT], **options).token_ids == plain.token_ids
    model.wait_for_draft()


def check_reported(model, cause, caplog):
    expected = model.complete(PROMPT, speculate=False, **OPTIONS).token_ids
    assert model.complete(PROMPT, **OPTIONS).token_ids == expected
    with pytest.raises(QuickthawError, match=f"the draft model .* is not used: .*{cause}"):
        model.wait_for_draft()
    assert caplog.text.count("is not used") == 1


def test_a_missing_draft_model_is_reported(folders, tmp_path, caplog):
    check_reported(quickthaw.load(folders["llama"], draft=tmp_path / "absent"), "absent", caplog)


def with_another_vocabulary(folder):
    file = tiny.checkpoint(folder) / "tokenizer.json"
    definition = json.loads(file.read_text())
    definition["model"]["vocab"] = {t: 255 - i for t, i in definition["model"]["vocab"].items()}
    file.write_text(json.dumps(definition))
    return folder


def test_another_vocabulary_is_reported(folders, tmp_path, caplog):
    model = quickthaw.load(folders["llama"], draft=with_another_vocabulary(tmp_path / "other"))
    check_reported(model, "another vocabulary", caplog)


def test_a_draft_model_gets_only_the_memory_that_is_left(folders, monkeypatch, caplog):
    loaded(folders["llama"])
    monkeypatch.setattr(machine, "memory", lambda: machine.Memory(120 << 20, "this machine"))
    model = quickthaw.load(folders["llama"], draft=folders["llama"], backend="cpu")
    check_reported(model, r"needs 17 MB of memory, and \d MB are left", caplog)


def test_a_draft_model_that_overflows_is_dropped(folders, caplog):
    model = loaded(folders["llama"], folders["near llama"])
    draft_model(model).runner._runner.run = lambda _: np.full((1, 257), np.nan, "f4")
    check_reported(model, "NaN", caplog)


def test_a_draft_model_is_tried_again_after_an_outage(folders, monkeypatch, clock):
    model = quickthaw.load(folders["llama"], draft=folders["near llama"], backend="cpu")

    def time_out(_):
        raise Unavailable("the store timed out")

    with monkeypatch.context() as outage:
        outage.setattr(NameFinder, "find", time_out)
        with pytest.raises(QuickthawError, match="not used yet: the store timed out"):
            model.wait_for_draft()
    with pytest.raises(QuickthawError, match="not used yet"):
        model.wait_for_draft()
    clock.now += 31
    model.wait_for_draft()
    assert draft_model(model).runner


@pytest.mark.parametrize("draft", ["near llama", "absent"])
def test_dropping_a_model_frees_it_and_its_draft_model_at_once(folders, tmp_path, draft):
    with without_collector():
        model = quickthaw.load(folders["llama"], draft=folders.get(draft, tmp_path / draft))
        with suppress(QuickthawError):
            model.wait_for_draft()
        model.complete(PROMPT, **OPTIONS)
        assert bool(draft_model(model).runner) == (draft in folders)
        held = [*map(weakref.ref, (weights_of(model), draft_model(model)))]
        del model
        assert [each() is None for each in held] == [True, True]


def test_a_draft_models_build_does_not_keep_a_dropped_model(folders, monkeypatch, caplog):
    model = quickthaw.load(folders["llama"], draft=folders["near llama"])
    draft, weights = draft_model(model), weakref.ref(weights_of(model))
    is_building, may_end = threading.Event(), threading.Event()
    draft.permit = lambda _: is_building.set() or may_end.wait()
    draft.start()
    assert is_building.wait(60)
    started = []
    monkeypatch.setattr("quickthaw.loading.Loader.start", lambda *given: started.append(given))
    del model
    is_freed = weights() is None
    may_end.set()
    draft.wait()
    assert is_freed
    assert not started
    assert "is not used" not in caplog.text


def test_an_adapter_is_the_targets_alone(tmp_path):
    base = models.save(tmp_path / "base", "qwen2")
    adapters.train(base, tmp_path / "adapter")
    model = loaded(base, base)
    options = OPTIONS | {"max_tokens": 20, "lora": model.load_lora(tmp_path / "adapter")}
    expected = model.complete(PROMPT, speculate=False, **options)
    steps = record(model.runtime.runner)
    assert model.complete(PROMPT, **options).logprobs == expected.logprobs
    assert max(steps[1:]) > 1


def test_a_models_file_gives_one_model_a_draft_and_reserves_its_memory(folders):
    (file := folders["llama"].parent / "models.yaml").write_text(
        "plain: ./llama\nfast: {model: ./llama, draft: near-llama}"
    )
    served, sizes = ServedModels(read_catalog(models=str(file))), []
    for entry in served.catalog.entries():
        with served.load(entry, threading.Event()) as (_, model, _):
            model.wait_for_draft()
            sizes.append(served._models._slots[entry.identity].size)
    assert draft_model(model).runner
    assert sizes[1] - sizes[0] == draft_model(model).memory
    with pytest.raises(QuickthawError, match=r"--draft .* is for one model"):
        read_catalog(models=str(file), options={"draft": "other"})


def test_one_run_of_the_command_builds_its_draft_model(folders, tmp_path):
    draft, store = folders["near llama"], tmp_path / "store"
    flags = "--max-tokens=12", "--temperature=0", "--draft", draft, "--store", store
    cli("run", folders["llama"], "Hi", *flags)
    assert quickthaw.load(draft, store=store, build=False).cache != "miss"


@pytest.mark.parametrize("draft", [True, 3, ["a"], object()])
def test_a_draft_that_is_no_name_is_refused_at_once(folders, draft):
    with pytest.raises(quickthaw.InvalidRequest, match="draft must be a model's name"):
        quickthaw.load(folders["llama"], draft=draft)


def test_a_model_that_can_use_no_draft_says_so_when_it_loads(folders, tmp_path, caplog):
    for source, draft, cause in (
        (folders["llama"], "mtp", "no multi-token prediction head"),
        (scoring.classifier(tmp_path, ["a", "b"]), folders["llama"], "made to classify"),
    ):
        model = quickthaw.load(source, draft=draft)
        assert cause in caplog.text
        with pytest.raises(QuickthawError, match=cause):
            model.wait_for_draft()
        assert (caplog.text.count(cause), draft_model(model).has_started) == (1, False)


@pytest.mark.parametrize("name", ["embed", "rerank", "classify", "decide", "transcribe"])
def test_a_command_that_generates_no_text_takes_no_draft(name):
    usage = arguments.command_parser(name, arguments.find_command(name)).format_usage()
    assert ("--quant" in usage, "--draft" in usage) == (True, False)


def test_a_draft_that_its_model_cannot_use_fails_the_build_and_the_baking(folders, tmp_path):
    def build(*given):
        command, parsed = arguments.parse(["build", *map(str, given)])
        command.run(parsed)

    llama, other = folders["llama"], with_another_vocabulary(tmp_path / "other")
    encoder = scoring.classifier(tmp_path / "encoder", ["a", "b"])
    for index, (model, draft, cause) in enumerate(
        [
            (llama, other, "it has another vocabulary"),
            (llama, encoder, "it does not generate"),
            (encoder, llama, "the model is made to classify"),
        ]
    ):
        with pytest.raises(QuickthawError, match=f"cannot be used: {cause}"):
            build(model, "--draft", draft)
        entries = read_catalog([str(model)], options={"draft": str(draft)}).entries()
        with pytest.raises(QuickthawError, match=f"cannot be used: {cause}"):
            baking.bake(entries, tmp_path / f"baked-{index}")


def test_build_takes_the_draft_from_its_variable(folders, command, monkeypatch):
    monkeypatch.setenv("QUICKTHAW_DRAFT", str(folders["near llama"]))
    key = command("build", folders["llama"])["draft"]["artifact"]
    assert quickthaw.load(folders["near llama"], build=False).artifact == key


def test_bench_measures_a_draft_and_refuses_a_missing_one(folders, command, tmp_path):
    bench = "bench", folders["llama"], "--repeat=1", "--threads=1", "--draft"
    same, other = (command(*bench, folders[name])["draft"] for name in ("llama", "recurrent"))
    assert same["drafted"] >= same["accepted"] > max(64, other["accepted"])
    assert other["drafted"] > other["accepted"]
    assert "is not used" in refusal(*bench, tmp_path / "absent", QUICKTHAW_DEBUG="off")
    assert "no multi-token prediction head" in refusal(*bench, "mtp", QUICKTHAW_DEBUG="off")


def test_a_warning_does_not_split_an_answer_in_the_terminal(folders, monkeypatch, tmp_path):
    model = quickthaw.load(folders["llama"], draft=tmp_path / "absent")
    stream, terminal = model.stream(PROMPT, **OPTIONS), io.StringIO()
    monkeypatch.setattr(draft_model(model), "start", draft_model(model)._load)  # in mid-answer
    monkeypatch.setattr(logging.getLogger("quickthaw"), "handlers", [StreamHandler(terminal)])
    with redirect_stdout(terminal):
        run._print(stream)
    assert terminal.getvalue().startswith(f"{stream.completion.text}\nthe draft model ")
