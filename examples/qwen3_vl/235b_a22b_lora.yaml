# For 16 GPUs of 80 GB, or a multiple.
model:
  path: Qwen/Qwen3-VL-235B-A22B-Instruct
lora:
  rank: 16  # on attention. With targets: [decoder, experts], on the experts too
data:
  seq_length: 8192
  max_pixels: 1310720  # 1,280 tokens per image
train:
  epochs: 3
  global_batch_size: 64
parallel:
  pipeline: 2
  expert: 8
run:
  dir: runs/qwen3_vl_235b_a22b_lora
