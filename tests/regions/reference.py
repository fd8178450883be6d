"""Segment and Caption Anything from transformers' modules, one region at a time, with nothing of ours."""

import copy
import json

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn
from torchvision.ops import roi_align
from transformers.models.sam.modeling_sam import SamTwoWayTransformer

from tests.support import read_tensors


class Reference(nn.Module):
    def __init__(self, folder, dtype=torch.float32):
        super().__init__()
        config, self.dtype = json.loads((folder / "config.json").read_text()), dtype
        self.values = {name: value.to(dtype) for name, value in read_tensors(folder).items()}
        self.design, text = config["design"], transformers.AutoConfig.for_model(**config["text_config"])
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=text)
        self.processor = transformers.SamProcessor(transformers.SamImageProcessor.from_pretrained(folder))
        self.named = {}
        self.sam = self._filled(transformers.SamModel(transformers.SamConfig(**config["sam_config"])), "")
        self.language = self._filled(transformers.AutoModelForCausalLM.from_config(text), "language_model.")
        if self.design["mixer"] != "roi_pool":
            sizes = copy.deepcopy(self.sam.config.mask_decoder_config)
            sizes.num_hidden_layers = self.design["mixer_layers"]
            self.mixer = self._filled(SamTwoWayTransformer(sizes), "mask_decoder.additional_transformer.")
        self.encoder, self.colours = None, (config.get("encoder_mean"), config.get("encoder_std"))
        if sizes := config.get("encoder_config"):
            encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**sizes))
            self.encoder = self._filled(encoder, "encoder.")
        self.named |= {name: value.requires_grad_() for name, value in self.values.items() if name not in self.named}
        self.sam.mask_decoder.transformer.register_forward_hook(self._keep, with_kwargs=True)
        self.eval()

    def gradients(self, rows_file, smoothing=0.1):
        """The mean loss over all rows of an annotation file, and every tensor's gradient."""
        total, count = 0, 0
        for row in map(json.loads, rows_file.read_text().splitlines()):
            image = Image.open(rows_file.parent / row["image"])
            for region in row["regions"]:
                whole = torch.tensor([*self.tokenizer(region["phrase"])["input_ids"], self.tokenizer.eos_token_id])
                for prefix in self.prefixes(image, row["task"], input_boxes=[[region["box"]]]):
                    room = self.language.config.max_position_embeddings - len(prefix)
                    ids = whole if len(whole) <= room + 1 else whole[:room]  # a cut caption has no end token
                    inputs = torch.cat([prefix, self.language.get_input_embeddings()(ids[:-1])])
                    logits = self.language(inputs_embeds=inputs[None]).logits[0, len(prefix) - 1 :]
                    total = total + F.cross_entropy(logits, ids, label_smoothing=smoothing, reduction="sum")
                    count += len(ids)
        found = torch.autograd.grad(total / count, list(self.named.values()), materialize_grads=True)
        return total.item() / count, dict(zip(self.named, found, strict=True))

    @torch.no_grad()
    def greedy(self, image, most, task="caption", **prompt):
        texts = []
        for inputs in self.prefixes(image, task, **prompt):
            ids = []
            while len(ids) < most and self.tokenizer.eos_token_id not in ids:
                ids.append(self.language(inputs_embeds=inputs[None]).logits[0, -1].argmax().item())
                inputs = torch.cat([inputs, self.language.get_input_embeddings().weight[ids[-1:]]])
            texts.append(self.tokenizer.decode(ids, skip_special_tokens=True))
        return texts

    def prefixes(self, image, task, **prompt):
        inputs = self.processor(image, **prompt, return_tensors="pt")
        prompt = {name: inputs[name].to(self.dtype) for name in prompt}
        features = self._features(inputs["pixel_values"].to(self.dtype))
        if self.design["mixer"] == "roi_pool":
            scale = 1 / self.sam.config.vision_config.patch_size
            groups = roi_align(features, list(prompt["input_boxes"]), 6, scale, aligned=True).flatten(2).mT
        else:
            groups = self._mix(features, prompt)
        count, start = self.design["task_tokens"], ["recognition", "caption"].index(task)
        front = [self.named["task_tokens.weight"][start * count : (start + 1) * count]] if count else []
        return [torch.cat([*front, self._project(group)]) for group in groups]

    def _features(self, pixels):
        if self.encoder is None:
            return self.sam.vision_encoder(pixels).last_hidden_state
        own = self.processor.image_processor
        mean, std, new_mean, new_std = (
            torch.tensor(values)[:, None, None] for values in (own.image_mean, own.image_std, *self.colours)
        )
        size = self.encoder.config.image_size
        pixels = (F.interpolate(pixels * std + mean, size, mode="bilinear", antialias=True) - new_mean) / new_std
        side = size // self.encoder.config.patch_size
        features = self.encoder(pixels).last_hidden_state[:, 1:].mT.unflatten(2, (side, side))
        for number in (1, 2):
            features = F.conv2d(features, self.named[f"neck.conv{number}.weight"], padding="same")
            features = self._norm(features.movedim(1, -1), f"neck.layer_norm{number}", 1e-6).movedim(-1, 1)
        return F.interpolate(features, self.sam.config.prompt_encoder_config.image_embedding_size)

    def _mix(self, features, prompt):
        self.sam(image_embeddings=features, **prompt)
        given, (outputs, updated) = self.seen
        tokens = outputs if self.design["sam_tokens"] == "output" else given["point_embeddings"]
        keys = updated[0].mT.reshape(features.shape)
        if self.design["mixer"] == "split":
            tokens, keys = given["point_embeddings"][:, :, 5:], given["image_embeddings"]
        direct = self.design["direct_decoding"]
        first = outputs[:, :, 1:5] if direct else self.named["mask_decoder.caption_tokens.weight"][None, None]
        mixed, _ = self.mixer(torch.cat([first, tokens], dim=2), keys, given["image_positional_embeddings"], None)
        mixed = mixed[0, 0, : first.shape[2]]
        return mixed[1:].split(1) if direct else mixed.split(self.design["caption_tokens"])

    def _project(self, tokens):
        if "language_project.weight" in self.named:
            return self._linear(tokens, "language_project")
        norm, names = self.design["projector_norm"], (f"language_project.{number}" for number in range(9))
        for layer in range(3 if self.design["projector"] == "mlp" else 1):
            tokens = F.gelu(tokens) if layer and next(names) else tokens
            tokens = self._norm(tokens, next(names)) if norm == "pre_norm" else tokens
            tokens = self._linear(tokens, next(names))
            tokens = self._norm(tokens, next(names)) if norm == "post_norm" else tokens
        return tokens

    def _linear(self, tokens, name):
        return F.linear(tokens, self.named[f"{name}.weight"], self.named[f"{name}.bias"])

    def _norm(self, tokens, name, eps=1e-5):
        return F.layer_norm(tokens, tokens.shape[-1:], self.named[f"{name}.weight"], self.named[f"{name}.bias"], eps)

    def _filled(self, module, prefix):
        for name, parameter in module.named_parameters():
            parameter.data = self.values[prefix + name]
            self.named[prefix + name] = parameter
        return module

    def _keep(self, module, arguments, keywords, outputs):
        self.seen = keywords, outputs
