# Learns a few regions by heart, on a CPU: a check that real weights go from the hub to captions.
model:
  vision: facebook/sam-vit-base
  language: openai-community/gpt2
regions:
  mixer_layers: 1
  cached_images: 2  # so that SAM encodes each photograph once
data:
  workers: 0
train:
  steps: 160
  global_batch_size: 2
  micro_batch_size: 2
optimizer:
  lr: 3.0e-4
  rates:
    language_project: 2.0e-3
    task_tokens: 1.0e-2
  schedule: constant
  warmup_steps: 5
run:
  dir: runs/few_regions
