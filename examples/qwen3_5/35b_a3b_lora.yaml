# For two GPUs of 80 GB, or a multiple.
model:
  path: Qwen/Qwen3.5-35B-A3B
lora:
  rank: 16  # on all but the routed experts. With targets: [decoder, experts], on those too
data:
  seq_length: 8192
  max_pixels: 1310720  # 1,280 tokens per image
train:
  epochs: 3
  global_batch_size: 16
run:
  dir: runs/qwen3_5_35b_a3b_lora
