# Every weight of SmolVLM2, on images and video. For one to eight GPUs of 80 GB.
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
data:
  seq_length: 8192
train:
  epochs: 1
  global_batch_size: 16
optimizer:
  lr: 2.0e-5
run:
  dir: runs/smolvlm2_256m
