# What `make example` trains: LoRA on the decoder. For two CPU cores or one GPU.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
lora:
  rank: 16
data:
  max_tiles: 1  # no splitting: a picture costs one tile in place of 17
  workers: 1
train:
  epochs: 1
  global_batch_size: 4
  micro_batch_size: 4
optimizer:
  lr: 5.0e-4
  warmup_steps: 0.085  # 5 of the 60 steps
run:
  dir: runs/smolvlm_fashion
