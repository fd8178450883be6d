# For 16 GPUs of 80 GB, or a multiple.
model:
  path: Qwen/Qwen3-VL-32B-Instruct
data:
  seq_length: 8192
  max_pixels: 1310720  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 64
optimizer:
  lr: 5.0e-6
parallel:
  tensor: 4
  sequence: true
  pipeline: 4
run:
  dir: runs/qwen3_vl_32b
