"""peft's LoRA on a model from load_model, against the same adapter on transformers' float model of the same values."""

import pytest
import torch

import fp4tune
from fp4tune.integrations.torch.launches import launches

peft = pytest.importorskip("peft")
from tiny_models import IDS, tiny, write_checkpoint  # noqa: E402

QV = ["q_proj", "v_proj"]


def adapter_and_checkpoint(tmp_path, kind, targets):
    folder, reference = write_checkpoint(tmp_path, tiny(kind), "int4")
    reference = peft.get_peft_model(reference, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    reference.save_pretrained(tmp_path / "adapter")
    return reference, tmp_path / "adapter", folder


def gradients(model):
    ids = IDS.to(model.device)
    model.train()(ids, labels=ids).loss.backward()
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.requires_grad}


def error(result, wanted):
    return float((result.detach().cpu().float() - wanted.detach()).norm() / wanted.detach().norm())


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("llama", [*QV, "up_proj"]), ("qwen2", "all-linear"), ("qwen3_moe", QV), ("gpt_oss", "all-linear")],
)
def test_an_adapter_gives_the_float_models_logits_and_gradients(tmp_path, device, kind, targets):
    reference, adapter, folder = adapter_and_checkpoint(tmp_path, kind, targets)
    dtype, limit = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, 0.03)
    base = fp4tune.load_model(folder, device=device, dtype=dtype, precompile_tokens=0)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    assert error(model(IDS.to(device)).logits, reference(IDS).logits) < limit
    found, wanted = gradients(model), gradients(reference)
    assert found.keys() == wanted.keys() and max(error(found[name], wanted[name]) for name in wanted) < limit


@pytest.mark.parametrize(("kind", "adapters"), [("llama", 7), ("qwen3_moe", 5)])
def test_a_new_adapter_on_all_linear_layers_trains_and_is_saved(tmp_path, device, kind, adapters):
    folder, _ = write_checkpoint(tmp_path, tiny(kind), "nvfp4")
    base, ids = fp4tune.load_model(folder, device=device, dtype="bfloat16", precompile_tokens=0), IDS.to(device)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, 0.02), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert len(trained) == 2 * adapters and losses[-1] < 0.7 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    again = fp4tune.load_model(folder, device=device, dtype="bfloat16", precompile_tokens=0)
    again = peft.PeftModel.from_pretrained(again, tmp_path / "adapter")
    assert torch.equal(again(ids).logits, model.eval()(ids).logits)


def test_transformers_own_load_adapter_and_what_is_launched_then(tmp_path):
    reference, adapter, folder = adapter_and_checkpoint(tmp_path, "llama", [*QV, "up_proj"])
    model = fp4tune.load_model(folder)
    model.load_adapter(adapter)
    assert error(model(IDS).logits, reference(IDS).logits) < 1e-4
    problems = [each.problem(1, "float16") for each in launches(model)]
    assert [(each.family, each["n"]) for each in problems] == [("linear", n) for n in (256, 64, 128, 128, 64)]
    model.save_pretrained(tmp_path / "again")
    assert (
        error(
            peft.PeftModel.from_pretrained(fp4tune.load_model(folder), tmp_path / "again")(IDS).logits,
            reference(IDS).logits,
        )
        < 1e-4
    )


@pytest.mark.parametrize("is_trainable", [False, True])
def test_an_adapter_that_was_trained_on_the_experts_too_is_refused(tmp_path, is_trainable):
    _, adapter, folder = adapter_and_checkpoint(tmp_path, "qwen3_moe", "all-linear")
    with pytest.raises((ValueError, RuntimeError), match=r"mlp\.experts.* packed in 4 bits"):
        peft.PeftModel.from_pretrained(fp4tune.load_model(folder), adapter, is_trainable=is_trainable)


def test_unloading_an_adapter_gives_the_model_back(tmp_path):
    _, adapter, folder = adapter_and_checkpoint(tmp_path, "llama", "all-linear")
    model = fp4tune.load_model(folder)
    wanted = model(IDS).logits
    assert torch.equal(peft.PeftModel.from_pretrained(model, adapter).unload()(IDS).logits, wanted)
