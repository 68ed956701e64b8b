"""Runs mistral.rs in a process of its own."""

import json
import subprocess
import sys

import pytest

_PEER = """
import json, sys
from mistralrs import ChatCompletionRequest, ModelDType, Runner, Which

kind, model, quant, messages = json.loads(sys.argv[1])
runner = Runner(getattr(Which, kind)(**model, dtype=ModelDType.F32), in_situ_quant=quant)
if messages:
    request = ChatCompletionRequest(
        model="default", messages=messages, max_tokens=8, temperature=0, logprobs=True,
        top_logprobs=1,
    )
    choice = runner.send_chat_completion_request(request).choices[0]
    ids = [step.top_logprobs[0].token for step in choice.logprobs.content]
    print(json.dumps({"text": choice.message.content, "ids": ids}))
"""


def mistralrs(folder, quant=None, messages=None, kind="Plain", **model):
    pytest.importorskip("mistralrs")
    job = json.dumps([kind, {"model_id": str(folder), **model}, quant, messages])
    result = subprocess.run([sys.executable, "-c", _PEER, job], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()
    return messages and json.loads(result.stdout.splitlines()[-1])
