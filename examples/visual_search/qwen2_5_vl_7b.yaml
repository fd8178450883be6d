# For eight GPUs of 80 GB. V*'s schedule and adapter, on Qwen2.5-VL.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  unfreeze: [embeddings, head]
locator:
  encoder: google/owlvit-base-patch32  # null takes the grid from Qwen's own tower
  skip_names: ["*-other", "*-stuff", "ceiling-*", "floor-*", "wall-*", "window-*"]  # COCO-Stuff's hyphenated classes
data:
  path: data/blend.yaml
  seq_length: 2048
  max_pixels: 200704  # 256 tokens per image
train:
  task: search
  steps: 100000
  global_batch_size: 128  # questions; an image gives up to three
  micro_batch_size: 8
optimizer:
  lr: 1.0e-4
  schedule: linear
  warmup_steps: 100
  weight_decay: 0.0
run:
  dir: runs/visual_search
  save_every: 2500
