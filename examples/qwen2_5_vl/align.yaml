# The first of two stages: only the projector learns, usually from captions. For one to eight GPUs of 80 GB.
model:
  path: Qwen/Qwen2.5-VL-3B-Instruct
  freeze: [tower, decoder, embeddings, head]
data:
  packing: true  # many short captions: a step is 32 full rows
  seq_length: 8192
  max_pixels: 1003520  # 1,280 tokens per image
train:
  epochs: 1
  global_batch_size: 32
optimizer:
  lr: 1.0e-4
run:
  dir: runs/aligned
