import json
import math
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from harness import Refused, sequence, uneven, user, weights

from rollmill.server.errors import Invalid

BATCH = [sequence(*case) for case in uneven()]
# With a large epsilon Adam's update follows the gradient's size, and not only its sign.
LINEAR = {"eps": 1.0, "learning_rate": 0.5}


def plain(folder, adapter, **options):
    """The model as someone loads it who has never heard of Rollmill."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(base, adapter, **options).eval()


def plain_logprobs(net, prompt, reply, temperature=1.0):
    logits = net(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def updated(client, steps=2, **options):
    client.restore()
    metrics = [client.step(BATCH, adam=LINEAR, **options) for _ in range(steps)][-1]
    return weights(client.publish()["path"]), metrics


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_sampler_trainer_and_plain_peft_agree_after_ten_updates(serve, model, kind):
    client = serve(kind).restore()
    for _ in range(10):
        client.step(BATCH[:1], "cross_entropy")
    policy = client.publish()
    net = plain(model(kind), policy["path"])
    for temperature in (1.0, 0.6):
        prompts = [client.render(user("word " * (i // 2 * 3))) for i in range(4)]
        asked = {"adapter": policy["adapter"], "temperature": temperature}
        samples = client.sample_all(
            [asked | {"prompt": p, "seed": i, "max_tokens": 2 + 3 * i} for i, p in enumerate(prompts)]
        )
        sequences = [sequence(p, s["ids"], 1.0, s["logprobs"]) for p, s in zip(prompts, samples, strict=True)]
        for prompt, sample in zip(prompts, samples, strict=True):
            expected = plain_logprobs(net, prompt, sample["ids"], temperature).tolist()
            assert sample["logprobs"] == pytest.approx(expected, abs=2e-4)
        metrics = client.step(sequences, temperature=temperature, adam={"learning_rate": 0})
        assert metrics["mismatch/abs_logprob_diff"] < 1e-4
    # The measure is not blind: at another temperature, or after an update, it is large.
    assert client.step(sequences, temperature=1.0)["mismatch/abs_logprob_diff"] > 0.1
    assert client.step(sequences, temperature=0.6)["mismatch/abs_logprob_diff"] > 0.01


def test_steps_equal_those_of_a_plain_training_loop(serve, model):
    client = serve().restore()
    start = client.publish()["path"]
    net, reference = plain(model(), start, is_trainable=True), plain(model(), start)
    parameters = [parameter for parameter in net.parameters() if parameter.requires_grad]
    adam = torch.optim.AdamW(parameters, lr=0.5, betas=(0.8, 0.9), eps=1.0, weight_decay=0.01)
    for _ in range(2):
        total = 0
        for prompt, reply, advantage, sampled in uneven():
            logprobs = plain_logprobs(net, prompt, reply, 0.7)
            ratio = (logprobs.detach() - torch.tensor(sampled)).exp().clamp(max=4)
            gap = plain_logprobs(reference, prompt, reply, 0.7).detach() - logprobs
            total += (-ratio * advantage * logprobs + 0.3 * (gap.exp() - gap - 1)).sum() / 56
        adam.zero_grad()
        total.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.25)
        adam.step()
        settings = LINEAR | {"beta1": 0.8, "beta2": 0.9, "weight_decay": 0.01, "max_grad_norm": 0.25}
        metrics = client.step(BATCH, temperature=0.7, denominator=56, kl_coef=0.3, adam=settings)
        assert norm > 0.25
        assert metrics["train/loss"] == pytest.approx(total.item(), rel=1e-4)
        assert metrics["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert metrics["train/kl"] > 1e-4
    torch.testing.assert_close(weights(client.publish()["path"]), peft.get_peft_model_state_dict(net))


def test_one_micro_batch_and_seven_uneven_ones_give_the_same_update(serve):
    one, whole = updated(serve())
    seven, split = updated(serve(micro_batch_tokens=1))
    assert (whole.pop("train/micro_batches"), split.pop("train/micro_batches")) == (1, 7)
    assert split == pytest.approx(whole, rel=1e-3)
    assert min(value.abs().max() for value in one.values()) > 1e-3
    torch.testing.assert_close(seven, one, atol=1e-4, rtol=0)


def test_recomputing_activations_and_logits_changes_nothing(serve, monkeypatch):
    kept = updated(serve())[0]
    monkeypatch.setattr("rollmill.server.pytorch.trainer.LOGIT_ROWS", 16)
    torch.testing.assert_close(updated(serve(gradient_checkpointing=True))[0], kept, atol=1e-4, rtol=0)


def test_bfloat16_trains_an_adapter_in_full_precision(serve):
    client = serve(dtype="bfloat16").restore()
    before, after = (client.step(BATCH, "cross_entropy")["train/loss"] for _ in range(2))
    assert after < before
    assert {value.dtype for value in weights(client.publish()["path"]).values()} == {torch.float32}


def test_the_stop_token_trains_although_it_is_also_the_pad_token(serve):
    client = serve().restore()
    tokenizer = client.renderer.tokenizer
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    ending = [sequence([5, 6, 7], [tokenizer.eos_token_id])]
    before = client.score(ending)[0][0]
    client.step(ending + BATCH[:1], "cross_entropy")
    assert client.score(ending)[0][0] > before + 0.1


def test_a_new_process_replays_from_a_checkpoint_to_the_same_weights(serve):
    batches = [[sequence(*case) for case in uneven(seed)[:3]] for seed in range(4)]
    first = serve().restore()
    for i, batch in enumerate(batches):
        first.step(batch, kl_coef=0.1)
        if i == 1:
            checkpoint = first.checkpoint()
    second = serve()
    with pytest.raises(Refused, match="not_restored"):
        second.step(batches[0])
    second.restore(checkpoint=checkpoint)
    for batch in batches[2:]:
        second.step(batch, kl_coef=0.1)
    assert second.version == 4
    torch.testing.assert_close(weights(second.publish()["path"]), weights(first.publish()["path"]))


def test_a_checkpoint_taken_again_after_a_rollback_holds_the_new_weights(serve):
    client = serve()
    for batch in (BATCH[:1], BATCH[1:2]):
        client.restore().step(batch)
        checkpoint = client.checkpoint()
        torch.testing.assert_close(weights(checkpoint), weights(client.publish()["path"]))
    assert sorted(path.name for path in Path(client.dir).iterdir()) == ["adapters", "step-000001"]


def test_init_from_is_version_zero_and_the_reference_of_kl(serve):
    client = serve().restore(lora_alpha=16, target_modules=["q_proj", "v_proj"])
    client.step(BATCH, "cross_entropy")
    source, taught = client.checkpoint(), client.score(BATCH[:1])[0]
    assert client.restore().score(BATCH[:1])[0] != pytest.approx(taught, abs=1e-2)
    client.restore(init_from=source, lora_alpha=4)
    assert client.version == 0
    assert client.score(BATCH[:1])[0] == pytest.approx(taught, abs=1e-4)
    assert client.step(BATCH, kl_coef=1)["train/kl"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(Refused, match=r"rank 4 .* model\.lora_rank"):
        client.restore(init_from=source, lora_rank=8)
    config = Path(source) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with pytest.raises(Refused, match="not a plain LoRA"):
        client.restore(init_from=source)


def test_a_refused_step_changes_nothing(serve):
    client = serve().restore()
    name = client.publish()["adapter"]
    for bad, said in [
        (sequence([5], [6], 1, [math.nan]), "non_finite"),
        (sequence([5], [6], 1, [-9999]), "in place of a log-probability"),
        (sequence([5], [6], 1), "needs the sampler's log-probabilities"),
        (sequence([5], [6], 3e38, [-12]), "non_finite: the loss"),
        (sequence([5], [6], 1e30, [-12]), "non_finite: the gradient"),
        (sequence([5], [49152], 1, [-1]), "token ids run from"),
        (sequence([], [6], 1, [-1]), "nothing predicts the first id"),
        (sequence([5] * 2048, [6], 1, [-1]), "context_too_long"),
        (sequence([5], [6], 1, [-1]) | {"weights": "AAAAAA=="}, "as many values"),
    ]:
        with pytest.raises(Refused, match=said):
            client.step([BATCH[0], bad])
        assert client.publish()["adapter"] == name
    client.step([])
    assert client.publish()["adapter"] == name.replace("-v0-", "-v1-")
    client.step(BATCH)
    after = weights(client.publish()["path"])
    client.restore().step(BATCH)
    torch.testing.assert_close(weights(client.publish()["path"]), after)


def test_a_full_device_is_an_error_that_names_the_setting(serve, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.00 GiB free. More.")

    client = serve().restore()
    with monkeypatch.context() as patch:
        patch.setattr("rollmill.server.pytorch.model.Model.distribution", full)
        with pytest.raises(Refused, match=r"internal: .*backend\.max_sample_batch.*allocate 2\.00 GiB"):
            client.sample([5, 6])
        with pytest.raises(Refused, match=r"internal: .*backend\.micro_batch_tokens.*allocate 2\.00 GiB"):
            client.step(BATCH)
    assert len(client.sample([5, 6], seed=1)["ids"]) == 6
    with pytest.raises(Refused, match="not_restored"):
        client.step(BATCH)
    monkeypatch.setattr("transformers.PreTrainedModel.to", full)
    with pytest.raises(Invalid, match=r"out of memory for the weights.*backend\.dtype"):
        serve()


def test_wrong_settings_and_paths_are_named(serve, tmp_path):
    with pytest.raises(Invalid, match=r"model\.target_modules: the model has no .query."):
        serve(target_modules=["query"])
    client = serve()
    for options, said in [
        ({"target_modules": ["query"]}, "has no .query.; it has down_proj"),
        ({"base_model": "other"}, "this server holds"),
        ({"checkpoint": str(tmp_path)}, "is not a checkpoint"),
        ({"lora_rank": 0}, "lora_rank"),
    ]:
        with pytest.raises(Refused, match=f"invalid_request: .*{said}"):
            client.restore(**options)
    (other := tmp_path / "step-000001").mkdir()
    with pytest.raises(Refused, match="not a checkpoint of this run"):
        client.restore().checkpoint()
        client.train("prune", checkpoints=[str(other)])
    assert other.exists()


def test_a_loss_that_cannot_be_imported_is_refused_at_the_start(serve):
    with pytest.raises(Invalid, match=r"put no_such_loss\.py beside the config"):
        serve(loss_fn="no_such_loss:f")
