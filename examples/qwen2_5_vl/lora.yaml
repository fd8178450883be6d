# For one GPU of 80 GB, or several.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
lora:
  rank: 16
  dropout: 0.05
data:
  seq_length: 4096
  max_pixels: 1003520  # 1,280 tokens per image
train:
  epochs: 3
  global_batch_size: 8
run:
  dir: runs/qwen2_5_vl_lora
