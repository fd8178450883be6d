# For one to eight GPUs of 80 GB.
model:
  path: Qwen/Qwen3-VL-2B-Instruct
data:
  seq_length: 8192
  max_pixels: 1310720  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 16
optimizer:
  lr: 1.0e-5
run:
  dir: runs/qwen3_vl_2b
