# Every weight of the 26B model. For 16 GPUs of 80 GB, or a multiple.
model:
  path: OpenGVLab/InternVL2-26B
  drop_path: 0.4
data:
  seq_length: 8192
  max_tiles: 12
train:
  epochs: 1
  global_batch_size: 32
optimizer:
  lr: 2.0e-5
  weight_decay: 0.05
run:
  dir: runs/internvl_26b
