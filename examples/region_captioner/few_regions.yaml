# Learns a few regions by heart, on a CPU: a check that real weights go from the hub to captions.
model:
  vision: facebook/sam-vit-base
  language: openai-community/gpt2
regions:
  caption_tokens: 4
  cached_images: 2  # so that SAM encodes each photograph once
data:
  workers: 0
train:
  steps: 80
  global_batch_size: 2
  micro_batch_size: 2
optimizer:
  lr: 4.0e-4
  warmup_steps: 5
run:
  dir: runs/few_regions
