# The second stage: everything learns, the tower more slowly. For two to eight GPUs of 80 GB.
model:
  path: runs/aligned
data:
  seq_length: 8192
  max_pixels: 1003520
train:
  epochs: 1
  global_batch_size: 32
optimizer:
  lr: 1.0e-5
  rates:
    tower: 2.0e-6
  tower_decay: 0.9
run:
  dir: runs/after_align
