"""Runs the other engines, and makes GGUF files for llama.cpp. Each job has its own process:

python benchmarks/peers.py JOB ARGUMENTS...
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path


def llama_cpp_model(path: str, threads: str, flash_attention: str, depth: int = 0, **options):
    from llama_cpp import Llama

    return Llama(
        path,
        n_ctx=1024 + depth,
        n_threads=int(threads),
        n_threads_batch=int(threads),
        flash_attn=flash_attention == "on",
        verbose=False,
        **options,
    )


def llama_cpp_speed(path: str, threads: str, flash_attention: str, depth: str = "0") -> None:
    """Measures as `quickthaw bench` does, but without sampling or detokenizing.

    That favours llama.cpp. With a `depth`, the prompt is that long, and decoding goes on from it.
    """
    model = llama_cpp_model(path, threads, flash_attention, int(depth))

    def speed(batches: list[list[int]], is_anew: bool) -> float:
        if is_anew:
            model.reset()
            model.eval([0])
        started = time.perf_counter()
        for batch in batches:
            model.eval(batch)
        return sum(map(len, batches)) / (time.perf_counter() - started)

    prefill = speed([list(range(100, 100 + (int(depth) or 512)))], is_anew=True)
    # One token over and over, as a random model answers us, so that both reuse their experts.
    decode = speed([[100]] * 64, is_anew=not int(depth))
    print(json.dumps({"prefill": prefill, "decode": decode}))


def openvino_speed(folder: str, threads: str) -> None:
    """Measures as `quickthaw bench` does, after a warm-up of each shape, without detokenizing.

    It takes the default paged attention, with the whole prompt in one step and no prefix cache.
    SDPA attention, a float16 KV cache and other roundings of the activations are no faster on AVX2.
    """
    import numpy as np
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, 512
    settings = {"INFERENCE_NUM_THREADS": int(threads), "scheduler_config": scheduler}
    pipeline = openvino_genai.LLMPipeline(folder, "CPU", **settings)

    def metrics(ids: range, tokens: int):
        prompt = openvino.Tensor(np.array([ids], np.int64))
        result = pipeline.generate(prompt, max_new_tokens=tokens, ignore_eos=True, do_sample=False)
        assert len(result.tokens[0]) == tokens
        return result.perf_metrics

    metrics(range(1000, 1512), 4)
    prefill = 512e3 / metrics(range(100, 612), 1).get_ttft().mean
    print(json.dumps({"prefill": prefill, "decode": 1e3 / metrics(range(1), 65).get_tpot().mean}))


def quickthaw_speed(path: str, threads: str, depth: str, quant: str | None = None) -> None:
    import quickthaw

    model = quickthaw.load(path, quant=quant, backend="cpu", threads=int(threads))
    model.complete([0], max_tokens=1)
    plain = {"max_tokens": 65, "temperature": 0, "ignore_eos": True, "speculate": False}
    seconds = model.complete(range(100, 100 + int(depth)), **plain).timings
    print(
        json.dumps({"prefill": int(depth) / seconds["prefill"], "decode": 64 / seconds["decode"]})
    )


def llama_cpp_logits(path: str, ids: str, target: str) -> None:
    import numpy as np

    model = llama_cpp_model(path, str(os.cpu_count()), "off", logits_all=True)
    model.eval(json.loads(ids))
    np.save(target, model.scores[: model.n_tokens])


def transformers_logits(folder: str, ids: str, target: str) -> None:
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    with torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        np.save(target, model(torch.tensor([json.loads(ids)])).logits[0].numpy())


def llama_cpp_answer(path: str, threads: str, flash_attention: str, prompt: str) -> None:
    model = llama_cpp_model(path, threads, flash_attention)
    messages = [{"role": "user", "content": prompt}]
    for chunk in model.create_chat_completion(messages, max_tokens=16, temperature=0, stream=True):
        print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)


def mistralrs_answer(folder: str, threads: str, prompt: str) -> None:
    os.environ["RAYON_NUM_THREADS"] = threads
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # it logs to standard output
    from mistralrs import ChatCompletionRequest, ModelDType, Runner, Which

    shards = sorted(map(str, Path(folder).glob("*.uqff")))
    quickest = ModelDType.F32  # on a CPU
    runner = Runner(Which.Plain(model_id=folder, from_uqff=shards, dtype=quickest))
    messages = [{"role": "user", "content": prompt}]
    request = ChatCompletionRequest(messages, "default", max_tokens=16, top_k=1, stream=True)
    for chunk in runner.send_chat_completion_request(request):
        print(chunk.choices[0].delta.content or "", end="", flush=True, file=answer)


def transformers_answer(folder: str, threads: str, prompt: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    class Printer:
        def put(self, ids) -> None:
            if ids.ndim == 1:  # and not the prompt
                print(tokenizer.decode(ids), end="", flush=True)

        def end(self) -> None:
            pass

    torch.set_num_threads(int(threads))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # Without bfloat16 instructions, converting the weights is quicker than computing with them.
    is_native = torch.cpu._is_avx512_bf16_supported()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto" if is_native else "float32")
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model.generate(**inputs, max_new_tokens=16, do_sample=False, streamer=Printer())


def download_then(
    peer: str, bucket: str, prefix: str, work: str, threads: str, prompt: str
) -> None:
    """Downloads a folder with boto3, in 8 MB parts over ten connections, and runs the peer."""
    import boto3
    from boto3.s3.transfer import TransferConfig, create_transfer_manager

    folder, client = f"{work}/cache", boto3.client("s3")
    Path(folder).mkdir()
    keys = [
        item["Key"] for item in client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
    ]
    began = time.monotonic()
    with create_transfer_manager(client, TransferConfig()) as manager:
        for each in [manager.download(bucket, k, folder + k.removeprefix(prefix)) for k in keys]:
            each.result()
    Path(work, "spans").write_text(json.dumps([["read a range", began, time.monotonic()]]))
    if peer == "llama.cpp":
        llama_cpp_answer(f"{folder}/model.gguf", threads, "on", prompt)
    else:
        (mistralrs_answer if peer == "mistral.rs" else transformers_answer)(folder, threads, prompt)


def llama_cpp_info() -> None:
    import llama_cpp

    print(llama_cpp.__version__, llama_cpp.llama_print_system_info().decode())


def llama_cpp_quantize(source: str, target: str, kind: str, threads: str, pure: str = "") -> None:
    """Calls the function behind `llama-quantize`, in the library built for this CPU."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    settings.nthread, settings.pure = int(threads), bool(pure)
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), settings))


def quickthaw_calibration_tokens(folder: str, threads: str, target: str) -> None:
    """Saves the sequences of tokens that `--calibrate` has the model write."""
    from quickthaw.artifact.origin import Origin
    from quickthaw.plugins.build.calibration.model_copy import ModelCopy
    from quickthaw.plugins.build.calibration.sequences import calibration_sequences
    from quickthaw.plugins.build.inputs import Inputs
    from quickthaw.plugins.build.tensors import match_tensors

    inputs = Inputs(Origin.parse(folder))
    graph, tensors = match_tensors(inputs.documents, inputs.tensors())
    with tempfile.TemporaryDirectory() as scratch:
        model = ModelCopy(inputs.documents, graph, tensors, int(threads), Path(scratch))
        Path(target).write_text(json.dumps(calibration_sequences(model, ())))


def llama_cpp_imatrix(folder: str, dense: str, tokens: str, threads: str, target: str) -> None:
    """Runs `llama-imatrix` on sequences of tokens, which it can only take as one text."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    ids = [token for sequence in json.loads(Path(tokens).read_text()) for token in sequence]
    text = tokenizer.decode(ids, skip_special_tokens=False)
    # A model sometimes writes a word in other tokens than the tokenizer would choose.
    if (lost := (Counter(ids) - Counter(tokenizer.encode(text).ids)).total()) > len(ids) / 50:
        sys.exit(f"llama.cpp would read {lost} of the {len(ids)} tokens as others")
    # It drops a last chunk that is incomplete, so the text's start fills that up.
    text += tokenizer.decode(ids[:511], skip_special_tokens=False)
    (file := Path(target).with_name("calibration.txt")).write_text(text, encoding="utf-8")
    options = [
        "-c",
        "512",
        "-b",
        "512",
        "-t",
        threads,
        "--no-ppl",
        "--no-escape",
        "--parse-special",
    ]
    subprocess.run(["llama-imatrix", "-m", dense, "-f", file, "-o", target, *options], check=True)


def llama_cpp_sizes(dense: str, imatrix: str, *kinds: str) -> None:
    """Prints the bytes of the file that `llama-quantize` would write for each type."""
    sizes = {}
    for kind in kinds:
        command = ["llama-quantize", "--dry-run", "--imatrix", imatrix, dense, kind]
        log = subprocess.check_output(command, stderr=subprocess.STDOUT, errors="replace")
        before, after = map(float, re.findall(r"(?:model|quant) size += +([\d.]+) MiB", log))
        sizes[kind] = Path(dense).stat().st_size - round((before - after) * 2**20)
    print(json.dumps(sizes))


def mistralrs_build(folder: str, target: str, quant: str, threads: str) -> None:
    os.environ["RAYON_NUM_THREADS"] = threads
    from mistralrs import Runner, Which

    Runner(Which.Plain(model_id=folder, write_uqff=target), in_situ_quant=quant)


def download(model: str) -> None:
    from huggingface_hub import hf_hub_download

    for document in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        hf_hub_download(model, f"{document}.json")
    print(Path(hf_hub_download(model, "model.safetensors")).parent)


def to_gguf(folder: str, target: str) -> None:
    """Converts a bfloat16 Llama checkpoint with SmolLM2's kind of tokenizer to a GGUF file."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config, tokenizer, settings = (
        json.loads(Path(folder, f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    control = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in control else 1 for token in tokens])
    if merges:
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring dimensions
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            raw = tensor.view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
