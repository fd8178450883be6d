# For one to eight GPUs of 80 GB.
model:
  path: Qwen/Qwen2-VL-2B-Instruct
data:
  seq_length: 8192
  max_pixels: 1003520  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 16
optimizer:
  lr: 1.0e-5
run:
  dir: runs/qwen2_vl_2b
