# For 32 GPUs of 80 GB, or a multiple.
model:
  path: Qwen/Qwen2.5-VL-72B-Instruct
data:
  seq_length: 8192
  max_pixels: 1003520  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 64
optimizer:
  lr: 5.0e-6
parallel:
  tensor: 8
  sequence: true
  pipeline: 4
run:
  dir: runs/qwen2_5_vl_72b
