"""Runs vLLM's engine on a job, since the plug-in's parts are chosen once for a process."""

import json
import sys
from pathlib import Path


def start_trace(worker):
    import ferrule

    worker.ferrule_trace = ferrule.trace()
    worker.ferrule_calls = worker.ferrule_trace.__enter__()


def traced_ops(worker):
    return sorted({call.op for call in worker.ferrule_calls})


def main(job_file):
    from vllm import LLM, SamplingParams

    job = json.loads(Path(job_file).read_text())
    llm = LLM(**job["options"])
    llm.collective_rpc(start_trace)
    greedy = SamplingParams(temperature=0, max_tokens=job["new_tokens"], ignore_eos=True, logprobs=0, detokenize=False)
    answers = [each.outputs[0] for each in llm.generate([{"prompt_token_ids": ids} for ids in job["prompts"]], greedy)]
    result = {
        "tokens": [list(answer.token_ids) for answer in answers],
        "logprobs": [
            [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
            for answer in answers
        ],
        "ops": llm.collective_rpc(traced_ops),
    }
    Path(job_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1])
