# One stage: descriptions alone, from a dataset such as Visual Genome. For eight GPUs.
model:
  vision: facebook/sam-vit-huge
  language: openai-community/gpt2-large
regions:
  mixer_layers: 12
  caption_tokens: 8
  per_image: 16
  max_tokens: 18
  jitter: true
train:
  steps: 200000
  global_batch_size: 8
optimizer:
  lr: 1.0e-4
  warmup_steps: 200
  weight_decay: 1.0e-4
  beta2: 0.999
run:
  dir: runs/regions_captions_only
  save_every: 5000
  export: best
