"""PEFT and transformers, as their users run them."""

import peft
import torch
import transformers

from megatron_patch.verification.reference import Reference, run_batches


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def write_peft_adapter(base, folder, save_embedding_layers="auto", **settings):
    """Whatever PEFT would train is given noise, as if it had."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **settings})
    model = peft.get_peft_model(load(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model.eval()


def peft_reference(base, adapter):
    """For `compare`."""

    def reference(source, batches, dtype, device):
        model = peft.PeftModel.from_pretrained(load(base), adapter, is_trainable=True)
        loss, logits = run_batches(model, batches, device)
        gradients = {}
        for name, parameter in model.named_parameters():
            name = name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")
            if parameter.requires_grad:
                gradients[source.mapping.usual_name(name)] = parameter.grad
        return Reference(loss, logits, gradients)

    return reference


def logits(model, batch):
    with torch.no_grad():
        return model.eval()(**batch.to_transformers()).logits


def relative_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())
