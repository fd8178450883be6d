# For 128 GPUs of 80 GB, or a multiple.
model:
  path: Qwen/Qwen3-VL-235B-A22B-Instruct
data:
  seq_length: 8192
  max_pixels: 1310720  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 256
optimizer:
  lr: 5.0e-6
parallel:
  tensor: 2
  pipeline: 16
  expert: 8
run:
  dir: runs/qwen3_vl_235b_a22b
