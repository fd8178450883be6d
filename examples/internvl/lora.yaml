# OpenGVLab's LoRA recipe for the 2B model. For one GPU of 80 GB, or several.
model:
  path: OpenGVLab/InternVL2-2B
lora:
  rank: 16
  dropout: 0.05
data:
  seq_length: 4096
  max_tiles: 6
train:
  epochs: 1
  global_batch_size: 16
  micro_batch_size: 2
optimizer:
  lr: 4.0e-5
run:
  dir: runs/internvl_lora
