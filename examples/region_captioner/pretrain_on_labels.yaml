# The first stage: names of categories, from a detection dataset such as Objects365. For 32 or 64 GPUs.
model:
  vision: facebook/sam-vit-huge
  language: openai-community/gpt2-large
regions:
  mixer_layers: 12
  caption_tokens: 8
  task: caption  # the second stage then goes on with the same task tokens
  per_image: 16
  max_tokens: 18
  jitter: true
train:
  steps: 100000
  global_batch_size: 64
optimizer:
  lr: 4.0e-4
  warmup_steps: 200
  weight_decay: 1.0e-4
  beta2: 0.999
run:
  dir: runs/regions_on_labels
  save_every: 5000
