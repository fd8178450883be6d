# The second stage: descriptions, from a dataset such as Visual Genome. For 32 or 64 GPUs.
model:
  path: runs/regions_on_labels/hf
regions:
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
  dir: runs/regions_on_captions
  save_every: 5000
  export: best
