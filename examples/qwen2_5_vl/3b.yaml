# For two to eight GPUs of 80 GB.
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
data:
  seq_length: 8192
  max_pixels: 1003520  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 16
optimizer:
  lr: 1.0e-5
run:
  dir: runs/qwen2_5_vl_3b
