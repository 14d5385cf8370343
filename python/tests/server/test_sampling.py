import collections
import math
import threading

import pytest
import torch
import transformers
from harness import DEADLINE, Refused, sequence, uneven

from rollmill.server.engine import Prompt
from rollmill.server.pytorch.sampler import Job

PROMPT = list(range(100, 120))


def run(sampler, jobs):
    sampler.submit(*jobs)
    return [job.done.result(DEADLINE) for job in jobs]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_seed_gives_the_same_reply_in_any_batch(serve, kind):
    """With room for three, jobs join and leave a batch of rows that differ in length."""
    sampler = serve(kind, max_sample_batch=3).engine.sampler
    prompts = [Prompt("", tuple(PROMPT[: 20 - 5 * (i % 4)]), 2 + 5 * i % 9, seed=i, top_k=20) for i in range(9)]
    together = run(sampler, [Job(sampler.base, prompt) for prompt in prompts])
    for prompt, reply in zip(prompts, together, strict=True):
        (alone,) = run(sampler, [Job(sampler.base, prompt)])
        assert reply.ids == alone.ids
        assert reply.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
    assert len({tuple(reply.ids) for reply in together}) == len(prompts)


def test_a_shared_prompt_is_computed_once(serve):
    client = serve()
    client.sample_all([{"prompt": PROMPT, "seed": seed} for seed in range(8)])
    assert client.engine.sampler.prompt_tokens == len(PROMPT)
    client.sample([*PROMPT, 7, 8])
    assert client.engine.sampler.prompt_tokens == len(PROMPT) + 2


def test_tokens_are_drawn_as_often_as_their_log_probabilities_say(serve):
    sampler = serve().engine.sampler
    prompts = [Prompt("", tuple(PROMPT), 1, seed=seed, temperature=0.1) for seed in range(600)]
    replies = run(sampler, [Job(sampler.base, prompt) for prompt in prompts])
    for (_, logprob), count in collections.Counter((r.ids[0], round(r.logprobs[0], 3)) for r in replies).most_common(3):
        assert count / len(replies) == pytest.approx(math.exp(logprob), abs=0.06)


def test_greedy_top_k_and_top_p_narrow_the_choice(serve):
    client = serve()
    greedy = client.sample(PROMPT, temperature=0)["ids"]
    assert client.sample(PROMPT, top_k=1, seed=1)["ids"] == client.sample(PROMPT, top_p=1e-6, seed=2)["ids"] == greedy
    assert len({client.sample(PROMPT, top_k=2, seed=seed, max_tokens=1)["ids"][0] for seed in range(20)}) == 2


def test_each_row_of_a_batch_is_narrowed_as_transformers_narrows_it(serve, model):
    sampler = serve().engine.sampler
    logits = transformers.AutoModelForCausalLM.from_pretrained(model())(torch.tensor([PROMPT])).logits[:, -1] / 0.2
    limits = [(0, 1.0), (5, 1.0), (0, 0.5), (20, 0.7), (10**30, 0.8)] * 4
    prompts = [Prompt("", tuple(PROMPT), 1, i, 0.2, top_k=k, top_p=p) for i, (k, p) in enumerate(limits)]
    for (k, p), reply in zip(limits, run(sampler, [Job(sampler.base, prompt) for prompt in prompts]), strict=True):
        kept = transformers.TopKLogitsWarper(k)(None, logits) if k else logits
        expected = transformers.TopPLogitsWarper(p)(None, kept).log_softmax(-1)[0, reply.ids].tolist()
        assert reply.logprobs == pytest.approx(expected, abs=1e-3)


def test_a_reply_ends_at_a_stop_id_a_stop_text_or_a_limit(serve):
    client = serve(max_seq_len=28)
    free = client.sample(PROMPT, seed=1, max_tokens=100)
    assert (len(free["ids"]), free["finish_reason"]) == (8, "length")
    ids, decode = free["ids"], client.renderer.decode
    by_id = client.sample(PROMPT, seed=1, stop_token_ids=[ids[2]])
    assert (by_id["ids"], by_id["text"], by_id["finish_reason"]) == (ids[:3], decode(ids[:2]), "stop")
    by_text = client.sample(PROMPT, seed=1, stop=[decode(ids[2:4])])
    assert (by_text["ids"], by_text["text"], by_text["finish_reason"]) == (ids[:4], decode(ids[:2]), "stop")


def test_a_dropped_request_stops_sampling(serve):
    client = serve(max_sample_batch=1)
    sampler, started, dropped = client.engine.sampler, threading.Event(), threading.Event()
    submit = sampler.submit

    def pause(*_):
        started.set()
        assert dropped.wait(DEADLINE)

    def watch(job):
        job.done.add_done_callback(lambda _: dropped.set())
        submit(job)

    sampler.submit = watch
    sampler._model.net.register_forward_hook(pause)
    connection = client.send("completions", {"prompt": PROMPT, "max_tokens": 2000})
    assert started.wait(DEADLINE)
    connection.close()
    # With room for one, this waits until the first has left.
    client.sample(PROMPT, max_tokens=2)
    assert sampler.sampled_tokens <= 3


def test_sampling_goes_on_while_an_adapter_is_written(serve, monkeypatch):
    client, sampled = serve().restore(), []
    monkeypatch.setattr("rollmill.server.files._sync", lambda _: sampled.append(client.sample(PROMPT, max_tokens=1)))
    client.publish()
    assert sampled


def test_a_name_never_stands_for_other_weights(serve, monkeypatch):
    monkeypatch.setattr("rollmill.server.pytorch.engine.RESIDENT_ADAPTERS", 2)
    client, policies, samples = serve(), [], []
    for case in uneven()[:3]:
        client.restore().step([sequence(*case)])
        policies.append(client.publish())
        samples.append(client.sample(PROMPT, policies[-1]["adapter"], seed=1))
    assert len({policy["adapter"] for policy in policies}) == len({tuple(s["logprobs"]) for s in samples}) == 3
    oldest, _, newest = policies
    with pytest.raises(Refused, match="stands for other weights"):
        client.call("load_lora_adapter", {"lora_name": newest["adapter"], "lora_path": oldest["path"]})
    with pytest.raises(Refused, match="unknown_adapter"):
        client.sample(PROMPT, oldest["adapter"])
    client.call("load_lora_adapter", {"lora_name": oldest["adapter"], "lora_path": oldest["path"]})
    assert client.sample(PROMPT, oldest["adapter"], seed=1) == samples[0]


def test_diverged_weights_give_an_error_and_never_a_made_up_log_probability(serve):
    client = serve()
    hook = client.engine.sampler._model.net.lm_head.register_forward_hook(lambda _, __, logits: logits * torch.nan)
    with pytest.raises(Refused, match="not finite"):
        client.sample(PROMPT)
    hook.remove()
    assert len(client.sample(PROMPT[:5], seed=1)["ids"]) == 6


def test_bad_requests_are_refused(serve):
    client = serve()
    for body, said in [
        (b"{", "JSON"),
        (b"[" * 100000, "JSON"),
        ({"prompt": []}, "prompt"),
        ({"prompt": "text"}, "prompt"),
        ({"prompt": [49152]}, "token ids run from"),
        ({"prompt": [1], "temperature": -1}, "temperature"),
        ({"prompt": [1], "images": ["0" * 64]}, "no vision"),
    ]:
        with pytest.raises(Refused, match=f"invalid_request: .*{said}"):
            client.call("completions", body)
