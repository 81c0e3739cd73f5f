"""Run in the references' environment: asks a server on loopback through LangChain and lm-evaluation-harness."""

import json
import os
import sys
from pathlib import Path

os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

from langchain_openai import ChatOpenAI
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

job = json.loads(sys.argv[1])
results = {}

for method in ("json_schema", "function_calling", "json_mode"):
    bias = {job["closing_token"]: 100} if method == "json_mode" else None
    chat = ChatOpenAI(model="tiny", base_url=job["url"], api_key="none", max_retries=0, logit_bias=bias)
    results[method] = chat.with_structured_output(job["schema"], method=method).invoke(job["text"])

harness = LocalCompletionsAPI(
    model="tiny", base_url=f"{job['url']}completions", tokenizer=job["tokenizer"], batch_size=2, max_retries=1
)
requests = [(None, job["context"], continuation) for continuation in job["continuations"]]
results["loglikelihoods"] = harness._loglikelihood_tokens(requests)
arguments = job["text"], {"until": ["\n\n"], "max_gen_toks": 3}
results["generated"] = harness.generate_until([Instance("generate_until", {}, arguments, 0)])
Path(job["out"]).write_text(json.dumps(results))
