# For one GPU of 24 GB, or more.
model:
  path: Qwen/Qwen3.5-0.8B
lora:
  rank: 16  # on every linear layer of the decoder
data:
  seq_length: 4096
  max_pixels: 1310720  # 1,280 tokens per image
train:
  epochs: 3
  global_batch_size: 16
run:
  dir: runs/qwen3_5_0_8b_lora
